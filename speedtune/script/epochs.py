"""A script's epoch under tuned settings, with the batches that its own loader would have given.

The real sampler advances exactly when the script's own loader would advance it. Workers load ahead
from a prediction, and a batch is used only if it was predicted rightly and is not stale.
"""

import collections
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from typing import Any

import torch

from speedtune._compat import dataloader
from speedtune._compat.dataloader import Loader
from speedtune.errors import last_line
from speedtune.loading.build import order_name
from speedtune.loading.seeding import Place, as_in_a_worker, later
from speedtune.notices import ROUNDING_DIFFERS
from speedtune.script import worker_safety
from speedtune.script.monitor import LoaderMonitor
from speedtune.script.prefetcher import Prefetcher
from speedtune.script.sample_rows import SampleRows
from speedtune.script.sampler_copy import shared_with_copies
from speedtune.state.generators import TransformGenerators
from speedtune.state.state_watch import BRIEF, THOROUGH, StateWatch, data_of

Iterate = Callable[[Loader], Any]
_WORTHWHILE_RUN = 6  # Batches between two misses. With fewer, loading ahead gains nothing.
_MOST_SHORT_RUNS = 3
_FULL_CHECKS = 2  # A loop that writes in every step shows in these, however large the state is.


class Epoch:
    """`stock` is torch's own iterator, and `settings` are those that loaded the latest batch."""

    stock: Any
    took_over = False  # Whether it has had other workers than the script's own.
    is_adopted = False  # Whether it was running before anything looked at its data.

    def __init__(self, loader: Loader, monitor: LoaderMonitor) -> None:
        self.settings, self._monitor = monitor.own, monitor
        self._loader = dataloader.without_subclass(loader)

    def __next__(self) -> Any:
        raise NotImplementedError

    def attribute(self, name: str) -> Any:
        """What a script gets when it looks at its iterator."""
        return getattr(self.stock, name)

    def restart(self, loader: Loader, iterate: Iterate) -> None:
        """Begins an epoch. A loader with persistent workers uses one object for all of them."""
        raise NotImplementedError


class _Misses:
    """Counts how often in a row loading ahead was in vain."""

    def __init__(self) -> None:
        self.run = self._short_runs = 0

    def are_too_many(self) -> bool:
        """Notes one more."""
        self._short_runs = 0 if self.run >= _WORTHWHILE_RUN else self._short_runs + 1
        self.run = 0
        return self._short_runs >= _MOST_SHORT_RUNS


