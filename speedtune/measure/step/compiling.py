"""Keeps account of the time that a step takes only once: compiling, autotuning, allocating."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from speedtune.records.budget import Budget
from speedtune.records.measurements import TrialFailed

T = TypeVar("T")
_MOST_IN_A_ROW = 12  # torch.compile gives a function up after eight shapes.
_NOTICEABLE_SECONDS = 1.0
_MESSAGE = "the step is warming up; time that it spends compiling does not count against the budget"


class Compiling:
    """Training would spend that time anyway, so it goes back into the budget, unless the step
    never settles."""

    def __init__(self, budget: Budget, say: Callable[[str], None] = lambda text: None) -> None:
        self._budget = budget
        self._say = say
        self._said = False
        self.count = 0
        self.seconds = 0.0
        self.unsettled = False
        self._count_when_calm = 0

    def note(self, seconds: float) -> None:
        self.count += 1
        self.unsettled |= self.count - self._count_when_calm > _MOST_IN_A_ROW
        if not self.unsettled:
            self.refund(seconds)
        if seconds > _NOTICEABLE_SECONDS:
            self._announce()

    def settled(self) -> None:
        self._count_when_calm = self.count

    def run_clear(self, trial: Callable[[], T]) -> T:
        """Repeats `trial` until nothing compiles in it, since that spoils its timing."""
        while True:
            count = self.count
            seconds = self.seconds
            start = time.perf_counter()
            try:
                found = trial()
                if self.count == count or self.unsettled:
                    return found
            except TrialFailed as failure:
                if failure.fault != "time" or self.count == count or self.unsettled:
                    raise
            self.refund(time.perf_counter() - start - (self.seconds - seconds))

    def refund(self, seconds: float) -> None:
        self.seconds += seconds
        self._budget.refund(seconds)

    def _announce(self) -> None:
        if not self._said:
            self._said = True
            self._say(_MESSAGE)

    @contextmanager
    def first_step(self) -> Iterator[None]:
        """Says what is going on if the block takes long."""
        timer = threading.Timer(_NOTICEABLE_SECONDS, self._announce)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()


class TimeLimit:
    """So many seconds from now, compiling aside."""

    def __init__(self, seconds: float, compiling: Compiling) -> None:
        self._end = time.perf_counter() + seconds - compiling.seconds
        self._compiling = compiling

    @property
    def deadline(self) -> float:
        return self._end + self._compiling.seconds

    @property
    def left(self) -> float:
        return self.deadline - time.perf_counter()
