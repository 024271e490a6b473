"""The real search on random simulated machines, and the judge of its picks."""

import math
import random
from typing import Any

from simulator import SimulatedBench, World, epoch_rate

from speedtune.records.budget import Budget
from speedtune.search.history import History
from speedtune.search.model.resources import needs
from speedtune.search.runner import TrialRunner
from speedtune.search.select_winner import Selection, select_winner
from speedtune.search.space import Space, worker_counts
from speedtune.search.study import SearchStudy
from speedtune.settings import TABLE, Settings

BUDGET = 30
SIZES = (32, 64, 128)

# The workloads of picks.py that only wait, on the machine that ran it.
SLEEP_OVERSHOOT = 0.0003
REAL = {
    "remote": World(2, 20_000, 4e-5, 0.010 + SLEEP_OVERSHOOT, sample_bytes=49_152),
    "step_bound": World(2, 8_000, 4e-5, 0.004 + SLEEP_OVERSHOOT, sample_bytes=49_152, step=0.001),
    "stragglers": World(2, 12_000, 4e-5, 0.0011, 0, 0.005, 0.4, step=0.0005),
    "congested": World(2, 6_000, 4e-5, 0.004 + SLEEP_OVERSHOOT, readers=6, collapse=0.3),
    "slow_open": World(2, 6_000, 4e-5, 0.003 + SLEEP_OVERSHOOT, first_read_cpu=0.25),
    "mixed": World(2, 8_000, 0.00055, 0.003 + SLEEP_OVERSHOOT),
}


def random_world(seed: int) -> World:
    rng = random.Random(seed)

    def between(low: float, high: float) -> float:
        return math.exp(rng.uniform(math.log(low), math.log(high)))

    def sometimes(share: float, value: float, otherwise: float = 0.0) -> float:
        return value if rng.random() < share else otherwise

    return World(
        cores=rng.choice([4, 8, 16, 32, 64, 128]),
        samples=round(between(20_000, 100_000)),
        cpu=between(2e-5, 1e-2),
        wait=sometimes(0.5, between(3e-4, 2e-2)),
        unevenness=rng.uniform(0, 1),
        slow_share=sometimes(0.25, between(3e-4, 5e-3)),
        slow_seconds=between(0.1, 1),
        readers=sometimes(0.3, between(4, 64), math.inf),
        collapse=rng.uniform(0, 0.3),
        first_read_cpu=sometimes(0.2, between(0.05, 0.5)),
        sample_bytes=between(1e3, 6e5),
        step=between(5e-5, 3e-3),
        step_overhead=between(1e-3, 1e-2),
        bucket_gain=sometimes(0.3, rng.uniform(1.2, 3), 1.0),
        accelerator=True,
        fork_seconds=between(0.005, 0.05),
        message_cpu=between(3e-4, 1.5e-3),
        hyperthreading=rng.uniform(0, 0.35),
        noise=rng.uniform(0.01, 0.08),
    )


def space_for(
    world: World, baseline: Settings, batchings: tuple[Settings, ...], **options: tuple[Any, ...]
) -> Space:
    """Workers and prefetch are searched, unless `options` say otherwise."""
    usual = {
        "num_workers": worker_counts(world.cores),
        "prefetch_factor": TABLE["prefetch_factor"].auto,
    }
    return Space(baseline, batchings, usual | options)


def open_space(world: World) -> Space:
    samplings = ("random", "bucket") if world.bucket_gain > 1 else ("random",)
    batchings = tuple(Settings(batch_size=size, sampling=s) for s in samplings for size in SIZES)
    return space_for(world, batchings[0], batchings, pin_memory=(False, True))


def runner_for(bench: SimulatedBench, space: Space, seconds: float = BUDGET) -> TrialRunner:
    budget = Budget(seconds, bench.clock)
    budget.began = 0.0  # The bench starts later, after the time that a survey takes.
    history = History(space, bench.limits, bench.traits, budget)
    return TrialRunner(bench, SearchStudy(space), history)


def study(
    bench: SimulatedBench, space: Space, seconds: float = BUDGET
) -> tuple[Selection, TrialRunner]:
    runner = runner_for(bench, space, seconds)
    return select_winner(runner), runner


def _ceiling(world: World, settings: Settings) -> float:
    """A rate that `settings` can't pass, which spares simulating most of the space."""
    workers, size = settings.num_workers, settings.batch_size
    gain = world.bucket_gain if settings.sampling == "bucket" else 1
    copy = world.sample_bytes / (20e9 if settings.pin_memory and workers else 6e9)
    receive = world.message_cpu * bool(workers and not settings.pin_memory)
    step = world.step / gain + copy + (world.step_overhead + receive) / size
    if not workers:
        return 1 / (step + world.cpu + world.wait)
    own = (world.cpu + world.wait + world.slow_share * world.slow_seconds) / workers
    storage = world.wait / world.readers
    each = max(step, own, storage, world.cpu / world.cores / (1 - world.hyperthreading))
    start = workers * world.fork_seconds + world.first_read_cpu + size * (world.cpu + world.wait)
    return world.samples / (start + (world.samples - workers * size) * each)


def best_rate(bench: SimulatedBench, space: Space, calm: World) -> float:
    """The best whole epoch among all settings that fit, to within half a percent."""
    best = 0.0
    ladders = [ladder for batching in space.batchings for ladder in space.ladders(batching)]
    probes = {each: bench.probe(each, 0, math.inf) for each in space.batchings}
    for ladder in sorted(ladders, key=lambda ladder: -_ceiling(calm, ladder[0])):
        if _ceiling(calm, ladder[0]) < 1.005 * best:
            break
        fitting = [
            each
            for each in ladder
            if all(n.met(bench.limits) for n in needs(each, probes[each.batching], bench.traits, 0))
        ]
        # Here a deeper queue costs only memory, so the deepest stands for them all.
        best = max([best, *(epoch_rate(calm, each) for each in fitting[-1:])])
    return best


def judge(seed: int) -> dict[str, Any]:
    world = random_world(seed)
    bench, space = SimulatedBench(world, seed), open_space(world)
    selection, runner = study(bench, space)
    seconds, calm = bench.now, World(**{**vars(world), "noise": 0.0})
    rate = epoch_rate(calm, selection.winner)
    low, high = selection.rate.interval
    return {
        "share": rate / max(rate, best_rate(bench, space, calm)),
        "seconds": seconds,
        "error": selection.rate.value / rate - 1,
        "covered": low <= rate <= high,
        "trials": len(runner.trials()),
    }
