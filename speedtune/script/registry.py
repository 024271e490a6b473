"""Keeps track of the DataLoaders that a running program iterates, and says what became of them."""

import multiprocessing
import multiprocessing.util
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.utils.data import get_worker_info

from speedtune._compat import torchdata
from speedtune._compat.dataloader import Loader, has_own_iterator, without_workers
from speedtune.common.cache import write_cached
from speedtune.common.identity import hashed, outline, signature
from speedtune.isolation.bootstrap import CHILD_NAME
from speedtune.loading.build import is_stream, settings_of
from speedtune.script.call_sites import MADE_AT, callers, is_ours
from speedtune.script.closing_line import describe, settled_note
from speedtune.script.decision import runs_its_own_workers
from speedtune.script.epochs import Epoch, InPlaceEpoch, Iterate, ReadAheadEpoch
from speedtune.script.iterator import MonitoredIterator, Stopwatch
from speedtune.script.monitor import LoaderMonitor
from speedtune.script.options import Options
from speedtune.script.pick_log import Shared
from speedtune.script.reviewer import Reviewer
from speedtune.script.settled import note_path
from speedtune.script.stateful_epoch import StatefulEpoch
from speedtune.script.stream_epoch import StreamEpoch

_PERSISTENT = "_speedtune_epoch"
_WITHOUT_WORKERS = (
    "warning: with --num-workers 0, as with num_workers=0 in the script, worker_init_fn does not "
    "run and persistent_workers has no effect, so samples and their order may differ."
)


@dataclass
class _Persistent:
    """Kept on a loader with persistent workers, so that they end with it. Copies don't use it."""

    owner: weakref.ref[Loader]
    epoch: Epoch

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


def _is_training_thread() -> bool:
    """Tuning restores the global random generators, which is safe only while training waits."""
    process = multiprocessing.current_process()
    is_loading = process.daemon or process.name == CHILD_NAME or get_worker_info() is not None
    return not is_loading and threading.current_thread() is threading.main_thread()


@dataclass
class _Known:
    reviewer: Reviewer
    call: str  # Its lines and its own settings.
    dataset: Callable[[], Any]  # The latest. It gives None once that is gone.
    outline: str
    signature: str
    note_path: Path | None

    def goes_on_as(self, dataset: Any) -> bool:
        """A loader that is made anew for each epoch counts as one, also on a dataset that is."""
        if (latest := self.dataset()) is dataset:
            return True
        is_next = latest is None and self.outline == hashed(outline(dataset))
        return is_next or self.signature == hashed(signature(dataset))


def _reference(dataset: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(dataset)
    except TypeError:  # A list, which may well be alive.
        return tuple


def _kind_of_epoch(loader: Loader) -> type[Epoch]:
    if runs_its_own_workers(loader):
        return StatefulEpoch
    if is_stream(loader):
        return StreamEpoch
    return ReadAheadEpoch if loader.num_workers else InPlaceEpoch


class LoaderRegistry:
    def __init__(self, at_exit: bool = False, **options: Any) -> None:
        self._given = {**options, "at_exit": at_exit}
        self._shared, self._at_exit = Shared(Options(**options)), at_exit
        self._stopwatch = Stopwatch(self._shared.options.environment.clock)
        self._known: list[_Known] = []
        self._by_loader = weakref.WeakKeyDictionary[Loader, Reviewer]()
        self._reports_in: int | None = None

    def iterate(self, loader: Loader, stock: Iterate, running: Any = None) -> Any:
        """`running` is an epoch that `stock` has begun already."""
        reviewer, stock = None, stock if running is None else lambda _: running
        with suppress(Exception):  # A loader that can't be looked at is left alone.
            reviewer = self._find(loader, running is None)
        if reviewer is None:
            return stock(loader)
        monitor, loader = reviewer.monitor, self._as_asked(loader)
        is_stateful, kept = torchdata.is_stateful(loader), vars(loader).get(_PERSISTENT)
        epoch = kept.epoch if kept and kept.owner() is loader else None
        # Its checkpoint may be from an epoch with other workers.
        resumes = is_stateful and is_stream(loader) and torchdata.state_to_resume(loader)
        is_foreign = is_stateful and has_own_iterator(loader, torchdata.stateful_class())
        if is_foreign or (monitor.is_done and not (resumes or (epoch and epoch.took_over))):
            return stock(loader)
        if is_stateful:
            loader = torchdata.for_one_epoch(loader)
        if epoch is None:
            epoch = _kind_of_epoch(loader)(loader, monitor)
            if monitor.own.persistent_workers and not is_stateful:  # That keeps its own epoch.
                vars(loader)[_PERSISTENT] = _Persistent(weakref.ref(loader), epoch)
        epoch.is_adopted = running is not None
        return MonitoredIterator(loader, epoch, reviewer, stock, self._stopwatch)

    def _as_asked(self, loader: Loader) -> Loader:
        """With `--num-workers 0`, it runs as if the script had said so."""
        options = self._shared.options
        is_asked = options.choices.get("num_workers") == 0 and not options.watch
        if is_asked and loader.num_workers and not has_own_iterator(loader):
            if loader.worker_init_fn or loader.persistent_workers:
                self._shared.announcer.once(_WITHOUT_WORKERS)
            return without_workers(loader, prefetch_factor=None)
        return loader

    def _find(self, loader: Loader, is_new: bool = True) -> Reviewer | None:
        if is_ours(loader) or self._stopwatch.running or not _is_training_thread():
            return None
        if self._at_exit and self._reports_in != os.getpid():
            # Unlike atexit, this also runs in a rank that multiprocessing started.
            self._reports_in = os.getpid()
            multiprocessing.util.Finalize(None, self.report, exitpriority=0)
        if loader not in self._by_loader:
            places = vars(loader).get(MADE_AT) or callers()
            self._by_loader[loader] = self._reviewer(self._as_asked(loader), places, is_new)
        return self._by_loader[loader]

    def _reviewer(self, loader: Loader, places: tuple[str, ...], is_new: bool) -> Reviewer:
        call, dataset = hashed([places, settings_of(loader)]), loader.dataset
        for known in reversed(self._known):
            if known.call == call and known.goes_on_as(dataset):
                is_other = known.dataset() is not dataset
                if is_other and (
                    is_stream(loader) or known.signature != hashed(signature(dataset))
                ):
                    self._stopwatch.time(known.reviewer.carry_over, loader)
                known.dataset = _reference(dataset)
                return known.reviewer
        before = sum(each.reviewer.monitor.log.place == places[0] for each in self._known)
        monitor, _ = self._stopwatch.time(LoaderMonitor, loader, places, self._shared)
        reviewer, path = Reviewer(monitor, before), note_path(loader, self._given)
        shape, values = hashed(outline(dataset)), hashed(signature(dataset))
        self._known.append(_Known(reviewer, call, _reference(dataset), shape, values, path))
        self._stopwatch.time(reviewer.start, loader, is_new)
        return reviewer

    def report(self) -> None:
        monitors = (each.reviewer.monitor for each in self._known)
        for line in dict.fromkeys(describe(each) for each in monitors if not each.rank):
            self._shared.announcer.say(line)
        for each in self._known:
            if each.note_path and (note := settled_note(each.reviewer.monitor)):
                write_cached(each.note_path, note)