class InPlaceEpoch(Epoch):
    """For a script without workers. Whatever they can't be trusted with is loaded in place."""

    def restart(self, loader: Loader, iterate: Iterate) -> None:
        self.stock = iterate(loader)
        self._fetch = self._own_fetch = dataloader.fetch_of(self.stock)
        self._pins = dataloader.pins(self.stock)
        self._place = self._monitor.first_place(loader, self.stock)
        self._transforms = TransformGenerators(data_of(loader) if self._place else {})
        self._prefetcher: Prefetcher | None = None
        self._watch: StateWatch | None = None
        self._rows: SampleRows | None = None
        self._misses, self._checks = _Misses(), 0

    def __next__(self) -> Any:
        monitor = self._monitor
        if monitor.settings is not self.settings:
            self._switch()
        if self.settings is monitor.own and not self._place:
            monitor.has_loaded = True
            return next(self.stock)
        try:
            return dataloader.next_through(self.stock, self._batch, self._pins)
        except StopIteration:
            self._stop_workers()
            raise
        finally:
            self._place = later(self._place)

    def _batch(self, index: Any) -> Any:
        if self.settings.num_workers:
            try:
                for batch in self._from_workers(index, dataloader.indices_of(self.stock)):
                    return batch
            except Exception as error:
                failure = f"{type(error).__name__}: {last_line(error)}"
                self._stop_workers()
                batch = self._load(index)  # If the data is at fault, this raises as it would have.
                reason = f"a worker failed where the script does not ({failure})"
                self._monitor.keep(reason, warn=True)
                return batch
        return self._load(index)

    def _switch(self) -> None:
        self._stop_workers()
        self.settings, self._fetch = self._monitor.settings, self._own_fetch
        self._pins = dataloader.pins(self.stock) and not self.settings.num_workers
        if self.settings is not self._monitor.own and not self.settings.num_workers:
            idle = {"generator": torch.Generator(), order_name(self._loader): ()}
            tuned = self._monitor.tuned(self._loader)
            local = dataloader.start_epoch(dataloader.without_workers(tuned, **idle))
            self._fetch, self._pins = dataloader.fetch_of(local), dataloader.pins(local)

    def _load(self, index: Any) -> Any:
        self._monitor.has_loaded = True
        seeded = as_in_a_worker(self._place, self._transforms) if self._place else nullcontext()
        with self._monitor.handles.noting(self._loader.dataset), seeded:
            return self._fetch(index)

    def _stop_workers(self) -> None:
        prefetcher, self._prefetcher, self._watch = self._prefetcher, None, None
        if prefetcher:
            prefetcher.close()

    def _goes_on(self, reason: str, hopeless: bool = False) -> bool:
        """After a miss."""
        if self._misses.are_too_many() or hopeless:
            self._monitor.keep(reason, warn=True)
        self._monitor.check_gain()
        if self._monitor.settings == self._monitor.own:
            self._stop_workers()
        return self._monitor.settings != self._monitor.own

    def _from_workers(self, index: Any, indices: Iterator[Any]) -> list[Any]:
        """The batch, or nothing."""
        monitor = self._monitor
        self._checks += 1
        if self._watch and (writes := self._watch.writes(self._checks <= _FULL_CHECKS)):
            self._stop_workers()
            monitor.check_module_state(self._loader)
            late = all(write.late for write in writes)
            if not self._goes_on(worker_safety.loop_writes(writes[0].path, late), late):
                return []
        elif not self._prefetcher:
            monitor.check_module_state(self._loader)
            if monitor.settings == monitor.own:
                return []
        if prefetcher := self._prefetcher:
            if not prefetcher.confirm([index]):
                if not self._goes_on(worker_safety.UNPREDICTABLE):
                    return []
                prefetcher.predict(indices)
        else:
            prefetcher = self._start_workers(index, indices)
        batch, report = prefetcher.take()
        assert self._rows
        if path := self._rows.changed(index, report.rows):
            self._stop_workers()
            self._goes_on(worker_safety.loop_writes(path))
            return []
        ignored = monitor.setup_writes if report.is_first else set()
        if wrote := [path for path in report.wrote if path not in ignored]:
            return [self._write_here(index, wrote, report.is_first)]
        self._misses.run += 1
        batch = monitor.received(batch, report)
        if report.filled and not monitor.has_loaded:  # The script may look at what that set.
            self._load_watched(index)
        if not (monitor.rounding_is_checked or report.drew):
            monitor.rounding_is_checked = True
            if worker_safety.rounds_differently(batch, lambda: self._load_watched(index)[0]):
                monitor.note(ROUNDING_DIFFERS)
        return [batch]

    def _start_workers(self, index: Any, indices: Iterator[Any]) -> Prefetcher:
        monitor = self._monitor
        self._watch, self._checks = StateWatch(data_of(self._loader), THOROUGH), 0
        self._rows = SampleRows(self._loader.dataset, self._watch.reached.objects)
        with monitor.handles.hidden():
            seed, tuned = dataloader.seed_of(self.stock), monitor.tuned(self._loader)
            self._prefetcher = Prefetcher(tuned, seed, monitor.new_salt(), self._rows)
        self._prefetcher.place = self._place
        self._prefetcher.confirm([index])
        self._prefetcher.predict(indices)
        return self._prefetcher

    def _load_watched(self, index: Any) -> tuple[Any, set[str]]:
        """The batch, loaded in place while workers run, and what that wrote."""
        assert self._watch
        return self._load(index), {write.path for write in self._watch.writes(everything=True)}

    def _write_here(self, index: Any, wrote: list[str], is_first: bool) -> Any:
        """The script has to see what loading this batch writes, so it loads the batch itself."""
        batch, here = self._load_watched(index)
        if is_first and not here:
            self._monitor.setup_writes.update(wrote)
        else:
            self._stop_workers()
            self._goes_on(worker_safety.loading_writes(wrote[0]))
        return batch


