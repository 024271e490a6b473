"""The time that tuning may take, and how it is shared out."""

import time
from collections.abc import Callable


class Share:
    """Shares of the budget. The first group are lengths, and the second are points in time."""

    FIRST_LOOK, SLOWEST_LOOK, GROWTH_CHECK, STREAM_CHECK = 1 / 40, 1 / 8, 1 / 20, 1 / 10
    ORDER_LOOK = 1 / 15  # At most, for how costs change along an order that is not shuffled.
    SLOW_BATCH = 1 / 30  # A batch or a step that takes longer is not run in full.
    WHOLE_BATCH = 1 / 15  # One slow batch is still read in full, if it takes no longer than this...
    WHOLE_BATCH_OF_REST = 1 / 2  # ...or, for a step to run on, than this share of the time left.
    WARM_UP = 1 / 5  # Two steps that agree are enough, if another would take it past this.
    LONG_RUN = 1 / 6  # At most, for one that looks for rare slow samples.
    OVERRUN = 1 / 6  # What a search trial may take beyond three times its expected length.

    EXPLORING_ENDS, SEARCH_ENDS, CONFIRMING_ENDS = 0.45, 0.55, 0.85
    ENOUGH_ALONE, ENOUGH_COMPARED = 0.11, 0.35  # From here on, a clear result need not be precise.


class Budget:
    def __init__(self, seconds: float, clock: Callable[[], float]) -> None:
        self.seconds, self.clock, self.began = seconds, clock, clock()
        self.refunded = 0.0
        self.reserved = 0.0  # For work that is known to follow the last trial.
        # What one trial times, unless its workers need longer to deliver a batch each.
        self.window = min(max(0.02, seconds / 50), 0.6 * max(1.0, seconds / 60))

    @property
    def elapsed(self) -> float:
        """Without the time that was refunded."""
        return self.clock() - self.began - self.refunded

    def refund(self, seconds: float) -> None:
        self.refunded += min(seconds, self.elapsed)

    @property
    def left(self) -> float:
        """In seconds, less a reserve for the diagnosis and for cleaning up."""
        return self.seconds - min(0.6, self.seconds / 6) - self.reserved - self.elapsed

    @property
    def is_over(self) -> bool:
        """Whether there is no time left even to consult the model once more."""
        return self.seconds - self.reserved - self.elapsed < min(0.25, self.seconds / 8)

    @property
    def spent(self) -> float:
        """The share that is gone."""
        return 1 - self.left / self.seconds

    def deadline(self) -> float:
        """On `time.perf_counter`, which real processes are timed by."""
        return time.perf_counter() + self.left
