"""Measures the finalists again, interleaved. Only these runs decide and are reported."""

from speedtune.records.measurements import Run
from speedtune.search.model.intervals import rate_of, speedup_of
from speedtune.search.model.pipeline import Pipeline
from speedtune.search.runner import Trials
from speedtune.search.sampler import GAIN
from speedtune.settings import Settings

_MOST_ROUNDS = 6


def _judge(pipeline: Pipeline, runs: dict[Settings, list[Run]]) -> tuple[Settings, bool]:
    """The winner, and whether more runs are unlikely to change that."""
    winner, *challengers = runs
    clear = True
    for challenger in challengers:
        if runs[challenger] and runs[winner]:
            gain = speedup_of(pipeline, runs[challenger], runs[winner])
            low, high = gain.interval
            if low > 1 and gain.value > GAIN:
                winner, clear = challenger, clear and (low > 1.1 or len(runs[challenger]) > 2)
            elif high > GAIN and gain.value > (1 if len(runs[challenger]) < 3 else GAIN + 0.02):
                clear = False
    return winner, clear


def _is_far_behind(pipeline: Pipeline, runs: dict[Settings, list[Run]], one: Settings) -> bool:
    return len(runs[one]) >= 2 and any(
        other and speedup_of(pipeline, other, runs[one]).interval[0] > 1.5
        for other in runs.values()
    )


def confirm(
    trials: Trials, finalists: list[Settings]
) -> tuple[Settings, dict[Settings, list[Run]]]:
    """The winner, and the fresh runs of each finalist that is left."""
    runs: dict[Settings, list[Run]] = {settings: [] for settings in finalists}
    for done in range(1, _MOST_ROUNDS + 1):
        racing = [each for each in runs if not _is_far_behind(trials.pipeline, runs, each)]
        if sum(map(trials.seconds_for, racing)) > trials.seconds_left:
            break
        for settings in racing[:: 1 if done % 2 else -1]:
            if run := trials.run(settings, "confirm"):
                runs[settings].append(run)
            elif trials.failures[settings].fault != "time" and len(runs) > 1:
                del runs[settings]
        winner, clear = _judge(trials.pipeline, runs)
        if not runs[winner] or winner in trials.failures:
            break
        settled = rate_of(trials.pipeline, runs[winner]).scatter < 0.04
        enough = settled or trials.spent > (0.35 if len(runs) > 1 else 0.11)
        if done >= 2 and ((clear and enough) or trials.spent > 0.7):
            break
    return _judge(trials.pipeline, runs)[0], runs
