"""The search of a running loop. It asks for windows and never blocks, and it never ends.

It watches the present settings until a window suggests a change that is worth a trial. The trial
runs the new settings, and the old ones again if that leaves doubt. The winner is then watched.
"""

import collections
import logging
import math
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import NamedTuple

from speedtune.engine.workers.board import differ_in_switches_only
from speedtune.engine.workers.prefetcher import DRAINED_ROUNDS
from speedtune.live.model import Machine, Model, own_pace
from speedtune.live.proposals import WAITING, Change, Limits, Proposal, keeping, proposals
from speedtune.live.rejections import Rejection, Rejections, StorageLimit
from speedtune.live.trial import Trial, Verdict
from speedtune.live.windows import Mean, Request, Window, pooled
from speedtune.settings import Settings

logger = logging.getLogger(__name__)

_WATCHED_BATCHES = 8  # In a window, once the settings are steady.
_WATCHED_SECONDS = 0.25  # At least, so that closing windows costs next to nothing.
_MOST_BATCHES = 4096
_POOLED_WINDOWS = 32
_SHORT_EPOCH = 32  # Batches, beside two for each worker.
_TRIAL_BATCHES = 4  # In a trial's first window. Each further one has twice as many.
_TRIAL_SECONDS = 0.1
_TRIAL_WINDOWS = 3
_WORKERS_GAIN = 0.03  # To be expected of other workers.
_DRAWS_GAIN = 0.1  # The same, if they are the first to change the script's random draws.
_NEAR_EPOCH_END = 100  # Batches, for a trial that has to wait for the next epoch.
# Trials may lose this long, and these shares of the job so far and of what tuning saves.
_FREE_SECONDS = 0.7
_JOB_SHARE = 0.015
_SAVED_SHARE = 0.25
_UNTRIED = (Change.KEEPING, Change.PREFETCH)  # These cost only memory, so they need no trial.


class Allowed(NamedTuple):
    settings: Settings  # The nearest to a proposal that fit, and that keep the training the same.
    changes_draws: bool = False
    seconds: float = 0.0  # What finding that out took.
    is_pending: bool = False  # Whether the rest of the proposal may be allowed soon.


@dataclass(frozen=True, kw_only=True)
class Learned:
    """What one run's search leaves for the next."""

    rejections: list[Rejection] = field(default_factory=list)
    own_seen: Window | None = None


Windows = Generator[Request, Window, Window]


