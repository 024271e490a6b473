"""Probes the other batchings: one short run without workers each, for the model to start from."""

import math
import statistics
from dataclasses import replace

from speedtune.records.measurements import Probe
from speedtune.search.history import History
from speedtune.search.runner import TrialRunner
from speedtune.search.sampler import GAIN, candidates, seconds_for_fallback
from speedtune.settings import Settings

_CHEAP_WINDOWS = 2  # A probe that takes no longer needs no prospect of a gain.
_CACHED_SHARE = 0.2  # What a sample cache may be hoped to leave of the loading.


def _size(batching: Settings) -> int:
    return batching.batch_size or 1


def _kind(batching: Settings) -> tuple[str | None, bool]:
    return batching.sampling, batching.sample_cache


def _nearest(history: History, batching: Settings) -> Probe:
    """The probe that says most about `batching`."""

    def distance(other: Settings) -> tuple[bool, float]:
        return _kind(other) != _kind(batching), abs(math.log(_size(other) / _size(batching)))

    return history.probes[min(history.probes, key=distance)]


def _probe_seconds(history: History, batching: Settings) -> float:
    near = _nearest(history, batching)
    window = history.budget.window
    pace = near.run.samples_per_batch / history.pipeline.rate(near.run)
    each = min(max(0.0, near.seconds - window / 2), 3 * pace)  # A first step may also compile.
    passes = 1 + batching.sample_cache
    return passes * (window / 2 + each * _size(batching) / _size(near.run.settings))


def _step_factor(history: History, near: Probe, batching: Settings) -> float:
    """The least that the step could take on `batching`, against what it takes in `near`."""
    size = _size(near.run.settings)
    if near.run.settings.sampling != batching.sampling:
        return 0.3 * min(1.0, _size(batching) / size)
    for kind in (batching.sampling, *history.space["sampling"]):  # Any kind shows how it grows.
        own = [each for each in history.probes if each.sampling == kind]
        if len({_size(each) for each in own}) > 1:
            steps = [float(history.probes[each].step_seconds.mean()) for each in own]
            slope, fixed = statistics.linear_regression([*map(_size, own)], steps)
            return max(0.1, (fixed + slope * _size(batching)) / max(1e-9, fixed + slope * size))
    return min(1.0, 0.9 * _size(batching) / size)


def _imagined(history: History, batching: Settings) -> History:
    """With the best probe of `batching` that there is reason to hope for."""
    near = _nearest(history, batching)
    run = near.run
    rows = _size(batching) / _size(near.run.settings)
    step = _step_factor(history, near, batching)
    pinned = near.pinned_step_seconds
    load = rows * (_CACHED_SHARE if batching.sample_cache > run.settings.sample_cache else 1)
    step_cpu = near.step_cpu_seconds * step
    load_cpu = near.load_cpu_seconds * load
    run = replace(
        run,
        settings=batching,
        samples_per_batch=run.samples_per_batch * rows,
        fetch_seconds=run.fetch_seconds * load,
        consume_seconds=run.consume_seconds * step,
        cpu_seconds=load_cpu + step_cpu,
        samples_read=0,
        slow_seconds=run.slow_seconds[:0],
        first_epoch=None,
    )
    probe = replace(
        near,
        run=run,
        load_cpu_seconds=load_cpu,
        step_seconds=near.step_seconds * step,
        step_cpu_seconds=step_cpu,
        pinned_step_seconds=None if pinned is None else pinned * step,
        trial_step_seconds=near.trial_step_seconds * rows,
        batch_bytes=int(near.batch_bytes * rows),
        shared_bytes=int(near.shared_bytes * rows),
    )
    return replace(history, probes={**history.probes, batching: probe})


def _hope(history: History, batching: Settings, reserved: float) -> float:
    """The gain over the best so far, were `batching` to turn out well in the time left."""
    most = max(history.space["num_workers"])
    alone = replace(history.space, batchings=(batching,))
    imagined = replace(_imagined(history, batching), space=alone)
    own = max((o.expected for o in candidates(imagined, False, most, reserved).values()), default=0)
    others = candidates(history, False, most, reserved) if own else {}
    return own / max((outlook.expected for outlook in others.values()), default=1e-9)


def untried_batchings(history: History) -> dict[Settings, float]:
    """The promising ones that there was no time for, with the seconds that each would need."""

    def was_missed(batching: Settings) -> bool:
        if batching in history.failures:
            return history.failures[batching].fault == "time"
        if batching in history.probes or history.ruled_out(batching):
            return False
        return history.budget.is_over or _hope(history, batching, -math.inf) > GAIN

    missed = list(filter(was_missed, history.space.batchings))
    reserved = seconds_for_fallback(history) if missed else 0.0
    return {each: 3 * _probe_seconds(history, each) + reserved for each in missed}


def probe_batchings(runner: TrialRunner) -> dict[Settings, float]:
    """Probes each kind of batch at one size, then the other sizes that are cheap or promising.

    Returns `untried_batchings`.
    """
    space = runner.history.space
    budget = runner.history.budget
    size = _size(space.baseline)
    by_nearness = sorted(space.batchings, key=lambda b: abs(math.log(_size(b) / size) - 0.01))

    def untried() -> list[Settings]:
        history = runner.history
        return [b for b in by_nearness if b not in history.probes and not history.ruled_out(b)]

    while not runner.history.probes and untried() and budget.left > 0:  # The first did not fit.
        runner.run("probe", untried()[0])
    # Without the step, nothing shows that another batching is faster, or that it fits.
    if not runner.history.probes or any(p.step_left_out for p in runner.history.probes.values()):
        return {}
    reserved = seconds_for_fallback(runner.history) if untried() else 0.0
    while costs := {each: _probe_seconds(runner.history, each) for each in untried()}:
        if min(costs.values()) > budget.left:
            break
        history = runner.history
        kinds = set(map(_kind, runner.history.probes))
        cheap = (b for b in costs if costs[b] <= _CHEAP_WINDOWS * budget.window)
        first = next((b for b in costs if _kind(b) not in kinds), None) or next(cheap, None)
        if not (first and 3 * costs[first] + reserved < budget.left):
            hopes = {each: _hope(history, each, reserved + costs[each]) for each in costs}
            if hopes[first := max(hopes, key=hopes.__getitem__)] < GAIN:
                break
        runner.run("probe", first)
    return untried_batchings(runner.history)
