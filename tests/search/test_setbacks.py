"""The search when trials fail, disagree or change their warmth, on simulated machines."""

import gc
from dataclasses import replace

import pytest
from helpers import LIMITS, codes
from simulated_search import runner_for, space_for, study
from simulation import WORLD, simulate
from simulator import SimulatedBench, World, epoch_rate

from speedtune.records.measurements import TrialFailed
from speedtune.search.confirm import confirm
from speedtune.search.history import speaks_for
from speedtune.search.select_winner import select_winner
from speedtune.settings import Settings

DEFAULT = Settings(batch_size=32, sampling="random")
WAITS = World(4, 50_000, wait=0.004, step=0.0005)


class Scripted(SimulatedBench):
    """`script(settings, count)` may raise, or give changes for the `count`-th run of `settings`."""

    def __init__(self, world, script):
        super().__init__(world, 0, LIMITS)
        self.script, self.seen = script, []

    def run(self, settings, *arguments):
        self.seen.append(settings)
        run = super().run(settings, *arguments)
        changes = self.script(settings, self.seen.count(settings)) or {}
        fetch = run.fetch_seconds * changes.pop("slower", 1)
        return replace(run, fetch_seconds=fetch, **changes)


def select(bench, **space):
    return study(bench, space_for(bench.world, DEFAULT, (DEFAULT,), **space))


def having_run(bench, *counts):
    runner = runner_for(bench, space_for(bench.world, DEFAULT, (DEFAULT,)), 30)
    runner.run("probe", DEFAULT)
    for count in counts:
        runner.run("search", DEFAULT.but(num_workers=count, prefetch_factor=2))
    return runner


def test_no_full_garbage_collection_falls_in_a_trial():
    during, before = [], gc.get_threshold()
    select(Scripted(WAITS, lambda *_: during.append(gc.get_threshold())))
    assert {each[:2] for each in during} == {before[:2]} and gc.get_threshold() == before
    if before[2]:  # An incremental collector has no full collections.
        assert min(each[2] for each in during) > 10**6


def test_runs_that_disagree_widen_the_interval_and_are_not_cached():
    def script(settings, count):  # One run of the three is ten times as fast as the others.
        return {"slower": 10} if count > 1 and settings.num_workers else None

    few = {"num_workers": 4, "prefetch_factor": 2}
    result = simulate(bench=Scripted(WORLD, script), **few)
    low, high = result.samples_per_second_interval
    assert codes(result) == {"erratic-runs"} and high > 3 * low
    assert not simulate(**few).cached and simulate(**few).cached


def test_a_gain_that_one_run_in_three_shows_is_not_believed():
    def script(settings, count):
        return {"slower": 1 if count % 3 == 1 else 6} if settings.num_workers else None

    selection, _ = select(Scripted(WAITS, script), num_workers=(0, 4), prefetch_factor=(2,))
    assert selection.winner == DEFAULT and selection.unsettled


@pytest.mark.parametrize("cold_runs", range(3, 7))
def test_cold_and_warm_runs_never_meet_in_a_result(cold_runs):
    def script(settings, count):
        return {"cold": False, "slower": 0.2} if len(bench.seen) > cold_runs else None

    bench = Scripted(World(4, 50_000, wait=0.004), script)
    bench.traits = replace(bench.traits, warms_up=True)
    selection, _ = select(bench, num_workers=(0, 2), prefetch_factor=(2,))
    assert len({run.cold for run in (*selection.runs, *selection.baseline_runs)}) == 1
    assert selection.speedup.value == pytest.approx(2, rel=0.15)


@pytest.mark.parametrize("killed_at", [2, 3])
@pytest.mark.parametrize("own", [0, 8])
def test_a_setting_whose_worker_is_killed_in_confirmation_cannot_win(killed_at, own):
    def script(settings, count):
        if settings.num_workers == 8 and count == killed_at:
            raise TrialFailed("workers", "a worker was killed by SIGKILL")

    options = {"num_workers": (0, 4, 8), "prefetch_factor": (2,)}
    space = space_for(WAITS, DEFAULT.but(num_workers=own), (DEFAULT,), **options)
    selection, _ = study(Scripted(WAITS, script), space)
    assert selection.winner.num_workers == 4 and selection.unsettled
    assert [each.code for each in selection.warnings] == ["trial-failed"]


