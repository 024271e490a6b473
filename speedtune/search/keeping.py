"""Adds `keep_workers` to a winner whose workers take long to start.

It is not searched, and the winner has to win without it. Whether workers can be kept shows only
between two real epochs, and a loader that gains nothing else would otherwise be slower if not.
"""

import math
from dataclasses import replace

from speedtune.records.measurements import Run
from speedtune.search.model.intervals import Estimate, rate_of, speedup_of
from speedtune.search.model.pipeline import Pipeline
from speedtune.search.select_winner import Selection

_WORTHWHILE_SHARE = 0.05  # Of an epoch.
_START_ERROR = 0.25  # Of the time that a start is measured to take.


def _kept(run: Run) -> Run:
    return replace(run, settings=run.settings.but(keep_workers=True))


def is_keeping_worthwhile(pipeline: Pipeline, selection: Selection) -> bool:
    winner, runs = selection.winner, selection.runs
    stay_anyway = winner.persistent_workers or winner.keep_workers
    if stay_anyway or not (winner.num_workers and runs and pipeline.traits.epoch_samples):
        return False
    running = rate_of(pipeline, [pipeline.running(run) for run in runs])
    start_share = 1 - rate_of(pipeline, runs).value / running.value
    return pipeline.traits.epochs > 1 and start_share > _WORTHWHILE_SHARE


def with_kept_workers(pipeline: Pipeline, selection: Selection) -> Selection:
    """Its runs and rates are those with kept workers. Its `winner` is still what the trials ran."""
    assert selection.rate
    runs = [_kept(run) for run in selection.runs]
    rate = replace(selection.rate, value=rate_of(pipeline, runs).value)
    speedup = None
    if selection.speedup:
        gain = speedup_of(pipeline, runs, selection.baseline_runs).value
        speedup = replace(selection.speedup, value=gain)
    elif selection.baseline_runs:  # They are the same runs, so only the start is in doubt.
        gain = rate.value / selection.rate.value
        speedup = Estimate(gain, 0.0, _START_ERROR * math.log(gain))
    return replace(selection, runs=runs, rate=rate, speedup=speedup)
