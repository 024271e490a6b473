"""Runs a whole study on a bench: probe, search, confirm."""

import math
import statistics
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from speedtune.errors import Unmeasurable, WorkloadError
from speedtune.notices import Notice, size, warning
from speedtune.records.budget import Share
from speedtune.records.measurements import Run
from speedtune.search.confirm import confirm, unproven
from speedtune.search.history import History
from speedtune.search.model.intervals import Estimate, disagreement, rate_of, speedup_of
from speedtune.search.probing import probe_batchings, untried_batchings
from speedtune.search.runner import TrialRunner
from speedtune.search.sampler import shortcut
from speedtune.settings import Settings

_MOST_TRIALS = 10  # That the sampler picks.
_ENOUGH_SAMPLES = 5000
_OFTEN = 0.15  # Of the runs. Fewer crowded ones are corrected without a word.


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


def _run_known(runner: TrialRunner) -> None:
    """The settings that are known to matter: the user's own, and an earlier study's winner."""
    history, baseline = runner.history, runner.history.space.baseline
    unseen = baseline != baseline.batching and history.is_viable(baseline)
    if unseen and not history.runs and 3 * history.seconds_for(baseline) < history.budget.left:
        runner.run("search", baseline)
    history, earlier = runner.history, runner.study.earlier_winner
    if not earlier or earlier == baseline or history.runs_of(earlier) or history.ruled_out(earlier):
        return
    if any(earlier in each for each in history.ladders()) and not history.unmet(earlier):
        runner.run("search", earlier)


def _search(runner: TrialRunner, explores: bool) -> None:
    _run_known(runner)
    for _ in range(_MOST_TRIALS):
        if runner.study.sampler.observe(runner.history, explores):
            runner.run("search")
        elif beyond := _beyond_share(runner.history):
            runner.run("search", beyond)
        else:
            break


def _look_for_slow_samples(runner: TrialRunner) -> bool:
    """One longer run, where the trials were quick and read too few samples to meet a rare one."""
    history, budget = runner.history, runner.history.budget
    runs = [
        run for run in history.runs if run.settings.num_workers and history.is_viable(run.settings)
    ]
    if not runs or history.traits.warms_up:
        return False
    best, read = max(runs, key=history.pipeline.rate), sum(run.samples_read for run in history.runs)
    rate, wanted = (
        history.pipeline.rate(best),
        min(_ENOUGH_SAMPLES, (history.traits.epoch_samples or math.inf) / 4),
    )
    spare = (Share.SEARCH_ENDS - budget.spent) * budget.seconds - history.seconds_for(best.settings)
    seconds = min((wanted - read) / rate, Share.LONG_RUN * budget.seconds, spare)
    return seconds * rate > read and bool(runner.run("search", best.settings, seconds))


def _explore(runner: TrialRunner) -> tuple[dict[Settings, float], Settings | None]:
    """First the settings that leave training alone, and with the time left the other batchings.

    Returns the batchings that there was no time for, and a favourite that there was none for.
    """
    space, budget = runner.history.space, runner.history.budget
    home = space.baseline.batching
    has_others = any(each != home for each in space.batchings)
    if runner.run("probe", home):
        if favourite := shortcut(runner.history):
            return untried_batchings(runner.history), favourite
        _search(runner, explores=not has_others)
    elif runner.history.failures[home].fault != "batch":
        raise Unmeasurable(
            f"no batch came within the budget of {budget.seconds:g} s. Loading is that slow, or it "
            "hangs in a child process, as on a lock held at fork. If it is slow, raise budget."
        )
    skipped = probe_batchings(runner)
    if not runner.history.probes:
        raise WorkloadError(
            "The step ran out of device memory at every batch size that it may use. "
            "Pass a smaller batch_size, or several to search."
        )
    if has_others:
        if favourite := shortcut(runner.history):
            return skipped, favourite
        _search(runner, explores=True)
    if _look_for_slow_samples(runner):
        _search(runner, explores=False)
    return skipped, None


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