class ReadAheadEpoch(Epoch):
    """For a script with workers. They read its sampler a fixed number of batches early, and see the
    data as it was when they started, so the tuned ones do too."""

    def __init__(self, loader: Loader, monitor: LoaderMonitor) -> None:
        super().__init__(loader, monitor)
        self._prefetcher: Prefetcher | None = None
        self._watch: StateWatch | None = None
        self._known = collections.deque[Any]()  # Taken from the real sampler, and not yet given.
        self._persists, self.stock = loader.persistent_workers, None
        self._place: Place | None = None

    def restart(self, loader: Loader, iterate: Iterate) -> None:
        monitor, resumes = self._monitor, self._persists and self.stock is not None
        self._known.clear()
        self._misses, self._draining = _Misses(), False
        is_own = monitor.settings == monitor.own and not monitor.seeds
        if not self._prefetcher and (resumes or is_own):
            self.stock = iterate(loader)
            self._watch = (
                self._watch if resumes or self.is_adopted else StateWatch(data_of(loader), BRIEF)
            )
            return
        if resumes:
            dataloader.end_persistent_workers(loader)
        else:  # This draws the seed, and calls iter() on the sampler for the first time of two.
            self.stock = iterate(dataloader.without_workers(loader, pin_memory=False))
            may_switch = self._persists or not monitor.decided
            self._watch = StateWatch(data_of(loader), BRIEF) if may_switch else None
        self._place = monitor.first_place(loader, self.stock)
        self._indices = iter(getattr(loader, order_name(loader)))
        for _ in range(monitor.own.queue_depth):
            self._read_ahead()
        if not self._prefetcher or (self.settings != monitor.settings and self._is_as_it_was()):
            self._start_workers()
        self._predict()

    def _is_as_it_was(self) -> bool:
        """Whether new workers would get the same data as the running ones have."""
        if self._watch and (writes := self._watch.writes(everything=True)):
            self._watch = None
            if self._persists and not self._prefetcher:
                self._monitor.keep(worker_safety.frozen_in_workers(writes[0].path))
        return self._watch is not None

    def _start_workers(self) -> None:
        if self._prefetcher:
            self._prefetcher.close()
        self.settings, self.took_over = self._monitor.settings, True
        tuned, seed = self._monitor.tuned(self._loader), dataloader.seed_of(self.stock)
        self._prefetcher = Prefetcher(tuned, seed, None)

    def _predict(self) -> None:
        assert self._prefetcher
        self._prefetcher.forget()
        self._prefetcher.place = self._place
        self._prefetcher.confirm(self._known)
        # `reproducible` needs these workers whatever the sampler, but a copy may not advance it.
        if not (self._monitor.seeds and shared_with_copies(self._loader)):
            self._prefetcher.predict(self._indices)

    def _read_ahead(self) -> None:
        with suppress(StopIteration):
            self._known.append(next(self._indices))

    def __next__(self) -> Any:
        if self.settings != self._monitor.settings:
            self._take_over()
        if self._draining:  # The script's own workers still give what they had been asked for.
            with suppress(StopIteration):
                return self._given(self.stock.__next__)
            self._draining = False
        if not self._prefetcher:
            return next(self.stock)
        if not self._known:
            self._end()
            raise StopIteration
        return self._given(self._from_workers)

    def _take_over(self) -> None:
        is_handed_back = self._prefetcher and self._monitor.settings == self._monitor.own
        if not is_handed_back and self._is_as_it_was():
            if not self._prefetcher:
                self._indices, self._draining = dataloader.indices_of(self.stock), True
                dataloader.replace_indices(self.stock, iter(()))
            self._start_workers()
            self._predict()

    def _end(self) -> None:
        assert self._prefetcher
        self._prefetcher.forget()
        if not self._persists:
            self._prefetcher.close()

    def _given(self, load: Callable[[], Any]) -> Any:
        """torch asks the sampler for one more batch each time that it gives one, or its error."""
        try:
            batch = load()
        except StopIteration:
            raise
        except Exception:
            self._read_ahead()
            raise
        self._read_ahead()
        return batch

    def _from_workers(self) -> Any:
        prefetcher, monitor = self._prefetcher, self._monitor
        assert prefetcher
        if not prefetcher.confirm(self._known) and monitor.settings != monitor.own:
            if self._misses.are_too_many():
                monitor.keep(worker_safety.UNPREDICTABLE, warn=True)
            else:
                prefetcher.predict(self._indices)
        self._known.popleft()
        self._place = later(self._place)
        self._misses.run += 1
        return monitor.received(*prefetcher.take())
