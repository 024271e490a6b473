"""Runs a whole study on a bench: probe, search, confirm."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from speedtune.errors import Unmeasurable, WorkloadError
from speedtune.notices import Notice, size, warning
from speedtune.records.budget import Share
from speedtune.records.measurements import Run
from speedtune.search.confirm import confirm
from speedtune.search.history import History
from speedtune.search.model.intervals import Estimate, rate_of, speedup_of
from speedtune.search.probing import probe_batchings
from speedtune.search.runner import TrialRunner
from speedtune.settings import Settings

_MOST_TRIALS = 10  # That the sampler picks.
_WORTH_ANOTHER_TRY = 1.25  # An unconfirmed gain below this is within the noise of a few runs.


@dataclass(frozen=True)
class Selection:
    """`speedup` is None when the baseline won, or could not be run."""

    winner: Settings
    runs: list[Run]  # Those behind `rate`.
    rate: Estimate | None
    baseline_runs: list[Run]
    baseline_rate: float | None
    speedup: Estimate | None
    unsettled: bool  # Whether another study may well find a far better winner.
    warnings: list[Notice]


def _search(runner: TrialRunner) -> None:
    """The settings that are known to matter first, and then the sampler's."""
    history, baseline = runner.history, runner.history.space.baseline
    unseen = baseline != baseline.batching and history.is_viable(baseline)
    if unseen and 3 * history.seconds_for(baseline) < history.budget.left:
        runner.run("search", baseline)
    earlier = runner.study.earlier_winner
    is_open = earlier not in (None, baseline) and any(earlier in each for each in history.ladders())
    if earlier and is_open and not runner.history.unmet(earlier):
        runner.run("search", earlier)
    for _ in range(_MOST_TRIALS):
        if runner.study.sampler.observe(runner.history):
            runner.run("search")
        elif beyond := _beyond_share(runner.history):
            runner.run("search", beyond)
        else:
            break


def _beyond_share(history: History) -> Settings | None:
    """More workers, to test a share of the CPUs that holds the best run back but isn't enforced."""
    pipeline = history.pipeline
    runs = [*history.runs, *(probe.run for probe in history.probes.values())]
    best = max(runs, key=pipeline.rate, default=None)
    is_early = history.budget.spent < Share.EXPLORING_ENDS
    if not (best and is_early and 1.5 * pipeline.cpus <= history.limits.reachable_cpus < math.inf):
        return None
    enough = min(2 * pipeline.cpus, history.limits.reachable_cpus)
    count = min((n for n in history.space["num_workers"] if n >= enough), default=0)
    more = best.settings.but(num_workers=count)
    is_news = count > history.most_workers and history.most_workers < 1.5 * pipeline.cpus
    is_open = is_news and not (history.ruled_out(more) or history.unmet(more))
    return more if is_open and pipeline.cpu_share(best) > 0.85 else None


def _unconfirmed(history: History, runs: dict[Settings, list[Run]], winner: Settings) -> str | None:
    """Names a finalist that looks far faster than the winner, but lacked the runs to prove it."""
    is_early = history.budget.spent < Share.UNCONFIRMED_BLAMED
    if not runs.get(winner) or is_early or history.traits.warms_up:
        return None
    for settings, own in runs.items():
        seen = own or history.runs_of(settings)
        gain = speedup_of(history.pipeline, seen, runs[winner]).value if seen else 0.0
        if gain > _WORTH_ANOTHER_TRY:
            return f"left {settings.describe()} unconfirmed, which may be {gain - 1:.0%} faster"
    return None


def _failure_warnings(history: History) -> Iterator[Notice]:
    baseline = history.space.baseline
    if baseline.batching in history.probes and (need := history.unmet(baseline)):
        amounts = {"need": size(need.amount), "have": size(need.free(history.limits))}
        yield warning("does-not-fit", resource=need.resource, **amounts)
    for settings, failure in history.failures.items():
        if failure.fault != "time":
            yield warning("trial-failed", settings=settings.describe(), reason=failure)


def select_winner(runner: TrialRunner) -> Selection:
    skipped, budget = probe_batchings(runner), runner.history.budget.seconds
    if not runner.history.probes:
        if next(iter(runner.history.failures.values())).fault == "batch":
            raise WorkloadError(
                "The step ran out of device memory at every batch size that it may use. "
                "Pass a smaller batch_size, or several to search."
            )
        raise Unmeasurable(f"no batch came within the budget of {budget:g} s. Raise budget.")
    _search(runner)
    winner, runs = confirm(runner)
    history, pipeline = runner.history, runner.history.pipeline

    gaps = []
    if not all(probe.warmed for probe in history.probes.values()):
        gaps.append("ended before two steps agreed, so their time may include compiling")
    if any(probe.step_left_out for probe in history.probes.values()):
        gaps.append("had no room to read a whole batch, so the step was not timed")
    if skipped:
        gaps.append("left some of the batch sizes and samplings untried")
    if unconfirmed := _unconfirmed(history, runs, winner):
        gaps.append(unconfirmed)
    if not (own := runs.get(winner, [])):
        probed = [probe.run for batching, probe in history.probes.items() if batching == winner]
        own = history.runs_of(winner) or probed
        gaps.append("left no time to confirm a winner, so the rate rests on one short run at most")
    short = [warning("short-budget", budget=budget, effect=gap) for gap in gaps]
    kept = winner == history.space.baseline
    old = own if kept else runs.get(history.space.baseline, [])
    return Selection(
        winner=winner,
        runs=own,
        rate=rate_of(pipeline, own) if own else None,
        baseline_runs=old,
        baseline_rate=rate_of(pipeline, old).value if own and old else None,
        speedup=speedup_of(pipeline, own, old) if own and old and not kept else None,
        unsettled=bool(unconfirmed),
        warnings=[*short, *_failure_warnings(history)],
    )