def _named(history: History, batchings: Collection[Settings]) -> str:
    """The values that no probe had, or else the combinations."""
    parts = []
    for name in ("batch_size", "sampling"):
        tried = {getattr(each, name) for each in history.probes}
        if values := {getattr(each, name) for each in batchings} - tried:
            parts.append(f"{name}={' or '.join(map(repr, sorted(values)))}")
    return ", or ".join(parts) or "every batch size with every sampling"


def _passing_warnings(history: History) -> Iterator[Notice]:
    runs = [*history.runs, *(probe.run for probe in history.probes.values())]
    if len(crowded := [run.crowding for run in runs if run.crowding]) >= _OFTEN * len(runs):
        yield warning("cpu-busy", percent=100 * statistics.mean(crowded))
    passed = (error for each, error in history.retried.items() if not history.ruled_out(each))
    if error := max(run.flaky_read for run in runs) or next(passed, None):
        yield warning("flaky-read", error=error)


def _failure_warnings(history: History) -> Iterator[Notice]:
    baseline = history.space.baseline
    if baseline.batching in history.probes and (need := history.unmet(baseline)):
        amounts = {"need": size(need.amount), "have": size(need.free(history.limits))}
        yield warning("does-not-fit", resource=need.resource, **amounts)
    for settings, failure in history.failures.items():
        if failure.fault != "time":
            yield warning("trial-failed", settings=settings.describe(), reason=failure)


def select_winner(runner: TrialRunner) -> Selection:
    skipped, favourite = _explore(runner)
    winner, runs = confirm(runner, favourite)
    budget = runner.history.budget.seconds
    history, pipeline = runner.history, runner.history.pipeline

    gaps = []
    if not all(probe.warmed for probe in history.probes.values()):
        gaps.append("ended before two steps agreed, so their time may include compiling")
    if any(probe.step_left_out for probe in history.probes.values()):
        gaps.append("had no room to read a whole batch, so the step was not timed")
    if skipped:
        need = math.ceil(sum(skipped.values()))
        gaps.append(
            f"had no room to try {_named(history, skipped)}, which needs about {need} s more"
        )
    unconfirmed = unproven(history, runs, winner)
    if unconfirmed and sum(map(history.seconds_for, runs)) > history.budget.left:
        rival, gain = unconfirmed
        gaps.append(f"left {rival.describe()} unconfirmed, which may be {gain:.0%} faster")
    if not (own := runs.get(winner, [])):
        probed = [probe.run for batching, probe in history.probes.items() if batching == winner]
        own = history.runs_of(winner) or probed
        gap = "left no time to confirm a winner, so the rate rests on one short run at most"
        gaps += [gap] * history.is_viable(winner)
    short = [warning("short-budget", budget=budget, effect=gap) for gap in gaps]
    kept = winner == history.space.baseline
    # Running out of device memory, or of room for a queue, comes again. The rest may not.
    faults = {failure.fault for failure in history.failures.values()}
    is_limited = bool(faults & {"workers", "any workers", "error", "peer"} or history.retried)
    erratic = [
        warning("erratic-runs", settings=each.describe(), low=ends[0], high=ends[1])
        for each, seen in runs.items()
        if (ends := disagreement(pipeline, seen))
    ]
    old = own if kept else runs.get(history.space.baseline, [])
    return Selection(
        winner=winner,
        runs=own,
        rate=rate_of(pipeline, own) if own else None,
        baseline_runs=old,
        baseline_rate=rate_of(pipeline, old).value if own and old else None,
        speedup=speedup_of(pipeline, own, old) if own and old and not kept else None,
        unsettled=bool(unconfirmed or erratic or is_limited or any(r.crowding for r in own + old)),
        warnings=[*short, *erratic[:1], *_passing_warnings(history), *_failure_warnings(history)],
    )
