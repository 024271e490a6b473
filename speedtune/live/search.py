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
from speedtune.live.model import Machine, Model, time_saved
from speedtune.live.proposals import WAITING, Change, Proposal, proposals
from speedtune.live.rejections import Rejection, Rejections
from speedtune.live.windows import Mean, Request, Window, pooled
from speedtune.settings import Settings

logger = logging.getLogger(__name__)

_WATCHED_BATCHES = 16  # In a window, once the settings are steady.
_WATCHED_SECONDS = 0.25  # At least, so that closing windows costs next to nothing.
_MOST_BATCHES = 4096
_POOLED_WINDOWS = 16
_TRIAL_BATCHES = 4  # In a trial's first window. Each further one has twice as many.
_TRIAL_SECONDS = 0.1
_TRIAL_WINDOWS = 4
_LEAST_GAIN = 0.02  # For a trial to win.
_CLEAR_GAIN = 0.15  # Drift does not explain more than this, so the old settings don't run again.
_WORKERS_GAIN = 0.05  # To be expected of other workers.
_NEAR_EPOCH_END = 100  # Batches, for a trial that has to wait for the next epoch.
# Trials may lose this long, and these shares of the job so far and of what tuning saves.
_FREE_SECONDS = 0.7
_JOB_SHARE = 0.015
_SAVED_SHARE = 0.25


