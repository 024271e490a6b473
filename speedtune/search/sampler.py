"""Chooses what to try next, until no untried setting could win."""

import math
from collections.abc import Iterator

from speedtune.search.model.correction import Outlook
from speedtune.search.runner import Trials
from speedtune.settings import Settings

GAIN = 1.03  # Less than this is not worth a trial, or a change.
_TIE = 0.988  # The cheapest setting within this share of the best wins.
_CHANGE = 0.95  # What each change to the training must make up for.
_DEEPER = 0.997  # And each doubling of the queue, for its memory.
_SATURATED_PERCENT = 97
_MOST_TRIALS = 10


def probe_batchings(trials: Trials) -> list[Settings]:
    """Probes each kind of batch at one size, then the best kind's others. Returns the skipped."""
    space, home = trials.space, trials.space.baseline.batching
    size = home.batch_size or 1
    by_nearness = sorted(
        space.batchings, key=lambda b: abs(math.log((b.batch_size or 1) / size) - 0.01)
    )
    skipped, seconds_per_row = [], 0.0

    def probe(batching: Settings) -> None:
        nonlocal seconds_per_row
        if batching in trials.probes or trials.ruled_out(batching):
            return
        rows = batching.batch_size or 1
        seconds = trials.window + seconds_per_row * rows
        if trials.probes and trials.spent + seconds / trials.budget > 0.6:
            skipped.append(batching)
        elif trials.probe(batching) and not seconds_per_row:
            took = max(0.0, trials.probes[batching].seconds - trials.window)
            pace = 1 / trials.pipeline.rate(trials.probes[batching].run)
            seconds_per_row = min(took / rows, 3 * pace)  # A first step may also compile.

    probe(home)
    if not trials.probes and trials.failures[home].fault != "batch":
        return []
    for kind in dict.fromkeys(batching.sampling for batching in by_nearness):
        for batching in by_nearness:
            if batching.sampling == kind:
                probe(batching)
                if batching in trials.probes or batching in skipped:
                    break
    if outlooks := trials.probes and _outlooks(trials):
        best = _cheapest_of_best(trials, outlooks)
        for batching in by_nearness:
            if batching.sampling == best.sampling and batching not in skipped:
                probe(batching)
    return skipped


def ladders(trials: Trials) -> Iterator[list[Settings]]:
    """The probed part of the space, less the workers that would get no batch."""
    samples = trials.bench.traits.epoch_samples or math.inf
    fewest = min(trials.space["num_workers"])
    for batching in trials.space.batchings:
        if probe := trials.probes.get(batching):
            most = max(fewest, 1, samples / probe.run.samples_per_batch)
            yield from (
                each for each in trials.space.ladders(batching) if each[0].num_workers <= most
            )


def _worth(trials: Trials, settings: Settings) -> float:
    doublings = max(0.0, math.log2((settings.prefetch_factor or 2) / 2))
    return float(_CHANGE ** trials.space.changes(settings) * _DEEPER**doublings)


def _outlooks(
    trials: Trials, unchanged: bool = False, proven: float = math.inf, timed: bool = True
) -> dict[Settings, Outlook]:
    """The settings that fit the machine and the time left, with their rates discounted by worth.

    With `proven`, the most workers that have run, the search is over and one more run is enough.
    """
    tried = {run.settings for run in trials.runs}
    baseline = trials.space.baseline
    left = trials.seconds_left - (
        trials.seconds_for(baseline) if is_viable(trials, baseline) else 0
    )

    def usable(ladder: list[Settings]) -> list[Settings]:
        first = ladder[0]
        if first.num_workers > proven or (unchanged and trials.space.changes(first)):
            return []
        runs_needed = 1 if proven < math.inf or tried.intersection(ladder) else 2
        if timed and runs_needed * 1.1 * trials.seconds_for(first) > left:
            return []
        return [each for each in ladder if not trials.ruled_out(each) and not trials.unmet(each)]

    found = trials.forecast.outlooks(map(usable, ladders(trials)), lambda s: _worth(trials, s))
    for settings in tried:  # Such as the user's own, which may lie between the usual steps.
        if (
            settings not in found
            and usable([settings])
            and settings.batching in trials.space.batchings
        ):
            found[settings] = trials.forecast.outlook(settings)
    return {
        settings: Outlook(
            each.expected * _worth(trials, settings), each.hopeful * _worth(trials, settings)
        )
        for settings, each in found.items()
    }