@pytest.mark.parametrize(
    ("failures", "workers", "code"), [(1, 2, "flaky-read"), (9, 0, "trial-failed")]
)
def test_an_error_gets_a_second_try_and_keeps_the_result_out_of_the_cache(failures, workers, code):
    def script(settings, count):
        if settings.num_workers and count <= failures:
            raise TrialFailed("error", "503 Slow Down")

    few = {"num_workers": [0, 2], "prefetch_factor": 2}
    result = simulate(bench=Scripted(WORLD, script), **few)
    assert result.config.num_workers == workers and codes(result) == {code}
    assert not simulate(**few).cached and simulate(**few).cached


def test_a_failure_speaks_only_for_settings_that_ask_as_much():
    failed, error = DEFAULT.but(num_workers=1, fetch_threads=16), TrialFailed("error", "503")
    assert speaks_for(failed, error, failed.but(num_workers=2, fetch_threads=32))
    for other in ({"num_workers": 8, "fetch_threads": 1}, {"num_workers": 0}, {"batch_size": 16}):
        assert not speaks_for(failed, error, failed.but(**other))

    def script(settings, count):
        if settings.fetch_threads > 1:
            raise error

    selection, _ = select(Scripted(WAITS, script), fetch_threads=(1, 16))
    assert selection.winner.num_workers >= 8


def test_slow_batches_skip_the_search_and_still_confirm_a_good_pick():
    world = World(2, 4000, wait=0.12)
    bench = SimulatedBench(world, 0)
    selection, _ = select(bench)
    best = max(epoch_rate(world, DEFAULT.but(num_workers=n)) for n in (64, 96, 128))
    assert epoch_rate(world, selection.winner) > 0.8 * best and selection.speedup
    assert bench.now <= 30


def test_workers_are_settled_before_any_other_batch_size_is_probed():
    batchings = tuple(DEFAULT.but(batch_size=size) for size in (32, 64, 128))
    _, runner = study(SimulatedBench(WAITS, 0), space_for(WAITS, DEFAULT, batchings))
    first_other = next(t.number for t in runner.trials() if t.batch_size != 32)
    assert any(trial.num_workers >= 8 for trial in runner.trials()[:first_other])


def test_a_first_batch_size_that_runs_out_of_device_memory_leaves_the_others():
    def script(settings, count):
        if settings.batch_size == 64:
            raise TrialFailed("batch", "out of device memory")

    result = simulate(bench=Scripted(WORLD, script), batch_size=[64, 32, 16])
    assert result.config.batch_size < 64 and result.config.num_workers


def test_workers_that_turn_out_not_to_fit_cannot_win():
    bench = Scripted(WAITS, lambda settings, count: {"worker_memory_bytes": 4 * 2**30})
    assert select(bench, num_workers=(0, 4))[0].winner == DEFAULT


def test_a_favourite_that_runs_out_of_time_is_named_and_leaves_the_study_unsettled():
    def script(settings, count):
        if settings.num_workers:
            bench.now = 29.4
            raise TrialFailed("time", "it was too slow to finish in its time")

    bench = Scripted(World(2, 4000, wait=0.12), script)
    selection, _ = select(bench)
    assert selection.unsettled and "unconfirmed" in selection.warnings[0].text


def test_a_late_failure_of_one_finalist_leaves_another_its_runs():
    def script(settings, count):
        if settings.batch_size == 128 and settings.num_workers and count == 2:
            bench.now = 29.4
            raise TrialFailed("workers", "a worker hung for 9 s")

    bench = Scripted(World(16, 10**5, wait=0.002, step=1e-4, step_overhead=0.02), script)
    sizes = (DEFAULT, DEFAULT.but(batch_size=128))
    space = space_for(bench.world, DEFAULT, sizes, num_workers=(0, 8), prefetch_factor=(2,))
    selection, runner = study(bench, space)
    assert runner.history.failures and selection.winner == DEFAULT.but(num_workers=8)


@pytest.mark.parametrize(("crowding", "workers"), [(0.0, 6), (0.5, 2)])
def test_workers_that_ran_before_other_jobs_were_noticed_do_not_win(crowding, workers):
    def script(settings, count):  # Six workers look faster, and others show in their trial alone.
        if settings.num_workers == 6:
            return {"crowding": crowding}
        return {"slower": 1.5} if settings.num_workers else None

    runner = having_run(Scripted(World(2, 50_000, cpu=0.002), script), 2, 6)
    assert confirm(runner, None)[0].num_workers == workers


@pytest.mark.parametrize("crowding", [0.0, 0.5])
def test_a_study_whose_own_trials_were_passed_over_for_other_jobs_is_unsettled(crowding):
    def script(settings, count):
        return {"crowding": crowding} if settings.num_workers == 6 else None

    runner = having_run(Scripted(World(2, 50_000, cpu=0.002), script), 6)
    assert select_winner(runner).unsettled == bool(crowding)