class Allowed(NamedTuple):
    settings: Settings  # The nearest to a proposal that fit, and that keep the training the same.
    changes_draws: bool = False
    seconds: float = 0.0  # What finding that out took.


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
        allow: checks a proposal. Its first call about other workers may take a while.
        budget: the most seconds that trials may lose before the loop's costs change.
    """

    def __init__(
        self,
        *,
        own: Settings,
        first: Settings,
        machine: Machine,
        allow: Callable[[Proposal], Allowed],
        budget: float,
        learned: Learned,
    ) -> None:
        self.settings = first  # The best so far.
        self.is_at_rest = False  # Whether it has nothing more to try for now.
        self.is_too_short = False  # Whether a proposal would not repay its trial.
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
        self._has_checked = first.num_workers != own.num_workers

    @property
    def learned(self) -> Learned:
        return Learned(rejections=self._rejections.all(), own_seen=self.own_seen)

    def model(self, seen: Window) -> Model:
        return Model(seen, self._machine)

    def run(self) -> Generator[Request, Window, None]:
        yield from self._watch(skip=max(1, self.settings.num_workers))
        while True:
            proposal = self._next_proposal() if self.has_evidence else None
            self.is_at_rest = proposal is None
            if proposal:
                yield from self._try(proposal)
            else:
                yield from self._watch()

    def _request(self, settings: Settings, batches: int, skip: int = 0) -> Windows:
        workers = max(1, settings.num_workers)
        whole_rounds = workers * math.ceil(min(batches, _MOST_BATCHES) / workers)
        request = Request(settings, whole_rounds, skip + self._delay(settings))
        self._running = settings
        window = yield request
        self._batches += window.given
        self._seconds += window.seconds
        if self.own_seen and settings != self._own:
            self._saved += window.given * self.model(self.own_seen).pace - window.seconds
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
        return old.queue_depth + (0 if differ_in_switches_only(old, new) else new.num_workers)

    def _batches_in(self, seconds: float) -> int:
        return math.ceil(seconds / max(1e-9, self.seen.steady_pace)) if self.seen else 0

    def _watch(self, skip: int = 0) -> Generator[Request, Window, None]:
        """The first windows are short, so that a slow loader soon gets its workers."""
        full = max(_WATCHED_BATCHES, self._batches_in(_WATCHED_SECONDS))
        so_far = sum(each.batches for each in self._recent)
        window = yield from self._request(self.settings, min(full, max(2, so_far)), skip)
        if window.batches and self._differs(window, 1.3):
            again = window
            if not self._differs(window, 2):
                again = yield from self._request(self.settings, full)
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
        for old, new in ((self.seen.load, window.load), (self.seen.step, window.step)):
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
        self.is_too_short = False
        for proposal in proposals(model, self._own, own_seen, too_many):
            change, workers = proposal.change, proposal.settings.num_workers
            has_lost = self._rejections.holding(change, seen, self._batches)
            if has_lost and change is not Change.MORE_WORKERS:  # Those have `too_many`.
                continue
            if not self._is_promising(proposal, changes_draws=seen.draws):
                continue
            if not self._is_affordable(proposal):
                self.is_too_short = True
                continue
            allowed = self._allow(proposal)
            self.lost += allowed.seconds
            self._has_checked |= workers != seen.settings.num_workers
            settings = allowed.settings
            if change is Change.MORE_WORKERS and settings.num_workers < workers:
                proposal = proposal._replace(gain=1 - model.predict(settings) / model.pace)
            if settings != self.settings and self._is_promising(proposal, allowed.changes_draws):
                return proposal._replace(settings=settings)
            self._rejections.add(change, seen.settings.num_workers, seen, self._batches)
        return None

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
        needed = _WORKERS_GAIN
        if changes_draws and self.settings.num_workers == self._own.num_workers:
            # A trial that loses has changed the draws all the same. And a step on several threads
            # suffers more from workers than the model knows.
            needed *= 4 if seen.script_cpu > 1.3 * seen.cycle.value else 2
        return proposal.gain >= needed

    def _switch_seconds(self, old: Settings, new: Settings) -> float:
        assert self.seen
        if differ_in_switches_only(old, new) or not new.num_workers:
            return 0.0
        if old.but(prefetch_factor=new.prefetch_factor) == new:
            return 0.0
        stall = self.seen.load.value if self.seen.waiting_share < 0.5 else 0.0
        return new.num_workers * self._machine.start_seconds + stall

    def _may_lose(self, seconds: float, expected_saving: float = 0.0) -> bool:
        assert self.seen
        job = self._seconds + (self.seen.remaining or 0) * self.seen.steady_pace
        saved = max(0.0, self._saved) + expected_saving
        if self.lost - self._lost_earlier + seconds > self._budget:
            return False
        return self.lost + seconds <= _FREE_SECONDS + _JOB_SHARE * job + _SAVED_SHARE * saved

    def _is_affordable(self, proposal: Proposal) -> bool:
        """The job is taken to go on for the rest of this epoch, and for as long as it has run."""
        assert self.seen
        cost = self._switch_seconds(self.settings, proposal.settings)
        needs_check = proposal.change in (Change.MORE_WORKERS, Change.THREADS)
        if needs_check and not self._has_checked:
            cost += self._machine.check_seconds
        coming = (self.seen.remaining or 0) + self._batches
        saving = proposal.gain * self.model(self.seen).pace * coming
        if proposal.change is Change.FEWER_WORKERS:
            return cost < _JOB_SHARE * self._seconds and self._may_lose(cost)
        if proposal.change is Change.OWN:  # It may be all that ends a loss.
            return saving >= 2 * cost
        return saving >= 2 * cost and self._may_lose(cost, saving)

    def _try(self, proposal: Proposal) -> Generator[Request, Window, None]:
        assert self.seen
        logger.debug("Trying %s, for a gain of %.0f%%", proposal.settings, 100 * proposal.gain)
        old, new = self.settings, proposal.settings
        windows: dict[Settings, list[Window]] = {old: [self.seen], new: []}
        least = _LEAST_GAIN if proposal.change is not Change.FEWER_WORKERS else -_LEAST_GAIN
        least = 0.0 if proposal.change is Change.OWN else least
        batches = max(_TRIAL_BATCHES, self._batches_in(_TRIAL_SECONDS))
        if proposal.change in (Change.PREFETCH, Change.FEWER_WORKERS):  # Stalls are rare.
            batches = max(batches, _WATCHED_BATCHES)
        gain = None
        for turn in range(_TRIAL_WINDOWS):
            windows[new].append((yield from self._trial_window(new, batches << turn)))
            gain = self._gain(windows[old], windows[new])
            if gain is None and turn:  # The settings never took hold.
                break
            if gain and self._is_decided(gain, least, has_alternated=len(windows[old]) > 1):
                break
            there_and_back = self._switch_seconds(new, old) + self._switch_seconds(old, new)
            is_cheap = there_and_back < 0.2 * _FREE_SECONDS or turn == 1
            may_alternate = is_cheap and not self._waits_for_epoch(old, new)
            if gain and gain.value < 0 and not self._may_lose(0.0):
                break
            if may_alternate and turn < _TRIAL_WINDOWS - 1 and self._may_lose(there_and_back):
                windows[old].append((yield from self._trial_window(old, batches << turn)))
                gain = self._gain(windows[old], windows[new])
                if gain and self._is_decided(gain, least, has_alternated=True):
                    break
        has_won = gain is not None and gain.value > least
        logger.debug("It has %s, with a gain of %s", "won" if has_won else "lost", gain)
        if not has_won or proposal.change in (Change.FEWER_WORKERS, Change.OWN):
            self._rejections.add(proposal.change, new.num_workers, self.seen, self._batches)
        if old == self._own or new == self._own:
            seen = pooled(windows[self._own])
            self.own_seen = seen if seen.batches else self.own_seen
        if has_won and proposal.change is Change.OWN:
            self._rejections.add(Change.MORE_WORKERS, old.num_workers, seen, self._batches)
        if has_won:
            self.settings = new
            self._recent.clear()
        for window in windows[new] if has_won else windows[old][1:]:
            self._note(window)
        if self._running != self.settings:
            self._note((yield from self._trial_window(self.settings, batches)))

    def _trial_window(self, settings: Settings, batches: int) -> Windows:
        assert self.seen
        window = yield from self._request(settings, batches)
        lost = max(0.0, window.seconds - window.given * self.model(self.seen).pace)
        self.lost += lost
        self.lost_in_windows += lost
        self.trials = [*self.trials[-99:], window]
        return window

    def _gain(self, old: list[Window], new: list[Window]) -> Mean | None:
        """As a share of the old pace."""
        before, after = self.model(pooled(old)), self.model(pooled(new))
        if not after.seen.batches:
            return None
        saved = time_saved(before, after)
        return Mean(saved.value / before.pace, saved.error / before.pace)

    def _is_decided(self, gain: Mean, least: float, *, has_alternated: bool) -> bool:
        if gain.value + 1.5 * gain.error < least:
            return True
        is_sure = gain.value - 2 * gain.error > least
        return is_sure and (has_alternated or gain.value > _CLEAR_GAIN or least < 0)
