"""A script's epoch, which can go on under other settings from the batch that it has reached."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from speedtune._compat import dataloader
from speedtune._compat.dataloader import Loader
from speedtune.errors import Unmeasurable
from speedtune.loading.build import is_stream
from speedtune.script import worker_safety
from speedtune.script.decision import order_name
from speedtune.script.monitor import LoaderMonitor

_DATA, _ORDER = ("dataset", "collate_fn"), ("sampler", "batch_sampler")


class Stopwatch:
    """Adds up the time spent in any watched loader, which is no part of any loader's step."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock, self.running, self._seconds, self._cpu_seconds = clock, False, 0.0, 0.0

    def outside(self) -> tuple[float, float]:
        """The wall clock and the CPU clock, less that time."""
        return self.clock() - self._seconds, time.process_time() - self._cpu_seconds

    def time(self, function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
        start, cpu_start, self.running = self.clock(), time.process_time(), True
        try:
            return function(*arguments), self.clock() - start
        finally:
            self.running = False
            self._seconds += self.clock() - start
            self._cpu_seconds += time.process_time() - cpu_start


class MonitoredIterator:
    """To hand over, the old iterator is cut off from the sampler. It still gives the batches that
    it had asked for, and a new one takes the rest of the sampler's indices."""

    def __init__(
        self, loader: Loader, monitor: LoaderMonitor, iterate: Any, stopwatch: Stopwatch
    ) -> None:
        self._loader, self._monitor, self._stopwatch = loader, monitor, stopwatch
        self._rest: Iterator[Any] | None = None
        self._left: tuple[float, float] | None = None
        self._given, self._checked_at = 0, 0.0
        # A stream's state moves as soon as it starts. A first batch only fills lazy attributes.
        self._state = worker_safety.footprint(loader, *_DATA) if is_stream(loader) else {}
        monitor.cut_short_at, monitor.given = monitor.given, None
        self._inner, self._start_seconds = stopwatch.time(iterate, monitor.for_epoch(loader))
        self._settings = monitor.settings

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_inner"), name)

    def __len__(self) -> int:
        return len(getattr(self._loader, order_name(self._loader)))

    def __iter__(self) -> "MonitoredIterator":
        return self

    def __next__(self) -> Any:
        monitor, stopwatch = self._monitor, self._stopwatch
        if self._left:
            if monitor.wants_true_step:
                monitor.device.synchronize()
            now, cpu = stopwatch.outside()
            monitor.timings(self._settings).stepped(now - self._left[0], cpu - self._left[1])
        self._left = monitor.given = None
        batch, waited = stopwatch.time(self._fetch)
        monitor.timings(self._settings).fetched(waited + self._start_seconds)
        self._given, self._start_seconds = self._given + 1, 0.0
        monitor.given = self._given
        stopwatch.time(self._look)
        self._left = stopwatch.outside()
        return batch

    def _moved(self, *names: str) -> str | None:
        return worker_safety.moved(self._state, worker_safety.footprint(self._loader, *names))

    def _look(self) -> None:
        monitor, loader, now = self._monitor, self._loader, time.perf_counter()
        if self._given == 1:
            monitor.handles.note_first_read()
            self._state = self._state or worker_safety.footprint(loader, *_DATA, *_ORDER)
        added_workers = monitor.settings.num_workers and not monitor.own.num_workers
        if monitor.is_due:
            monitor.review(loader, self._given, self._moved(*_DATA, *_ORDER))
        elif added_workers and now > self._checked_at:
            if self._settings.num_workers and (path := self._moved(*_DATA)):
                monitor.keep(f"the script changed {path}, which workers saw late", warn=True)
            self._checked_at = now + 100 * (time.perf_counter() - now)  # At most 1% of the time.
        if monitor.settings != self._settings and self._rest is None and not is_stream(loader):
            try:
                self._rest, self._seed = dataloader.take_over_sampler(self._inner)
            except Unmeasurable as reason:
                monitor.keep(str(reason), warn=True)
                self._settings = monitor.settings

    def _fetch(self) -> Any:
        try:
            return next(self._inner)
        except StopIteration:
            if self._rest is None:
                raise
        # Its own generator, so that the script's random numbers stay as they would have been.
        generator = torch.Generator().manual_seed((self._seed + 2**32) % 2**63)
        changes = {order_name(self._loader): self._rest, "persistent_workers": False}
        tuned = self._monitor.for_epoch(self._loader)
        rest = dataloader.without_subclass(tuned, generator=generator, **changes)
        dataloader.end_persistent_workers(self._loader)
        self._rest, self._settings = None, self._monitor.settings
        self._inner = dataloader.start_epoch(rest)
        return next(self._inner)
