"""Remembers the changes that lost or were not allowed, so that they are not tried again at once."""

import math
from dataclasses import dataclass

from speedtune.live.proposals import Change
from speedtune.live.windows import Window

_ALIKE = 1.3  # Costs within this factor of each other are taken for the same.
# A change is also tried again if the settings that beat it turn out this much slower than they
# seemed, over so many batches.
_SLOWER, _SURE_BATCHES = 1.12, 32
_LEAST_WAIT = 16  # Batches. It doubles with each rejection of the same change.
_MOST_DOUBLINGS = 8
_LONGER_JOB = 8  # A trial can be unlucky, so one is repeated once the job is this much longer.


@dataclass(frozen=True, kw_only=True)
class Rejection:
    change: Change
    workers: int  # That were tried, or the fewest that would lose too.
    load: float  # These two are the usual costs at that time.
    step: float
    pace: float | None = None  # Of the settings before the trial, as far as that was known then.
    at: int = 0  # The number of batches until then.
    count: int = 1


def _is_alike(one: float, other: float, slack: float) -> bool:
    return max(one, other) <= _ALIKE * min(one, other) + slack


class Rejections:
    def __init__(self, earlier: list[Rejection]) -> None:
        self._by_change = {each.change: each for each in earlier}

    def add(self, change: Change, workers: int, seen: Window, batches: int) -> None:
        last = self._by_change.get(change)
        self._by_change[change] = Rejection(
            change=change,
            workers=workers,
            load=seen.usual_load,
            step=seen.step.value,
            pace=seen.steady_pace,
            at=max(batches, last.at if last else 0),
            count=last.count + 1 if last else 1,
        )

    def all(self) -> list[Rejection]:
        return list(self._by_change.values())

    def holding(self, change: Change, seen: Window, batches: int) -> Rejection | None:
        """The last rejection of that change, if nothing suggests another outcome now."""
        last = self._by_change.get(change)
        if last is None:
            return None
        slack = 0.05 * seen.steady_pace
        has_same_costs = _is_alike(last.load, seen.usual_load, slack)
        has_same_costs = has_same_costs and _is_alike(last.step, seen.step.value, slack)
        if last.pace and seen.batches >= _SURE_BATCHES and seen.steady_pace > _SLOWER * last.pace:
            has_same_costs = False
        wait = _LEAST_WAIT * 2 ** min(last.count, _MOST_DOUBLINGS)
        is_recent = last.at <= batches < last.at + wait
        is_due = batches > _LONGER_JOB * (last.at + wait)
        return last if is_recent or (has_same_costs and not is_due) else None

    def too_many_workers(self, seen: Window, batches: int) -> float:
        last = self.holding(Change.MORE_WORKERS, seen, batches)
        return last.workers if last else math.inf


@dataclass(frozen=True)
class StorageLimit:
    """What the latest trial of more workers has shown."""

    workers: float = math.inf  # Enough to keep the storage busy.
    pace: float = math.inf  # That the trial reached.
    at: int = 0

    def enough_workers(self, seen: Window, batches: int) -> float:
        """Twice as many once the limit is in doubt. Storage that slowed down during the trial
        looks like a limit, but then leaves the loop slower than that trial was."""
        is_due = batches > _LONGER_JOB * (self.at + _LEAST_WAIT)
        return self.workers * (2 if is_due or seen.steady_pace > _ALIKE * self.pace else 1)
