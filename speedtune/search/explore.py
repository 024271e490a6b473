"""Decides which probes and trials to run, until the finalists can be named."""

import math

from speedtune.errors import Unmeasurable, WorkloadError
from speedtune.records.budget import Share
from speedtune.search.history import History
from speedtune.search.probing import probe_batchings, untried_batchings
from speedtune.search.runner import TrialRunner
from speedtune.search.sampler import shortcut
from speedtune.settings import Settings

_MOST_TRIALS = 10  # That the sampler picks.
_ENOUGH_SAMPLES = 5000


def _run_known(runner: TrialRunner) -> None:
    """The settings that are known to matter: the user's own, and an earlier study's winner."""
    history = runner.history
    baseline = runner.history.space.baseline
    unseen = baseline != baseline.batching and history.is_viable(baseline)
    if unseen and not history.runs and 3 * history.seconds_for(baseline) < history.budget.left:
        runner.run("search", baseline)
    history = runner.history
    earlier = runner.study.earlier_winner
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
    history = runner.history
    budget = runner.history.budget
    runs = [run for run in history.worker_runs if history.is_viable(run.settings)]
    if not runs or history.traits.warms_up:
        return False
    best = max(runs, key=history.pipeline.rate)
    read = sum(run.samples_read for run in history.runs)
    rate = history.pipeline.rate(best)
    wanted = min(_ENOUGH_SAMPLES, (history.traits.epoch_samples or math.inf) / 4)
    spare = (Share.SEARCH_ENDS - budget.spent) * budget.seconds - history.seconds_for(best.settings)
    seconds = min((wanted - read) / rate, Share.LONG_RUN * budget.seconds, spare)
    return seconds * rate > read and bool(runner.run("search", best.settings, seconds))


def explore(runner: TrialRunner) -> tuple[dict[Settings, float], Settings | None]:
    """First the settings that leave training alone, and with the time left the other batchings.

    Returns the batchings that there was no time for, and a favourite that there was none for.
    """
    space = runner.history.space
    budget = runner.history.budget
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
    if unpinned := _without_pinning(runner.history):
        runner.run("search", unpinned)
    return skipped, None


def _without_pinning(history: History) -> Settings | None:
    """The best run unpinned, if only a guess at the cost of receiving speaks for pinning."""
    runs = history.worker_runs
    if not runs or not all(run.settings.pin_memory for run in runs):
        return None
    best = max(runs, key=history.pipeline.rate).settings
    probe = history.probes[best.batching]
    unpinned = best.but(pin_memory=False)
    saves = probe.step_seconds.mean() > 1.01 * probe.ceiling_seconds(best).mean()
    is_open = False in history.space["pin_memory"] and not history.ruled_out(unpinned)
    return unpinned if is_open and not saves and history.budget.spent < Share.SEARCH_ENDS else None


def _beyond_share(history: History) -> Settings | None:
    """More workers, to test a share of the CPUs that holds the best run back but isn't enforced."""
    pipeline = history.pipeline
    best = max(history.all_runs, key=pipeline.rate, default=None)
    is_early = history.budget.spent < Share.EXPLORING_ENDS
    if not (best and is_early and 1.5 * pipeline.cpus <= history.limits.reachable_cpus < math.inf):
        return None
    enough = min(2 * pipeline.cpus, history.limits.reachable_cpus)
    count = history.space.fewest_workers(enough)
    more = best.settings.but(num_workers=count)
    is_news = count > history.most_workers and history.most_workers < 1.5 * pipeline.cpus
    is_open = is_news and not (
        history.ruled_out(more) or history.unmet(more) or history.crowds_others(more)
    )
    return more if is_open and pipeline.cpu_share(best) > 0.85 else None
