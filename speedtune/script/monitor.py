"""One loader of a running script, as its epochs see it: its settings, timings and seeds."""

import collections
import itertools
import pickle
import weakref
from typing import Any

from speedtune._compat.dataloader import Loader, batches_given, copied, seed_of, without_subclass
from speedtune.distributed.messaging import own_rank
from speedtune.isolation.processes import start_method
from speedtune.loading.build import is_stream, settings_of, with_fetching
from speedtune.loading.kept_batches import KeptBatches
from speedtune.loading.sample_cache.cache import Cached, uncached
from speedtune.loading.seeding import Place
from speedtune.machine.device import Device, device_in_use
from speedtune.notices import DRAWS_DIFFER
from speedtune.script import decision, worker_safety
from speedtune.script.lazy_handles import LazyHandles
from speedtune.script.memo import EarlierRun
from speedtune.script.pick_log import PickLog, Shared
from speedtune.script.timings import BatchTimings, Window
from speedtune.script.worker_side import Report
from speedtune.settings import Settings
from speedtune.state.module_state import ModuleState, changed, module_state

_LAST_STEPS = 8
_SYNCED_STEPS = 3


class LoaderMonitor:
    """It is due for review after 4, 8, 16, ... batches: counts that all ranks reach together.

    `before` times the `first` settings, which are its own unless it starts from a pick.
    """

    def __init__(self, loader: Loader, places: tuple[str, ...], shared: Shared) -> None:
        self.options, self.announcer = shared.options, shared.announcer
        self.log = PickLog(loader, places, shared)
        self.own = self.first = self.settings = self.latest = settings_of(loader)
        self.decided, self.status = False, decision.TOO_FEW
        self.seeds = self.options.reproducible and not is_stream(loader)
        self.rank, self.handles = own_rank(), LazyHandles()
        self.setup_writes: set[str] = set()  # What a new worker writes, and the script does not.
        self.stream_writes: str | None = None  # A write in any epoch that rules workers out.
        self.rounding_is_checked = self.has_loaded = self.has_differed = False
        # A stream, and the batches of a whole epoch of it with the script's own settings.
        self.own_epoch: tuple[weakref.ref[Any], int] | None = None
        self.before, self.after = BatchTimings(), BatchTimings()
        self.untuned: Window | None = None  # What this run's tuning has to beat.
        self.cut_short_at: int | None = None  # Where the script broke off its last epoch.
        self.given: int | None = None  # The batches of an epoch that has not reached its end.
        self.next_review = 4
        self._starts, self._kept = itertools.count(), KeptBatches()
        self._epoch_seeds = collections.Counter[int]()
        self._device: Device | None = None
        self._cached: Any = None
        self._imported: ModuleState = {}

    @property
    def device(self) -> Device:
        if not (self._device and self._device.accelerated):
            self._device = self.options.environment.device(device_in_use())
        return self._device

    @property
    def is_done(self) -> bool:
        return self.decided and self.settings == self.own and not self.seeds

    @property
    def is_due(self) -> bool:
        return not self.decided and self.before.batches >= self.next_review

    @property
    def review_is_near(self) -> bool:
        return not self.decided and self.before.batches > self.next_review - _LAST_STEPS

    def time_device(self) -> None:
        """After a step. Just before a review, a wait for the device shows how much of the loading
        it hides. Steps vary, so there are a few, unless workers would load ahead during them."""
        left, recent = self.next_review - self.before.batches, self.next_review // 2
        most = 1 if self.first.num_workers or recent < 8 else _SYNCED_STEPS
        known = self._device and self._device.accelerated
        if not known and self.device.accelerated:
            self.before.interrupted()  # By the search for the model.
        elif 0 < left <= most and decision.is_waiting(self.before.window(recent)):
            self._synchronize(self.before, recent)

    def end_epoch(self, settings: Settings) -> None:
        """What the device has yet to do belongs in the time of the tuned batches."""
        if settings is not self.first:
            self._synchronize(self.after, 1)

    def _synchronize(self, timings: BatchTimings, batches: int) -> None:
        if self.device.active:
            start = self.options.environment.clock()
            self.device.synchronize()
            timings.synchronized(self.options.environment.clock() - start, batches)

    def timings(self, settings: Settings) -> BatchTimings:
        return self.before if settings is self.first else self.after

    def fetched(self, settings: Settings, seconds: float) -> None:
        self.latest, self.has_differed = settings, self.has_differed or settings is not self.own
        self.timings(settings).fetched(seconds)

    def keep(self, reason: str, warn: bool = False, is_final: bool = True) -> None:
        """The script's own settings hold from here on. If that `is_final`, a pick is taken back."""
        self.decided, self.status, self.settings = True, reason, self.own
        if warn:
            self.warn(reason)
        if self.log.earlier.pick and is_final:
            self.log.remember(EarlierRun())
        self.log.save(None, f"It keeps its settings, as {reason}.", is_final)

    def warn(self, reason: str) -> None:
        text = f"warning: the loader made at {self.log.place} keeps its settings, as {reason}"
        self.announcer.once(text)

    def note(self, text: str) -> None:
        self.announcer.once(f"note: {text}")

    def check_gain(self) -> None:
        after, untuned, earlier = self.after, self.untuned, self.log.earlier
        if not untuned or self.settings == self.own or after.batches < 4:
            return
        if after.usual_seconds() > 1.25 * after.batches * untuned.seconds + 1:
            self.keep("the tuned ones were slower in this script")
            self.log.remember(EarlierRun(bool(earlier.pick), 0, untuned.wait_seconds))

    def apply(self, loader: Loader, settings: Settings, status: str) -> None:
        """For settings that have just passed the checks."""
        self.settings, self.status = settings, status
        if not self.own.num_workers and start_method(loader.multiprocessing_context) != "fork":
            self._imported = module_state(loader)

    def check_module_state(self, loader: Loader) -> None:
        """Before added workers start. Unless they are forked, they miss later changes to it."""
        is_at_stake = self._imported and self.settings.num_workers
        if is_at_stake and (paths := changed(self._imported, module_state(loader))):
            self.keep(worker_safety.not_imported(paths[0]), warn=True)

    def with_cache(self, loader: Loader) -> Loader:
        """One sample cache serves all epochs."""
        if not self.settings.sample_cache:
            return loader
        if uncached(self._cached) is not loader.dataset:
            self._cached = Cached(loader.dataset)
        return copied(loader, dataset=self._cached)

    def tuned(self, loader: Loader) -> Loader:
        """A copy to start workers from. The script's own object is never changed."""
        return with_fetching(self.with_cache(without_subclass(loader)), self.settings)

    def new_salt(self) -> tuple[int, int]:
        """It differs for each start of workers, on each rank."""
        return self.rank, next(self._starts)

    def first_place(self, loader: Loader, epoch: Any) -> Place | None:
        """For `reproducible`, once in each epoch. A seed comes again with persistent workers, and
        with a generator that is made anew. A script that reseeds torch itself wants the repeat."""
        if not self.seeds:
            return None
        repeats = self._epoch_seeds[seed := seed_of(epoch)]
        if loader.persistent_workers or loader.generator is not None:
            self._epoch_seeds[seed] += 1
        return seed, self.rank, repeats, 0 if loader.num_workers else batches_given(epoch)

    def received(self, batch: Any, report: Report) -> Any:
        """Makes a batch from a worker ready for the script."""
        if report.unsendable:
            raise pickle.PicklingError(f"A worker can't send its batch: {report.unsendable}")
        if report.drew and not self.seeds:
            self.note(DRAWS_DIFFER)
        return self._kept.release(batch)