class LiveSearch:
    """Send `run()` the window for each request that it yields.

    Args:
        own: the script's settings, and `first` those that it starts with.
        allow: checks a proposal, given a window of the present settings. It may take a while.
        budget: the most seconds that trials may lose before the loop's costs change.
    """

    def __init__(
        self,
        *,
        own: Settings,
        first: Settings,
        machine: Machine,
        allow: Callable[[Proposal, Window], Allowed],
        budget: float,
        learned: Learned,
    ) -> None:
        self.settings = first  # The best so far.
        self.is_at_rest = False  # Whether it has nothing more to try for now.
        self.is_too_short = False  # Whether a proposal would not repay its trial.
        self.is_out_of_budget = False  # Whether one would lose more than the budget allows.
        self.trials: list[Window] = []  # The latest.
        self.seen: Window | None = None  # With `settings`.
        self.own_seen = learned.own_seen
        self.lost = 0.0  # Seconds, to checks and trials.
        self.lost_in_windows = 0.0
        self._own = own
        self._machine = machine
        self._allow = allow
        self._budget = budget
        self._rejections = Rejections(learned.rejections)
        self._running = first
        self._recent = collections.deque[Window](maxlen=_POOLED_WINDOWS)
        self._batches = 0
        self._seconds = 0.0
        self._saved = 0.0
        self._lost_earlier = 0.0  # Before the costs last changed.
        self._storage = StorageLimit()
        self._under_way: Trial | None = None
        self._has_checked = first.num_workers != own.num_workers

    @property
    def learned(self) -> Learned:
        return Learned(rejections=self._rejections.all(), own_seen=self.own_seen)

    @property
    def is_in_trial(self) -> bool:
        return self._under_way is not None

    def model(self, seen: Window) -> Model:
        return Model(seen, self._machine)

    def run(self) -> Generator[Request, Window, None]:
        if self.settings.num_workers and not (self._machine.forks or self.settings.keep_workers):
            yield from self._keep_if_epochs_are_short()
        yield from self._watch(skip=self.settings.num_workers)
        while True:
            proposal = self._next_proposal() if self.seen else None
            self.is_at_rest = proposal is None
            if proposal:
                yield from self._try(proposal)
            else:
                yield from self._watch()

    def _keep_if_epochs_are_short(self) -> Generator[Request, Window, None]:
        """Workers that are not forked take seconds to start, and the first epoch may end before
        a window does."""
        first = yield from self._request(self.settings, 0, skip=1)
        most = 2 * self.settings.num_workers + _SHORT_EPOCH
        if first.epoch_batches is not None and first.epoch_batches <= most:
            self.settings = self._allow(keeping(self.settings), first).settings

    def _request(self, settings: Settings, batches: int, skip: int = 0) -> Windows:
        workers = max(1, settings.num_workers)
        whole_rounds = workers * math.ceil(min(batches, _MOST_BATCHES) / workers)
        request = Request(settings, whole_rounds, skip + self._delay(settings))
        self._running = settings
        window = yield request
        self._batches += window.given
        self._seconds += window.seconds
        if self.own_seen and settings != self._own:
            now = window if window.batches else self.seen or self.own_seen
            pace = own_pace(self.model(self.own_seen), self.model(now))
            self._saved += window.given * pace - window.seconds
        return window

    def _waits_for_epoch(self, old: Settings, new: Settings) -> bool:
        """The script's own workers are not replaced in mid-epoch, which would change its draws."""
        has_own_workers = old.num_workers == new.num_workers == self._own.num_workers > 0
        return has_own_workers and not differ_in_switches_only(old, new)

    def _delay(self, new: Settings) -> int:
        """The batches until `new` has taken hold, and its workers have each given one."""
        old = self._running
        if new.but(keep_workers=False) == old.but(keep_workers=False):
            return 0
        remaining = (self.seen and self.seen.remaining) or 0
        if self._waits_for_epoch(old, new):
            return remaining + new.num_workers
        if differ_in_switches_only(old.but(prefetch_factor=new.prefetch_factor), new):
            return old.queue_depth
        rounds = old.prefetch_factor or 0
        if old.num_workers != self._own.num_workers:
            rounds = min(rounds, DRAINED_ROUNDS)
        return rounds * old.num_workers + new.num_workers

    def _batches_in(self, seconds: float) -> int:
        return math.ceil(seconds / self.seen.steady_pace) if self.seen else 0

    def _watch(self, skip: int = 0) -> Generator[Request, Window, None]:
        """The first windows are short, so that a slow loader soon gets its workers."""
        full = max(_WATCHED_BATCHES, self._batches_in(_WATCHED_SECONDS))
        so_far = sum(each.batches for each in self._recent)
        window = yield from self._request(self.settings, min(full, max(2, so_far)), skip)
        differs = window.batches and self._differs(window, 1.3)
        if differs and so_far < _TRIAL_BATCHES:  # The first few are often unlike the rest.
            self._recent.clear()
        elif differs:
            again = yield from self._request(self.settings, full)  # That one may be half and half.
            if again.batches and self._differs(again, 1.3):
                logger.debug("The loop's costs have changed: %s", again)
                self._recent.clear()
                self._lost_earlier = self.lost
            else:
                self._recent.append(window)
            window = again
        self._note(window)

    def _differs(self, window: Window, factor: float) -> bool:
        """Whether loading or the step takes `factor` times as long as before, or the reverse."""
        if self.seen is None:
            return False
        noticeable = 0.05 * self.seen.steady_pace
        loads = (Mean(each.usual_load, each.load.error) for each in (self.seen, window))
        for old, new in (loads, (self.seen.step, window.step)):
            change = new.minus(old)
            least = max(3 * change.error, (factor - 1) * min(old.value, new.value), noticeable)
            if abs(change.value) > least:
                return True
        return False

    def _note(self, window: Window) -> None:
        """Adds a window of the present settings to what is known of them."""
        if not (window.batches or self._recent):
            return
        self._recent.append(window)
        seen = pooled(self._recent)
        self.seen = seen if seen.batches else self.seen
        if self.seen and self.settings == self._own:
            self.own_seen = self.seen

    @property
    def has_evidence(self) -> bool:
        """With gradient accumulation, a step takes longest only after several others."""
        seen = self.seen
        if seen is None:
            return False
        waited = seen.batches * seen.steady_pace * seen.waiting_share
        is_plain = waited >= 0.3 and seen.waiting_share >= 0.5
        return is_plain or (seen.batches >= 8 and self._seconds >= 0.2)

    def _next_proposal(self) -> Proposal | None:
        assert self.seen
        seen, model = self.seen, self.model(self.seen)
        own_seen = self.model(self.own_seen) if self.own_seen else None
        too_many = self._rejections.too_many_workers(seen, self._batches)
        limits = Limits(too_many, self._storage.enough_workers(seen, self._batches))
        self.is_too_short = self.is_out_of_budget = False
        for proposal in proposals(model, self._own, own_seen, limits):
            change = proposal.change
            if not (self.has_evidence or change is Change.KEEPING):
                continue
            has_lost = self._rejections.holding(change, seen, self._batches)
            if has_lost and change is not Change.MORE_WORKERS:  # Those have `too_many`.
                continue
            if not self._is_promising(proposal, changes_draws=seen.draws):
                continue
            proposal = self._scaled_down(proposal)
            if not self._is_affordable(proposal):
                self.is_too_short = True
                self.is_out_of_budget |= not self._is_in_budget(self._cost(proposal))
                continue
            workers = proposal.settings.num_workers
            allowed = self._allow(proposal, seen)
            self.lost += allowed.seconds
            self._has_checked |= workers != seen.settings.num_workers
            settings = allowed.settings
            if change is Change.MORE_WORKERS and settings.num_workers < workers:
                proposal = proposal._replace(gain=model.gain(settings))
            if settings != self.settings and self._is_promising(proposal, allowed.changes_draws):
                return proposal._replace(settings=settings)
            if not allowed.is_pending:
                self._rejections.add(change, seen.settings.num_workers, seen, self._batches)
        return None

    def _scaled_down(self, proposal: Proposal) -> Proposal:
        """Where workers are slow to start, fewer may repay that when all those needed would not."""
        assert self.seen
        model = self.model(self.seen)
        while proposal.change is Change.MORE_WORKERS and not self._is_affordable(proposal):
            half = proposal.settings.but(num_workers=proposal.settings.num_workers // 2)
            if half.num_workers < max(2, 2 * self.settings.num_workers):
                break
            smaller = proposal._replace(settings=half, gain=model.gain(half))
            if not self._is_promising(smaller, self.seen.draws):
                break
            proposal = smaller
        return proposal

    def _is_promising(self, proposal: Proposal, changes_draws: bool) -> bool:
        assert self.seen
        seen, settings = self.seen, proposal.settings
        is_far_off = (seen.remaining is None) or seen.remaining > _NEAR_EPOCH_END
        if is_far_off and self._waits_for_epoch(self.settings, settings):
            return False
        if proposal.change is Change.FEWER_WORKERS:
            return True
        if proposal.change is not Change.MORE_WORKERS:
            return proposal.gain >= WAITING / 3
        # A trial that loses has changed the draws all the same.
        is_first = changes_draws and self.settings.num_workers == self._own.num_workers
        return proposal.gain >= (_DRAWS_GAIN if is_first else _WORKERS_GAIN)

    def _switch_seconds(self, old: Settings, new: Settings) -> float:
        assert self.seen
        if differ_in_switches_only(old, new) or not new.num_workers:
            return 0.0
        if old.but(prefetch_factor=new.prefetch_factor) == new:
            return 0.0
        load = self.seen.load
        slow_batch = load.value + 2 * load.error * math.sqrt(self.seen.batches)
        stall = slow_batch if self.seen.waiting_share < 0.5 else 0.0
        return new.num_workers * self._machine.start_seconds + stall

    def _cost(self, proposal: Proposal) -> float:
        cost = self._switch_seconds(self.settings, proposal.settings)
        needs_check = proposal.change in (Change.MORE_WORKERS, Change.THREADS)
        if needs_check and not self._has_checked:
            cost += self._machine.check_seconds
        return cost

    def _is_in_budget(self, seconds: float) -> bool:
        return self.lost - self._lost_earlier + seconds <= self._budget

    def _may_lose(self, seconds: float, expected_saving: float = 0.0) -> bool:
        assert self.seen
        job = self._seconds + (self.seen.remaining or 0) * self.seen.steady_pace
        saved = max(0.0, self._saved) + expected_saving
        if not self._is_in_budget(seconds):
            return False
        return self.lost + seconds <= _FREE_SECONDS + _JOB_SHARE * job + _SAVED_SHARE * saved

    def _is_affordable(self, proposal: Proposal) -> bool:
        """The job is taken to go on for the rest of this epoch, and for as long as it has run."""
        assert self.seen
        cost = self._cost(proposal)
        coming = (self.seen.remaining or 0) + self._batches
        saving = proposal.gain * self.model(self.seen).pace * coming
        if proposal.change is Change.FEWER_WORKERS:
            return cost < _JOB_SHARE * self._seconds and self._may_lose(cost)
        if proposal.change in _UNTRIED:
            return True
        if proposal.change is Change.OWN:  # It may be all that ends a loss.
            return saving >= 2 * cost
        if self.model(self.seen).has_busy_step:  # The model knows least about such a step.
            saving /= 2
        has_misled = self._rejections.holding(proposal.change, self.seen, self._batches)
        return saving >= 2 * cost and self._may_lose(cost, 0.0 if has_misled else saving)

    def _try(self, proposal: Proposal) -> Generator[Request, Window, None]:
        assert self.seen
        logger.debug("Trying %s, for a gain of %.0f%%", proposal.settings, 100 * proposal.gain)
        new, change = proposal.settings, proposal.change
        if change in _UNTRIED:
            return (yield from self._take_untried(new))
        trial = Trial(change, self._machine, old=[self.seen])
        batches = max(_TRIAL_BATCHES, self._batches_in(_TRIAL_SECONDS))
        self._under_way = trial
        yield from self._run_trial(trial, new, batches)
        self._conclude(trial, new)
        if self._running != self.settings:
            self._note((yield from self._trial_window(self.settings, batches)))

    def finish(self, last: Window) -> None:
        """Judges a trial that the job's end has cut short by the batches that it has had."""
        trial = self._under_way
        if trial is None:
            return
        new = trial.new[0].settings if trial.new else last.settings
        (trial.new if last.settings == new else trial.old).append(last)
        self._book_trial(last)
        if trial.gain():
            self._conclude(trial, new)

    def _conclude(self, trial: Trial, new: Settings) -> None:
        assert self.seen
        old, change, self._under_way = self.settings, trial.change, None
        has_won = trial.has_won()
        logger.debug("It has %s, with a gain of %s", "won" if has_won else "lost", trial.gain())

        if not has_won or change in (Change.FEWER_WORKERS, Change.OWN):
            is_any_too_many = change is Change.MORE_WORKERS and trial.would_fewer_lose_too()
            too_many = old.num_workers + 1 if is_any_too_many else new.num_workers
            self._rejections.add(change, too_many, self.seen, self._batches)
        if self._own in (old, new):
            seen = pooled(trial.old if old == self._own else trial.new)
            self.own_seen = seen if seen.batches else self.own_seen
            if has_won and change is Change.OWN:
                self._rejections.add(Change.MORE_WORKERS, old.num_workers, seen, self._batches)
        if change is Change.MORE_WORKERS:
            pace = pooled(trial.new).steady_pace
            self._storage = StorageLimit(trial.enough_workers(), pace, self._batches)
        if has_won:
            self.settings = new
            self._recent.clear()
        for window in trial.new if has_won else trial.old[1:]:
            self._note(window)

    def _take_untried(self, new: Settings) -> Generator[Request, Window, None]:
        """A longer queue shows what it is worth only once it has filled."""
        added = max(0, new.queue_depth - self.settings.queue_depth)
        self.settings = new
        self._recent.clear()
        self._note((yield from self._request(new, 2 * _WATCHED_BATCHES, skip=added // 2)))

    def _run_trial(
        self, trial: Trial, new: Settings, batches: int
    ) -> Generator[Request, Window, None]:
        """The old settings run again only if the new ones leave doubt."""
        old = self.settings
        there_and_back = self._switch_seconds(new, old) + self._switch_seconds(old, new)
        for turn in range(_TRIAL_WINDOWS):
            trial.new.append((yield from self._trial_window(new, batches << turn)))
            if trial.verdict() is not Verdict.OPEN or turn == _TRIAL_WINDOWS - 1:
                return
            if not (trial.has_won() or self._may_lose(0.0)):
                return
            is_cheap = there_and_back < 0.2 * _FREE_SECONDS
            if is_cheap and self._may_lose(there_and_back) and not self._waits_for_epoch(old, new):
                trial.old.append((yield from self._trial_window(old, batches << turn)))
                if trial.verdict() is not Verdict.OPEN:
                    return

    def _trial_window(self, settings: Settings, batches: int) -> Windows:
        window = yield from self._request(settings, batches)
        self._book_trial(window)
        return window

    def _book_trial(self, window: Window) -> None:
        assert self.seen
        lost = max(0.0, window.seconds - window.given * self.model(self.seen).pace)
        self.lost += lost
        self.lost_in_windows += lost
        self.trials = [*self.trials[-99:], window]
