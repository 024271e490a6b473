"""A *window* is a run of batches from the training loop, all loaded with the same settings."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from speedtune.settings import Settings

_LEAST_PACE = 1e-9  # On a coarse clock, a window can take no time at all.
_UNKNOWN_ERROR = 0.2  # Of a mean of too few values to show their spread.


class Mean(NamedTuple):
    """Seconds for each batch, with their standard error."""

    value: float = 0.0
    error: float = 0.0

    @classmethod
    def of(cls, values: Sequence[float]) -> "Mean":
        total, squares = sum(values), sum(value * value for value in values)
        return cls.of_sums(len(values), total, squares)

    @classmethod
    def of_sums(cls, count: float, total: float, squares: float) -> "Mean":
        if count < 1:
            return cls()
        mean = total / count
        if count < 3:
            return cls(mean, _UNKNOWN_ERROR * mean / math.sqrt(count))
        return cls(mean, math.sqrt(max(0.0, squares / count - mean * mean) / (count - 1)))

    def minus(self, other: "Mean") -> "Mean":
        return Mean(self.value - other.value, math.hypot(self.error, other.error))

    def no_surer_than(self, error: float) -> "Mean":
        return Mean(self.value, max(self.error, error))

    def plus(self, seconds: float) -> "Mean":
        return Mean(self.value + seconds, self.error)


_NOTHING = Mean()


class Request(NamedTuple):
    """For a window. Its length is fixed in advance, so that all ranks end it at the same batch."""

    settings: Settings
    batches: int
    skip: int = 0  # The batches before it, in which the settings take hold.


@dataclass(frozen=True, kw_only=True)
class Window:
    """Times are in seconds for each batch, unless their comment says otherwise."""

    settings: Settings
    batches: int = 0  # Without an epoch's first, and without any that had other settings.
    cycle: Mean = _NOTHING  # From one batch to the next.
    wait: Mean = _NOTHING  # For the batch, with nothing to do on the device either.
    step: Mean = _NOTHING
    queued: float = 0.0  # The part of the step that the device does after it has returned.
    stalls: float = 0.0  # The part of the wait that the usual batch does not have.
    script_cpu: float = 0.0  # Of the training process, apart from loading.
    load: Mean = _NOTHING  # In the process that loads it.
    usual_load: float = 0.0  # The harmonic mean, which rare slow batches hardly raise.
    load_cpu: float = 0.0
    core_wait: float = 0.0  # The part of a worker's loading in which every core was taken.
    other_threads: float = 0.0  # The CPU time of a library's threads during loading.
    draws: bool = False  # Whether workers are known to have drawn random numbers.
    has_images: bool = False
    turnover: float | None = None  # For each epoch: its first wait, and ending its workers.

    # These are about the whole time since the last window ended.
    given: int = 0
    seconds: float = 0.0  # Of all those batches, without evaluations and compiling.
    waited: float = 0.0

    epoch_batches: int | None = None
    remaining: int | None = None  # In this epoch.
    epoch_period: float | None = None  # From the last epoch's start to this one's.

    @property
    def steady_pace(self) -> float:
        """Workers may hand out what they loaded earlier, so a short window goes by their time."""
        workers = self.settings.num_workers
        is_short = self.batches < min(4 * self.settings.queue_depth, self.epoch_batches or math.inf)
        return max(self.cycle.value, self.load.value / workers if is_short else 0.0, _LEAST_PACE)

    @property
    def waiting_share(self) -> float:
        """Within an epoch."""
        pace = self.steady_pace
        return max(0.0, 1 - self.step.value / pace) if pace > _LEAST_PACE else 0.0

    @property
    def unevenness(self) -> float:
        """The standard deviation of loading or of the step, as a share of its mean."""
        shares = (each.error / each.value for each in (self.load, self.step) if each.value)
        return max(shares, default=0.0) * math.sqrt(self.batches)

    @property
    def unhindered_load(self) -> float:
        """What loading would take if a core were always free."""
        return self.load.value - self.core_wait

    @property
    def storage_wait(self) -> float:
        """The part of loading that is spent neither on a core nor waiting for one."""
        return max(0.0, self.load.value - self.load_cpu - self.core_wait)

    @property
    def cpu(self) -> float:
        return self.script_cpu + self.load_cpu


def pooled(windows: Sequence[Window]) -> Window:
    """As if they had been one. They have the same settings, and the latest comes last."""
    total = sum(each.batches for each in windows)
    if len(windows) == 1 or not total:
        return windows[-1]
    weights = [each.batches / total for each in windows]

    def number(name: str) -> float:
        values = (getattr(each, name) for each in windows)
        return float(sum(weight * value for weight, value in zip(weights, values, strict=True)))

    def mean(name: str) -> Mean:
        pairs = [(w, getattr(each, name)) for w, each in zip(weights, windows, strict=True)]
        value = sum(weight * each.value for weight, each in pairs)
        return Mean(value, math.hypot(*(weight * each.error for weight, each in pairs)))

    turnovers = [each.turnover for each in windows if each.turnover is not None]
    return replace(
        windows[-1],
        batches=total,
        cycle=mean("cycle"),
        wait=mean("wait"),
        step=mean("step"),
        load=mean("load"),
        queued=number("queued"),
        stalls=number("stalls"),
        script_cpu=number("script_cpu"),
        usual_load=number("usual_load"),
        load_cpu=number("load_cpu"),
        core_wait=number("core_wait"),
        other_threads=number("other_threads"),
        draws=any(each.draws for each in windows),
        has_images=any(each.has_images for each in windows),
        turnover=statistics.median_low(turnovers) if turnovers else None,
    )


def of_the_job(windows: Sequence[Window]) -> Window:
    """From each rank's. Ranks wait for each other within their steps, so the shortest step is the
    true one, and the job loads as its slowest rank does."""
    slowest = max(windows, key=lambda each: each.load.value)
    quickest = min(windows, key=lambda each: each.step.value)
    longest = max(windows, key=lambda each: each.cycle.value)
    turnovers = [each.turnover for each in windows if each.turnover is not None]
    return replace(
        slowest,
        batches=min(each.batches for each in windows),
        cycle=longest.cycle,
        step=quickest.step,
        wait=Mean(max(0.0, longest.cycle.value - quickest.step.value), quickest.wait.error),
        script_cpu=quickest.script_cpu,
        stalls=max(each.stalls for each in windows),
        draws=any(each.draws for each in windows),
        has_images=any(each.has_images for each in windows),
        turnover=max(turnovers, default=None),
        seconds=longest.seconds,
        waited=max(each.waited for each in windows),
    )
