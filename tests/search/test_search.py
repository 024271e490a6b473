"""The search's logic, on simulated machines and a simulated clock."""

import re
import statistics
from dataclasses import replace

import pytest
from simulated_search import REAL, judge, space_for, study
from simulation import Stalls
from simulator import SimulatedBench, World, epoch_rate

from speedtune.diagnosis.advice import from_limits
from speedtune.distributed.bench import DistributedBench, Rank
from speedtune.machine.limits import Limits
from speedtune.machine.nvml import Reading
from speedtune.search.model.resources import needs
from speedtune.search.space import worker_counts
from speedtune.settings import Settings

DEFAULT = Settings(batch_size=32, sampling="random")


def run(world, baseline=DEFAULT, seed=0, budget=30, bench=None, **space):
    bench = bench or SimulatedBench(world, seed)
    space = space_for(world, baseline, (DEFAULT,), **space)
    return (*study(bench, space, budget), bench)


@pytest.mark.slow
def test_a_slice_of_random_machines_with_all_five_settings_open():
    rows = [judge(seed) for seed in range(10)]
    assert statistics.mean(row["share"] for row in rows) > 0.94
    assert max(row["seconds"] for row in rows) <= 30
    assert statistics.median(abs(row["error"]) for row in rows) < 0.05


@pytest.mark.parametrize("name", REAL)
def test_the_pick_is_near_the_best_and_thrifty(name):
    world = REAL[name]
    selection, runner, _ = run(world)
    rates = {
        n: epoch_rate(world, DEFAULT.but(num_workers=n, prefetch_factor=16))
        for n in worker_counts(2)
    }
    cheapest = min(n for n in rates if rates[n] > 0.97 * max(rates.values()))
    assert epoch_rate(world, selection.winner) > 0.93 * max(rates.values())
    # Slow samples may be more common than the trials found, which is worth some spare workers.
    assert selection.winner.num_workers <= (2 if world.slow_share else 1.5) * cheapest
    searched = [trial.values() for trial in runner.trials() if trial.phase == "search"]
    assert all(searched.count(each) == 1 for each in searched)


def test_start_up_decides_on_a_small_dataset():
    small, large = (run(replace(REAL["remote"], samples=n))[0].winner for n in (600, 200_000))
    assert small.num_workers <= 20 and large.num_workers >= 64


def test_a_loader_that_is_best_already_is_seldom_beaten():
    world, best = World(4, 50_000, cpu=0.003, noise=0.1), DEFAULT.but(num_workers=4)
    assert sum(run(world, best, seed)[0].winner != best for seed in range(20)) <= 1


def test_where_no_worker_can_help_none_is_tried():
    selection, runner, bench = run(World(16, 50_000, cpu=1e-5, step=0.003))
    assert selection.winner == DEFAULT and bench.now < 5
    assert not any(trial.num_workers for trial in runner.trials())


@pytest.mark.parametrize("budget", [1.3, 3, 8])
def test_a_small_budget_holds_and_nothing_wins_unconfirmed(budget):
    selection, runner, bench = run(REAL["remote"], budget=budget)
    confirmed = {t.num_workers for t in runner.trials() if t.phase == "confirm" and not t.failure}
    assert bench.now <= budget
    assert selection.winner == DEFAULT or {0, selection.winner.num_workers} <= confirmed


def test_pinning_wins_where_the_copy_matters_and_only_there():
    world = World(32, 100_000, cpu=0.001, step=2e-4, accelerator=True)
    for sample_bytes, pinned in ((600_000, True), (100, False)):
        world = replace(world, sample_bytes=sample_bytes, message_cpu=1e-5)
        assert run(world, pin_memory=(False, True))[0].winner.pin_memory == pinned


def test_a_setting_that_would_not_fit_is_never_run():
    world = replace(REAL["remote"], sample_bytes=2**20 / 8)  # 4 MiB a batch.
    bench = SimulatedBench(world, 0, Limits(2, 2**34, shared_memory_bytes=2**26))
    selection, runner, _ = run(world, DEFAULT.but(num_workers=32), bench=bench)
    assert max(trial.queue_depth for trial in runner.trials()) <= 13
    assert selection.winner.num_workers >= 8 and selection.warnings[0].code == "does-not-fit"