def is_viable(trials: Trials, settings: Settings) -> bool:
    """Whether nothing but a lack of time speaks against `settings`."""
    if settings.batching not in trials.probes or trials.unmet(settings):
        return False
    return settings not in trials.failures or trials.failures[settings].fault == "time"


def _cheapest_of_best(trials: Trials, outlooks: dict[Settings, Outlook]) -> Settings:
    """Among tied settings, one that left the GPU clearly less busy than another is out."""
    best = max(outlook.expected for outlook in outlooks.values())
    tied = [settings for settings, outlook in outlooks.items() if outlook.expected >= _TIE * best]
    busy = {s: percent for s, percent in _utilization(trials).items() if s in tied}
    floor = max(busy.values(), default=0) - 5
    return min((s for s in tied if busy.get(s, floor) >= floor), key=trials.space.cost)


def _utilization(trials: Trials) -> dict[Settings, float]:
    return {
        run.settings: run.gpu.utilization_percent
        for run in trials.runs
        if run.gpu.utilization_percent is not None and not trials.bench.traits.gpu_shared
    }


def _toward(trials: Trials, target: Settings) -> Settings:
    """Goes up by at most four times what has run, and halves the way to a count that failed."""
    good = trials.most_workers
    bad = [s.num_workers for s, failure in trials.failures.items() if failure.fault == "workers"]
    most: float = max(16, 4 * good, trials.bench.limits.cpus / 2)
    if bad:
        most = max(good + 1, math.sqrt(max(1, good) * min(bad)))
    if target.num_workers <= most:
        return target
    counts = trials.space["num_workers"]
    below = [n for n in counts if good < n <= most] or [min(n for n in counts if n > good)]
    return target.but(num_workers=below[-1]) if good < target.num_workers else target


def _next(trials: Trials) -> Settings | None:
    outlooks, baseline = _outlooks(trials), trials.space.baseline
    if not outlooks:
        return None
    tried = {run.settings for run in trials.runs} | {s for s in trials.probes if s in outlooks}
    target = _cheapest_of_best(trials, outlooks)
    rate = outlooks[target].expected
    to_beat = GAIN * trials.forecast.expected(baseline) if is_viable(trials, baseline) else 0.0
    near_enough = any(
        outlooks[each].expected >= _TIE * rate and each.num_workers <= 1.25 * target.num_workers
        for each in tried & outlooks.keys()
    )
    if rate > to_beat and not near_enough:
        return _toward(trials, target)
    saturated = max(_utilization(trials).values(), default=0) >= _SATURATED_PERCENT
    # Another queue depth alone is worth a trial only as the favourite.
    known = {each.but(prefetch_factor=2) for each in tried}
    contenders = [
        settings
        for settings, outlook in outlooks.items()
        if settings.but(prefetch_factor=2) not in known
        and outlook.hopeful > max(to_beat, GAIN * rate)
    ]
    if saturated or not contenders or trials.spent > 0.3:
        return None
    return _toward(trials, trials.journal.propose(contenders))


def search(trials: Trials) -> None:
    baseline = trials.space.baseline
    unseen = baseline != baseline.batching and is_viable(trials, baseline)
    if unseen and 3 * trials.seconds_for(baseline) < trials.seconds_left:
        trials.run(baseline, "search")
    earlier = trials.journal.earlier_winner
    is_open = earlier != baseline and any(earlier in ladder for ladder in ladders(trials))
    if earlier and is_open and not trials.unmet(earlier):
        trials.run(earlier, "search")
    for _ in range(_MOST_TRIALS):
        has_run = any(run.settings != baseline for run in trials.runs)
        settings = None if has_run and trials.spent > 0.55 else _next(trials)
        if settings is None or settings in trials.failures:
            break
        trials.run(settings, "search")


def finalists(trials: Trials) -> list[Settings]:
    """From the least change to the most: each has to beat the one before it."""
    baseline, forecast = trials.space.baseline, trials.forecast
    chain = [baseline] if is_viable(trials, baseline) else []
    for unchanged in (True, False):
        if found := _outlooks(trials, unchanged, trials.most_workers, timed=bool(chain)):
            best = _cheapest_of_best(trials, found)
            to_beat = GAIN * forecast.expected(chain[-1]) if chain else 0.0
            if found[best].expected > to_beat and best not in chain:
                chain.append(best)
    if len(chain) == 3 and sum(map(trials.seconds_for, chain)) > trials.seconds_left:
        chain.pop()  # A gain that can be confirmed is better than a larger one that can't.
    return chain
