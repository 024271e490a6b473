"""The study's sampler: the pipeline model chooses what to try, until nothing untried could win."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import optuna
from optuna.distributions import BaseDistribution

from speedtune.records.budget import Share
from speedtune.search.history import History, speaks_for
from speedtune.search.model.correction import Outlook
from speedtune.settings import Settings

GAIN = 1.03  # Less than this is not worth a trial, or a change.
_TIE = 0.988  # The cheapest setting within this share of the best wins...
_TIE_IF_WORSE = 0.975  # ...unless slower loading would put it below this one.
_CHANGE = 0.98  # What each change to the training must make up for, on top of that.
_DEEPER = 0.997  # And each doubling of the queue, for its memory.
_SATURATED_PERCENT = 97


def _worth(history: History, settings: Settings) -> float:
    doublings = max(0.0, math.log2((settings.prefetch_factor or 2) / 2))
    return float(_CHANGE ** history.space.changes(settings) * _DEEPER**doublings)


def candidates(
    history: History, unchanged: bool = False, proven: float = math.inf, reserved: float = 0.0
) -> dict[Settings, Outlook]:
    """The settings that fit the machine and the time left, with their rates discounted by worth.

    With `proven`, the most workers that have run, the search is over and one more run is enough.
    `reserved` seconds of the time left are for something else.
    """
    tried = {run.settings for run in history.runs}
    baseline = history.space.baseline
    worth = partial(_worth, history)
    reserved += history.seconds_for(baseline) if history.is_viable(baseline) else 0
    if (left := history.budget.left - reserved) < history.budget.window:
        return {}

    def usable(ladder: list[Settings]) -> list[Settings]:
        first = ladder[0]
        if first.num_workers > proven or (unchanged and history.space.changes(first)):
            return []
        runs_needed = 1 if proven < math.inf or tried.intersection(ladder) else 2
        margin = 1.05 if tried.intersection(ladder) else 1.15
        if runs_needed * margin * history.seconds_for(first) > left:
            return []
        return [each for each in ladder if not history.ruled_out(each) and not history.unmet(each)]

    found = history.forecast.outlooks(map(usable, history.ladders()), worth)
    for settings in tried:  # Such as the user's own, which may lie between the usual steps.
        is_open = settings.batching in history.space.batchings and usable([settings])
        if is_open and settings not in found and not history.crowds_others(settings):
            found[settings] = history.forecast.outlook(settings)
    return {s: Outlook(o.expected * worth(s), o.hopeful * worth(s)) for s, o in found.items()}


def cheapest_of_best(history: History, outlooks: dict[Settings, Outlook]) -> Settings:
    """A tied setting is out if it has clearly less to spare than another, or left the GPU clearly
    less busy."""
    best = max(outlook.expected for outlook in outlooks.values())
    tied = [settings for settings, outlook in outlooks.items() if outlook.expected >= _TIE * best]
    kept = {s: outlooks[s].expected * history.forecast.resilience(s) for s in tied}
    tied = [s for s in tied if kept[s] >= _TIE_IF_WORSE * max(kept.values())]
    busy = {s: percent for s, percent in _utilization(history).items() if s in tied}
    floor = max(busy.values(), default=0) - 5
    return min((s for s in tied if busy.get(s, floor) >= floor), key=history.space.cost)


def _utilization(history: History) -> dict[Settings, float]:
    percents = ((run.settings, run.gpu.utilization_percent) for run in history.runs)
    return {s: p for s, p in percents if p is not None and not history.traits.gpu_shared}


def _toward(history: History, target: Settings) -> Settings:
    """Goes up by at most four times what has run, and halves the way to a count that failed."""
    good = history.most_workers
    bad = [
        failed.num_workers
        for failed, failure in history.failures.items()
        if failure.fault in ("workers", "error")
        and speaks_for(failed, failure, target.but(num_workers=failed.num_workers))
    ]
    most: float = max(16, 4 * good, history.limits.cpus / 2)
    if bad:
        most = max(good + 1, math.sqrt(max(1, good) * min(bad)))
    if target.num_workers <= most:
        return target
    counts = history.space["num_workers"]
    below = [n for n in counts if good < n <= most] or [min(n for n in counts if n > good)]
    return target.but(num_workers=below[-1]) if good < target.num_workers else target


def seconds_for_fallback(history: History) -> float:
    """For one more run of the best setting so far that leaves training alone, if it is a gain."""
    found = history.runs and candidates(history, True, history.most_workers)
    best = cheapest_of_best(history, found) if found else history.space.baseline
    return history.seconds_for(best) if best != history.space.baseline else 0.0


def shortcut(history: History) -> Settings | None:
    """The favourite, if it is far ahead of all that there is time to both search and confirm."""
    most = max(history.space["num_workers"])
    reserved = seconds_for_fallback(history)
    once = {  # Where starting the workers takes the time, that is too unsure to stake all on.
        each: outlook
        for each, outlook in candidates(history, proven=most, reserved=reserved).items()
        if history.seconds_for(each) < 2 * history.seconds_for(each.but(num_workers=1))
    }
    if not once:
        return None
    favourite = cheapest_of_best(history, once)
    baseline = history.space.baseline
    step = _toward(history, favourite)
    trials = [favourite, favourite, *{step} - {favourite}, *filter(history.is_viable, [baseline])]
    if favourite == baseline or 1.1 * sum(map(history.seconds_for, trials)) < history.budget.left:
        return None
    searchable = candidates(history)
    within = (o.expected for s, o in searchable.items() if s.num_workers <= step.num_workers)
    return favourite if once[favourite].expected > 1.25 * max(within, default=0.0) else None


def _next(history: History, explores: bool) -> Settings | None:
    baseline = history.space.baseline
    if not (outlooks := candidates(history)):
        return None
    tried = {run.settings for run in history.runs} | {s for s in history.probes if s in outlooks}
    target = cheapest_of_best(history, outlooks)
    rate = outlooks[target].expected
    to_beat = GAIN * history.forecast.expected(baseline) if history.is_viable(baseline) else 0.0
    near_enough = any(
        outlooks[each].expected >= _TIE * rate and each.num_workers <= 1.25 * target.num_workers
        for each in tried & outlooks.keys()
    )
    has_run = any(run.settings != baseline for run in history.runs)
    if has_run and history.budget.spent > Share.SEARCH_ENDS:  # Only a large gain is worth it now.
        to_beat = max(
            [to_beat, *(1.1 * outlooks[each].expected for each in tried & outlooks.keys())]
        )
    if rate > to_beat and not near_enough:
        return _toward(history, target)
    saturated = max(_utilization(history).values(), default=0) >= _SATURATED_PERCENT
    # Another queue depth alone is worth a trial only as the favourite.
    known = {each.but(prefetch_factor=2) for each in tried}
    untried = (each for each in outlooks if each.but(prefetch_factor=2) not in known)
    contenders = [each for each in untried if outlooks[each].hopeful > max(to_beat, GAIN * rate)]
    end = Share.SEARCH_ENDS if len(history.probes) > 1 else Share.EXPLORING_ENDS
    if saturated or not (contenders and explores) or history.budget.spent > end:
        return None
    promise = {each: outlooks[each].expected + outlooks[each].hopeful for each in contenders}
    return _toward(history, max(promise, key=promise.__getitem__))


class PipelineSampler(optuna.samplers.BaseSampler):
    """Samples all settings jointly, from a `History`: it holds far more than a trial's value."""

    def __init__(self, distributions: Mapping[str, BaseDistribution]) -> None:
        self._distributions = dict(distributions)
        self._next: Settings | None = None

    def observe(self, history: History, explores: bool = True) -> bool:
        """Works out the next trial. Returns False when none is worth its time.

        Unless it `explores`, only the favourite is.
        """
        self._next = _next(history, explores)
        return self._next is not None and self._next not in history.failures

    def infer_relative_search_space(self, study: Any, trial: Any) -> dict[str, BaseDistribution]:
        return self._distributions

    def sample_relative(self, study: Any, trial: Any, search_space: Any) -> dict[str, Any]:
        return {name: getattr(self._next, name) for name in search_space} if self._next else {}

    def sample_independent(self, *arguments: Any, **named: Any) -> Any:
        """For parameters that are not ours, should someone go on with the study."""
        return optuna.samplers.RandomSampler().sample_independent(*arguments, **named)