def test_a_saturated_gpu_ends_the_search():
    def searched(percent):
        class Watched(SimulatedBench):
            def run(self, settings, *arguments):
                gpu = Reading(percent if settings.num_workers else 20)
                return replace(super().run(settings, *arguments), gpu=gpu)

        _, runner, _ = run(REAL["congested"], bench=Watched(REAL["congested"], 0))
        return sum(trial.phase == "search" for trial in runner.trials())

    assert searched(99) < searched(60)


@pytest.mark.parametrize(("real_wait", "expected"), [(0.0005, [1, 8]), (0.0015, None)])
def test_a_fast_node_gets_fewer_workers_only_if_its_pace_holds(real_wait, expected):
    worlds = [World(16, 10**5, wait=wait, step=0.001) for wait in (0.0005, 0.007)]
    benches = [SimulatedBench(world, 0) for world in worlds]
    space, winner = space_for(worlds[0], DEFAULT, (DEFAULT,)), DEFAULT.but(num_workers=8)
    members = [Rank(str(n), {}, b.limits, b.traits, space, []) for n, b in enumerate(benches)]
    team = DistributedBench(benches[0], None, members)
    team._order = lambda method, settings, *arguments: [
        getattr(bench, method)(own, *arguments)
        for bench, own in zip(benches, settings, strict=True)
    ]
    team.probe(DEFAULT, 0.5, 100)
    team.run(winner, 1, 1000, 100)
    benches[0].world = replace(worlds[0], wait=real_wait)
    assert team.workers_by_rank(winner, epoch_rate(worlds[1], winner), space, 1, 100) == expected


@pytest.mark.parametrize(("memory_bytes", "said"), [(2**28, True), (2**36, False)])
def test_a_memory_limit_that_holds_the_rate_down_is_named(memory_bytes, said):
    world = World(16, 10**5, wait=0.005, step=0.0002)
    selection, runner, _ = run(world, bench=SimulatedBench(world, 0, Limits(16, memory_bytes)))
    warnings, _ = from_limits(runner.history, selection.winner, None)
    assert any("limit on memory" in each.text for each in warnings) == said


@pytest.mark.parametrize("stall_seconds", [19, 30])
def test_a_large_gain_that_a_stall_left_unconfirmed_is_reported(stall_seconds):
    world = World(16, 10**5, wait=0.005, step=0.0002)
    space = space_for(world, DEFAULT, (DEFAULT,), num_workers=(0, 4), prefetch_factor=(2,))
    selection, _ = study(Stalls(world, stall_seconds), space, 30)
    assert selection.winner == DEFAULT and selection.unsettled
    assert re.search("num_workers=4.* unconfirmed", selection.warnings[0].text)
    assert not study(SimulatedBench(world, 0), space, 30)[0].warnings


def test_a_stall_in_the_long_run_does_not_rule_its_setting_out():
    world = World(16, 10**5, wait=0.005, step=0.0002)
    space = space_for(world, DEFAULT, (DEFAULT,), num_workers=(0, 4), prefetch_factor=(2,))
    selection, runner = study(Stalls(world, 30, in_long_run=True), space, 30)
    assert any(trial.failure for trial in runner.trials()) and selection.winner.num_workers == 4


@pytest.mark.parametrize(("cores", "reachable"), [(8, 64), (1, 64), (1, 1)])
def test_a_measurement_overrules_a_share_of_the_cpus(cores, reachable):
    world = World(cores, 50_000, cpu=0.002)
    bench = SimulatedBench(world, 0, Limits(1, 2**36, reachable_cpus=reachable))
    selection, runner, _ = run(world, bench=bench)
    rate = epoch_rate(world, selection.winner)
    assert rate > 0.9 * cores / 0.002 and selection.rate.value == pytest.approx(rate, rel=0.1)
    assert runner.history.most_workers <= (2 * cores if reachable > 1 else 1)


def test_a_pinned_queue_is_charged_to_memory_and_not_to_shared_memory():
    bench = SimulatedBench(replace(REAL["remote"], sample_bytes=3 * 2**15, accelerator=True), 0)
    probe, deep = bench.probe(DEFAULT, 0.1, 30), DEFAULT.but(num_workers=2, prefetch_factor=32)
    plain, pinned = (
        dict(needs(deep.but(pin_memory=pin), probe, replace(bench.traits, epoch_samples=None), 0))
        for pin in (False, True)
    )
    assert plain["shared memory"] > 66 * 3 * 2**20 and pinned["shared memory"] < 5 * 3 * 2**20
    assert pinned["memory"] - plain["memory"] == (66 * 4 + 4 * 3 - 66 * 3) * 2**20
