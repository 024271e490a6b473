"""One loader of a running script, from its first batch to the line that says what became of it."""

import itertools
import pickle
import sys
import weakref
from contextlib import suppress
from typing import Any

from speedtune._compat.contracts import check_contracts
from speedtune._compat.dataloader import Loader, has_own_iterator, without_subclass
from speedtune.common.identity import hashed
from speedtune.distributed.messaging import has_peers, own_rank
from speedtune.errors import Unmeasurable, last_line
from speedtune.loading.build import settings_of, with_fetching
from speedtune.loading.kept_batches import KeptBatches
from speedtune.machine.device import Device, device_in_use
from speedtune.measure.step.runner import ObservedStep
from speedtune.notices import DRAWS_DIFFER, ORDER_DIFFERS
from speedtune.report.formatting import duration
from speedtune.script import decision, worker_safety
from speedtune.script.decision import EarlierRun, Options, Vote
from speedtune.script.lazy_handles import LazyHandles
from speedtune.script.timings import BatchTimings, Window
from speedtune.script.worker_side import Report
from speedtune.settings import IN_LOADER, TABLE, Settings

_LAST_STEPS = 8
_SYNCED_STEPS = 3
_TUNED = [name for name, row in TABLE.items() if row.searched_by_default]


class LoaderMonitor:
    """It is reviewed after 4, 8, 16, ... batches: counts that all ranks reach together."""

    def __init__(
        self,
        loader: Loader,
        callers: tuple[str, ...],
        ordinal: int,
        kind: str,
        options: Options,
        said: set[str],
    ) -> None:
        """`said` holds the lines that any loader of this script has printed once already."""
        self.callers, self._options, self._memo = callers, options, decision.Memo(kind, options)
        self._lasting = False  # Whether what tuning found may be relied on in later runs.
        self._shared_name = hashed([callers[0].rpartition("/")[2], ordinal])
        self.own = self.settings = settings_of(loader)
        self.rank, self._name = own_rank(), type(loader.dataset).__name__
        self.handles = LazyHandles()
        self.setup_writes: set[str] = set()  # What a new worker writes, and the script does not.
        self.rounding_is_checked = False
        self._device: Device | None = None
        # A stream, and the batches of a whole epoch of it with the script's own settings.
        self.own_epoch: tuple[weakref.ref[Any], int] | None = None
        self.before, self.after = BatchTimings(), BatchTimings()
        self.cut_short_at: int | None = None  # Where the script broke off its last epoch.
        self.given: int | None = None  # The batches of an epoch that has not reached its end.
        self._starts, self._kept, self._said = itertools.count(), KeptBatches(), said
        self._next_review, self._seen = 4, Window(0, 0.0, ObservedStep(0.0, 0.0))
        self.decided, self._status = False, "it gave too few batches to judge"
        try:
            check_contracts()
            if has_own_iterator(loader):
                self.keep(f"{type(loader).__name__} loads in its own way")
        except Unmeasurable as reason:
            self.keep(str(reason), warn=True)

    @property
    def device(self) -> Device:
        if not (self._device and self._device.accelerated):
            self._device = self._options.environment.device(device_in_use())
        return self._device

    @property
    def is_done(self) -> bool:
        return self.decided and self.settings == self.own

    @property
    def is_due(self) -> bool:
        return not self.decided and self.before.batches >= self._next_review

    @property
    def review_is_near(self) -> bool:
        return not self.decided and self.before.batches > self._next_review - _LAST_STEPS

    def time_device(self) -> None:
        """After a step. Just before a review, a wait for the device shows how much of the loading
        it hides. Steps vary, so there are a few, unless workers would load ahead during them."""
        left, recent = self._next_review - self.before.batches, self._next_review // 2
        most = 1 if self.own.num_workers or recent < 8 else _SYNCED_STEPS
        known = self._device and self._device.accelerated
        if not known and self.device.accelerated:
            self.before.interrupted()  # By the search for the model.
        elif 0 < left <= most and decision.is_waiting(self.before.window(recent)):
            self._synchronize(self.before, recent)

    def end_epoch(self, settings: Settings) -> None:
        """What the device has yet to do belongs in the time of the tuned batches."""
        if settings is not self.own:
            self._synchronize(self.after, 1)

    def _synchronize(self, timings: BatchTimings, batches: int) -> None:
        if self.device.active:
            start = self._options.environment.clock()
            self.device.synchronize()
            timings.synchronized(self._options.environment.clock() - start, batches)

    def timings(self, settings: Settings) -> BatchTimings:
        return self.before if settings is self.own else self.after

    def keep(self, reason: str, warn: bool = False) -> None:
        """The script's own settings hold from here on."""
        self.decided, self._status, self.settings = True, reason, self.own
        if warn:
            self._warn(reason)

    def _warn(self, reason: str) -> None:
        self._say_once(
            f"warning: the loader made at {self.callers[0]} keeps its settings, as {reason}"
        )

    def note(self, text: str) -> None:
        self._say_once(f"note: {text}")

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._say(text, always=True)

    def _say(self, text: str, always: bool = False) -> None:
        if not self.rank and (always or self._options.verbose):
            print(f"speedtune: {text}", file=sys.stderr, flush=True)

    def check_gain(self) -> None:
        after = self.after
        is_slower = after.seconds > 1.25 * after.batches * self._seen.seconds + 1
        if self.settings != self.own and after.batches >= 4 and is_slower:
            self.keep("the tuned ones were slower in this script")
            self._memo.write(EarlierRun(self._lasting, 0, self._seen.wait_seconds))

    def tuned(self, loader: Loader) -> Loader:
        """A copy to start workers from. The script's own object is never changed."""
        return with_fetching(without_subclass(loader), self.settings)

    def new_salt(self) -> tuple[int, int]:
        """It differs for each start of workers, on each rank."""
        return self.rank, next(self._starts)

    def received(self, batch: Any, report: Report) -> Any:
        """Makes a batch from a worker ready for the script."""
        if report.unsendable:
            raise pickle.PicklingError(f"A worker can't send its batch: {report.unsendable}")
        if report.drew:
            self.note(DRAWS_DIFFER)
        return self._kept.release(batch)

    def review(self, loader: Loader, position: int, writes: str | None) -> None:
        """`writes` says what changes during this epoch that rules workers out, if anything does."""
        recent, self._next_review = self._next_review // 2, 2 * self._next_review
        seen = self.before.window(recent)
        self.before.forget_device()
        if self.cut_short_at and position > self.cut_short_at:  # That was only a peek.
            self.cut_short_at = None
        try:
            hidden = seen.step.queued_seconds * self.before.batches
            at_stake = max(0.0, self.before.waited_seconds - hidden)  # Later epochs are unknown.
            with suppress(TypeError, NotImplementedError):
                remaining = (self.cut_short_at or len(loader)) - position
                at_stake += seen.wait_seconds * max(0, remaining)
            budget = decision.budget_for(seen, self.own.queue_depth, at_stake, self._memo)
            may_tune = has_peers() or not isinstance(budget, str)
            obstacle = writes or (worker_safety.obstacle(loader) if may_tune else None)
            if obstacle and not isinstance(budget, str):
                self._warn(obstacle)
            elif position < 2:
                obstacle = "its epochs are too short for workers"
            reason = obstacle or "another rank can't be tuned"
            self._status, wanted = (budget, 0.0) if isinstance(budget, str) else (reason, budget)
            agreed = decision.agree(self._shared_name, Vote(wanted, seen.step, bool(obstacle)))
            if agreed is None:
                self._status = "the other ranks did not read it at the same time"
                self._next_review *= 4  # Each such try costs the whole patience.
            elif agreed.budget:
                self._tune(loader, seen, agreed)
                self._seen = seen
            elif (
                budget == decision.KEPT_EARLIER and not has_peers()
            ):  # Ranks stop watching together.
                self.keep(decision.KEPT_EARLIER)
        except Exception as error:
            self.keep(f"tuning failed: {type(error).__name__}: {last_line(error)}", warn=True)

    def _tune(self, loader: Loader, seen: Window, vote: Vote) -> None:
        budget = vote.budget
        doing = "checking the earlier result for" if self._memo.read() else "tuning"
        self._say(f"{doing} the loader made at {self.callers[0]}, for at most {budget:g} s")
        with self.handles.hidden():
            result, warnings, self._lasting = decision.tune(
                loader, self.cut_short_at, vote, self._options, self.device.place
            )
        for text in result.warnings:
            self._say(f"warning: {text}", always=True)
        if result.samples_per_second is None:
            return self.keep("it could not be measured")
        source = "from the cache" if result.cached else f"tuned in {result.seconds:.1f} s"
        names = (*_TUNED, "batch_indexing")
        picked = self.own.but(**{name: getattr(result.config, name) for name in names})
        self.settings = self.own if picked == self.own else picked  # Each batch compares by `is`.
        for note in {DRAWS_DIFFER, ORDER_DIFFERS}.intersection(result.notes):
            self.note(note)
        kept = self.settings == self.own
        self.decided, self._status = True, f"nothing beat them ({source})" if kept else source
        if kept and any(each.code == "short-budget" for each in warnings):
            kept, budget = False, min(2 * budget, self._options.budget)  # For the next run.
        self._memo.write(EarlierRun(kept and self._lasting, budget, seen.wait_seconds))

    def describe(self) -> str:
        values = ((name, getattr(self.settings, name)) for name in _TUNED if name in IN_LOADER)
        paste = ", ".join(f"{name}={value}" for name, value in values if value is not None)
        head = f"speedtune: {self.callers[0]} ({self._name}): {paste}"
        if self.settings == self.own:
            return f"{head}; unchanged, as {self._status}"
        notes = [self._status]
        for name in sorted(self.settings.non_defaults().keys() - {*IN_LOADER, "sampling"}):
            value = getattr(self.settings, name)
            notes.append(f"with {name}={value}, which needs speedtune.auto()")
        if self.after.batches:
            before, after = self._seen.seconds, self.after.seconds / self.after.batches
            notes.append(f"a batch took {duration(before)} before and {duration(after)} after")
        return f"{head}; {'; '.join(notes)}"
