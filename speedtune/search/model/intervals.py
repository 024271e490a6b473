"""Rates and speed-ups from runs, with their errors."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from speedtune.records.measurements import Run
from speedtune.search.model.pipeline import Pipeline

_Z = 1.645  # For 90% intervals.
_STUDENT = (6.31, 2.92, 2.35, 2.13, 2.02, 1.94)  # The same, from 1 degree of freedom on.
_PRIOR_RUNS = 3  # How many runs the expected scatter counts as, beside the scatter seen.


@dataclass(frozen=True)
class Estimate:
    """A value with the errors of its logarithm: those that more runs would shrink, and the rest."""

    value: float
    scatter: float
    bias: float

    @property
    def interval(self) -> tuple[float, float]:
        factor = math.exp(_Z * math.hypot(self.scatter, self.bias))
        return self.value / factor, self.value * factor

    def interval_below(self, ceiling: float) -> tuple[float, float]:
        low, high = self.interval
        return low, max(self.value, min(high, ceiling))


def _rate(pipeline: Pipeline, runs: Sequence[Run], tail_factor: float = 1.0) -> float:
    return statistics.harmonic_mean([pipeline.rate(run, True, tail_factor) for run in runs])


def _scatter(pipeline: Pipeline, runs: Sequence[Run]) -> float:
    prior = statistics.mean(pipeline.noise(run) ** 2 for run in runs)
    repeats = [math.log(pipeline.rate(run)) for run in pipeline.repeats(runs[-1])]
    # Where runs of a setting disagree, the usual noise says nothing, and every run counts.
    if len(repeats) > 1 and (seen := statistics.stdev(repeats)) > max(0.2, 3 * math.sqrt(prior)):
        return seen / math.sqrt(len(repeats)) * _STUDENT[min(len(repeats) - 2, 5)] / _Z
    logs = [math.log(pipeline.rate(run)) for run in runs]
    freedom = _PRIOR_RUNS + len(runs) - 1
    variance = (_PRIOR_RUNS * prior + len(runs) * statistics.pvariance(logs)) / freedom
    return math.sqrt(variance / len(runs)) * (1 + 0.8 / freedom)  # As wide as Student's t.


def _tail_error(pipeline: Pipeline, runs: Sequence[Run]) -> float:
    """How far the rate falls if slow samples are one standard error more common."""
    seen = len(pipeline.tail(runs[0].settings).seconds)
    return math.log(_rate(pipeline, runs) / _rate(pipeline, runs, 1 + seen**-0.5)) if seen else 0.0


def disagreement(pipeline: Pipeline, runs: Sequence[Run]) -> tuple[float, float] | None:
    """The lowest and the highest rate of a setting, if they are too far apart to be noise."""
    rates = [pipeline.rate(run) for run in pipeline.repeats(runs[-1])] if runs else []
    return (min(rates), max(rates)) if rates and max(rates) > 2.5 * min(rates) else None


def rate_of(pipeline: Pipeline, runs: Sequence[Run]) -> Estimate:
    """The bias is what a short run can't see: the projection's error and the CPU's drift."""
    run = runs[-1]
    starting = 1 - pipeline.rate(run, False) / pipeline.rate(pipeline.running(run), False)
    drift = 0.015 + 0.09 * pipeline.cpu_share(run) + 0.12 * starting + 0.015 * run.estimated
    bias = math.hypot(drift, _tail_error(pipeline, runs))
    return Estimate(_rate(pipeline, runs), _scatter(pipeline, runs), bias)


def speedup_of(pipeline: Pipeline, new: Sequence[Run], old: Sequence[Run]) -> Estimate:
    """Drift hits interleaved runs alike, so little of it is left in their ratio."""
    if pipeline.traits.warms_up and new[-1].cold != old[-1].cold:
        return Estimate(_rate(pipeline, new) / _rate(pipeline, old), 1.0, 0.0)
    tails = _tail_error(pipeline, new) - _tail_error(pipeline, old)
    drift = 0.01 + 0.02 * pipeline.cpu_dependence(new[-1]) + 0.015 * new[-1].estimated
    scatter = math.hypot(_scatter(pipeline, new), _scatter(pipeline, old))
    return Estimate(_rate(pipeline, new) / _rate(pipeline, old), scatter, math.hypot(drift, tails))
