"""Measures the finalists again, interleaved. Only these runs decide and are reported."""

from speedtune.records.budget import Share
from speedtune.records.measurements import Run
from speedtune.search.history import History
from speedtune.search.model.intervals import rate_of, speedup_of
from speedtune.search.model.pipeline import Pipeline
from speedtune.search.runner import TrialRunner
from speedtune.search.sampler import GAIN, candidates, cheapest_of_best
from speedtune.settings import Settings

_MOST_ROUNDS = 6


def _finalists(history: History) -> list[Settings]:
    """From the least change to the most: each has to beat the one before it."""
    baseline, forecast = history.space.baseline, history.forecast
    chain = [baseline] if history.is_viable(baseline) else []
    for unchanged in (True, False):
        if found := candidates(history, unchanged, history.most_workers, timed=bool(chain)):
            best = cheapest_of_best(history, found)
            to_beat = GAIN * forecast.expected(chain[-1]) if chain else 0.0
            if found[best].expected > to_beat and best not in chain:
                chain.append(best)
    if len(chain) == 3 and sum(map(history.seconds_for, chain)) > history.budget.left:
        chain.pop()  # A gain that can be confirmed is better than a larger one that can't.
    return chain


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
    gains = (speedup_of(pipeline, other, runs[one]) for other in runs.values() if other)
    return len(runs[one]) >= 2 and any(gain.interval[0] > 1.5 for gain in gains)


def confirm(runner: TrialRunner) -> tuple[Settings, dict[Settings, list[Run]]]:
    """The winner, and the fresh runs of each finalist that is left."""
    history, budget = runner.history, runner.history.budget
    runs: dict[Settings, list[Run]] = {settings: [] for settings in _finalists(history)}
    if not runs:
        return history.space.baseline, runs
    for done in range(1, _MOST_ROUNDS + 1):
        racing = [each for each in runs if not _is_far_behind(history.pipeline, runs, each)]
        if sum(map(history.seconds_for, racing)) > budget.left:
            break
        for settings in racing[:: 1 if done % 2 else -1]:
            if run := runner.run("confirm", settings):
                runs[settings].append(run)
            elif runner.history.failures[settings].fault != "time" and len(runs) > 1:
                del runs[settings]
        history = runner.history
        winner, clear = _judge(history.pipeline, runs)
        if not runs[winner] or winner in history.failures:
            break
        is_late = budget.spent > (Share.ENOUGH_COMPARED if len(runs) > 1 else Share.ENOUGH_ALONE)
        enough = is_late or rate_of(history.pipeline, runs[winner]).scatter < 0.04
        if done >= 2 and ((clear and enough) or budget.spent > Share.CONFIRMING_ENDS):
            break
    return _judge(history.pipeline, runs)[0], runs
