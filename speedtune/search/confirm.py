"""Measures the finalists again, interleaved. Only these runs decide and are reported."""

import math

from speedtune.records.budget import Share
from speedtune.records.measurements import Run
from speedtune.search.history import History
from speedtune.search.model.intervals import rate_of, speedup_of
from speedtune.search.model.pipeline import Pipeline
from speedtune.search.runner import TrialRunner
from speedtune.search.sampler import GAIN, candidates, cheapest_of_best
from speedtune.settings import Settings

Runs = dict[Settings, list[Run]]
_MOST_ROUNDS = 8
_WORTH_ANOTHER_TRY = 1.25  # An unconfirmed gain below this is within the noise of a few runs.


def _second_chance(history: History) -> list[Settings]:
    """The best run with workers, if one noisy trial against one noisy probe may have sunk it."""
    pipeline = history.pipeline
    baseline = history.space.baseline
    runs = (run for run in history.worker_runs if history.is_viable(run.settings))
    usable = [
        run
        for run in runs
        if not history.space.changes(run.settings) and not history.ruled_out(run.settings)
    ]
    if not (best := max(usable, key=pipeline.rate, default=None)):
        return []
    hope = speedup_of(pipeline, [best], [history.probes[baseline.batching].run]).interval[1]
    has_time = 2 * sum(map(history.seconds_for, (baseline, best.settings))) < history.budget.left
    return [best.settings] if hope > GAIN and has_time else []


def _finalists(history: History, shortcut: Settings | None) -> list[Settings]:
    """From the least change to the most: each has to beat the one before it."""
    baseline = history.space.baseline
    forecast = history.forecast
    chain = [baseline] if history.is_viable(baseline) else []
    proven = max(history.most_workers, shortcut.num_workers if shortcut else 0)
    for unchanged in (True, False):
        if found := candidates(history, unchanged, proven, 0.0 if chain else -math.inf):
            best = cheapest_of_best(history, found)
            to_beat = GAIN * forecast.expected(chain[-1]) if chain else 0.0
            expected = forecast.expected(best) if len(chain) > 1 else found[best].expected
            if expected > to_beat and best not in chain:
                chain.append(best)
    if chain == [baseline] and not baseline.num_workers:
        chain += _second_chance(history)
    if len(chain) == 3 and 1.15 * sum(map(history.seconds_for, chain)) > history.budget.left:
        # A gain that can be confirmed is better than a larger one that can't.
        tried = {run.settings for run in history.runs} & found.keys()
        best = chain.pop()
        best = best if best in tried else max(tried, key=forecast.expected, default=chain[1])
        if forecast.expected(best) > 1.15 * forecast.expected(chain[1]):
            chain.append(best)
            if 1.15 * sum(map(history.seconds_for, chain)) > history.budget.left:
                chain.pop(1)
    return chain


def _without_failed(history: History, runs: Runs) -> Runs:
    """The next best takes a failed finalist's place, unless one like it is left."""
    changes = history.space.changes
    baseline = history.space.baseline
    left = [s for s in runs if history.is_viable(s) and (s == baseline or not history.ruled_out(s))]
    taken = {bool(changes(each)) for each in left if each != baseline}
    left += [
        s for s in _finalists(history, None) if s not in left and bool(changes(s)) not in taken
    ]
    left.sort(key=lambda each: (each != baseline, changes(each)))
    return {settings: runs.get(settings, []) for settings in left}


def _judge(pipeline: Pipeline, runs: Runs) -> tuple[Settings, bool]:
    """The winner, and whether more runs are unlikely to change that."""
    winner, *challengers = runs
    clear = True
    first = winner
    for challenger in challengers:
        if runs[challenger] and runs[winner]:
            gain = speedup_of(pipeline, runs[challenger], runs[winner])
            low, high = gain.interval
            # Between two that both beat the first, a wrong choice is still a gain, and so less
            # proof is needed.
            least = low if winner == first else low**0.4 * gain.value**0.6
            if least > 1 and gain.value > GAIN:
                winner = challenger
                clear = clear and (low > 1.1 or len(runs[challenger]) > 2)
            elif high > GAIN and gain.value > (1 if len(runs[challenger]) < 3 else GAIN + 0.02):
                clear = False
    return winner, clear


def _racing(history: History, runs: Runs) -> list[Settings]:
    """Those that are far behind get a second run if there is time, and no third."""

    def is_far_behind(one: Settings) -> bool:
        gains = (speedup_of(history.pipeline, other, runs[one]) for other in runs.values() if other)
        return bool(runs[one]) and any(gain.interval[0] > 1.5 for gain in gains)

    close = [each for each in runs if not is_far_behind(each)]
    for racing in ([each for each in runs if each in close or len(runs[each]) < 2], close):
        # Without a first round there is no result, so that is worth the risk of being cut off.
        if (
            sum(map(history.seconds_for, racing)) * (1 if any(runs.values()) else 0.7)
            <= history.budget.left
        ):
            return racing
    return []


def unproven(history: History, runs: Runs, winner: Settings) -> tuple[Settings, float] | None:
    """A finalist that looks far faster than the winner but has not proved it, and its gain."""
    for settings, own in runs.items() if runs.get(winner) else ():
        seen = own or history.runs_of(settings)
        gain = history.forecast.expected(settings) / history.forecast.expected(winner)
        if seen and (seen[-1].cold == runs[winner][-1].cold or not history.traits.warms_up):
            gain = speedup_of(history.pipeline, seen, runs[winner]).value
        if gain > _WORTH_ANOTHER_TRY:
            return settings, gain - 1
    return None


def _equally_warm(history: History, runs: Runs) -> Runs:
    """Unread samples may run out between two runs. Only those on one side of that compare."""
    if not history.traits.warms_up:
        return runs
    sides = [
        {settings: [run for run in own if run.cold == cold] for settings, own in runs.items()}
        for cold in (False, True)
    ]
    return max(sides, key=lambda side: sorted(map(len, side.values())))


def confirm(runner: TrialRunner, shortcut: Settings | None) -> tuple[Settings, Runs]:
    """The winner, and the fresh runs of each finalist that is left.

    `shortcut` is a favourite that the search had no time to run.
    """
    history = runner.history
    budget = runner.history.budget
    runs: Runs = {settings: [] for settings in _finalists(history, shortcut)}
    alike = runs
    for done in range(1, _MOST_ROUNDS + 1):
        if not (racing := _racing(history, alike)):
            break
        for settings in racing[:: 1 if done % 2 else -1]:
            if run := runner.run("confirm", settings):
                runs[settings].append(run)
        history = runner.history
        if not all(map(history.is_viable, runs)):
            runs = _without_failed(history, runs)
        if not (alike := _equally_warm(history, runs)):
            break
        winner, clear = _judge(history.pipeline, alike)
        if winner in history.failures:
            break
        if alike[winner] and all(
            len(alike.get(each, ())) >= 2 or each in history.failures for each in racing
        ):
            enough = Share.ENOUGH_COMPARED if len(runs) > 1 else Share.ENOUGH_ALONE
            is_precise = rate_of(history.pipeline, alike[winner]).scatter < 0.04
            is_sure = clear and (is_precise or budget.spent > enough)
            is_late = budget.spent > Share.CONFIRMING_ENDS
            if is_sure or (is_late and not unproven(history, alike, winner)):
                break
    return _judge(history.pipeline, alike)[0] if alike else history.space.baseline, alike
