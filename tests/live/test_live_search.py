"""The real timer and search, in whole jobs on simulated machines."""

from dataclasses import replace
from itertools import pairwise

import pytest
from simulated_jobs import BATCH, Job, Run, random_job
from simulator import World

from speedtune.live.model import Machine, Model
from speedtune.live.proposals import Change, Limits, proposals
from speedtune.live.windows import Mean, Window
from speedtune.settings import Settings

STEP = 0.02
SLOW = World(cores=8, samples=500 * BATCH, cpu=1e-4, wait=2e-3, step=STEP / BATCH)


def own(workers):
    return Settings(num_workers=workers, batch_size=BATCH)


def pace(run, first, last):
    return run.seconds(first, last) / (last - first)


def test_a_slow_loader_gets_its_workers_within_a_few_batches():
    run = Run(Job(SLOW, steps=400))
    assert run.switches[0] < 8
    assert pace(run, 40, 399) < 1.1 * STEP
    assert run.now < Run(run.job, own(12)).now + 2


def test_a_loader_that_keeps_up_is_left_alone():
    run = Run(Job(SLOW, own(12), steps=400, step_noise=0.2))
    assert not run.switches and run.search.lost == 0


def test_it_stops_switching_while_nothing_changes():
    run = Run(Job(replace(SLOW, unevenness=0.5, noise=0.05), steps=5000, step_noise=0.3))
    assert max(run.switches) < 1100  # Workers are kept from the second epoch on.


def test_it_follows_storage_that_slows_down():
    run = Run(Job(SLOW, steps=480, changes=((200, replace(SLOW, wait=8e-3)),)))
    assert pace(run, 300, 479) < 1.1 * STEP


def test_it_gives_back_workers_that_are_no_longer_needed():
    slower = replace(SLOW, wait=8e-3)
    run = Run(Job(slower, steps=1400, changes=((300, replace(SLOW, wait=5e-4)),)))
    counts = [settings.num_workers for _, settings in run.history]
    assert counts[299] > 25 and counts[-1] < 8
    assert pace(run, 1010, 1399) < 1.1 * STEP


def test_it_finds_how_many_readers_the_storage_bears():
    world = replace(SLOW, wait=8e-3, readers=6, collapse=0.3)
    run = Run(Job(world, steps=1000))
    assert run.settings.num_workers < 16
    assert pace(run, 600, 999) < 1.25 * pace(Run(run.job, own(6)), 600, 999)


@pytest.mark.slow
def test_storage_that_slows_down_during_a_trial_is_not_taken_for_its_limit():
    """One of these changes falls at the end of a window, so a trial starts before it is plain."""
    quick = replace(SLOW, samples=2000 * BATCH, wait=0.0, cpu=5e-5, step=0.007 / BATCH)
    for at in range(200, 240, 2):
        run = Run(Job(quick, steps=700, changes=((at, replace(quick, wait=5e-4)),)))
        assert pace(run, 500, 699) < 1.2 * 0.0082, at


@pytest.mark.parametrize("seed", [104, 138])
def test_workers_that_lost_to_a_lucky_window_are_tried_again(seed):
    job = random_job(seed)
    assert Run(job).now < 1.08 * Run(job, own(8).but(pin_memory=True)).now


def test_workers_that_rare_slow_samples_need_are_not_given_back_again_and_again():
    world = replace(SLOW, wait=0.0, cpu=3e-5, slow_share=6e-4, slow_seconds=0.45)
    counts = [settings.num_workers for _, settings in Run(Job(world, steps=4000)).history]
    assert sum(now < earlier for earlier, now in pairwise(counts)) <= 1


@pytest.mark.parametrize(("core_wait", "adds_workers"), [(0.135, False), (0.0, True)])
def test_workers_are_added_for_a_wait_for_storage_but_not_for_a_core(core_wait, adds_workers):
    seen = Window(
        settings=own(4), batches=64, cycle=Mean(0.05), step=Mean(0.03), script_cpu=0.02,
        load=Mean(0.2), load_cpu=0.065, core_wait=core_wait,
    )  # fmt: skip
    found = proposals(Model(seen, Machine(cpus=2)), own(4), None, Limits())
    assert any(each.change is Change.MORE_WORKERS for each in found) == adds_workers


def test_rare_slow_samples_get_a_longer_queue():
    world = replace(SLOW, wait=5e-4, slow_share=3e-4, slow_seconds=0.5)
    run = Run(Job(world))
    assert run.settings.prefetch_factor > 2
    assert run.now < 0.9 * Run(run.job, own(4)).now  # Four keep up on average.
    usual_queue = own(run.settings.num_workers)
    even = pace(Run(Job(replace(world, slow_share=0)), usual_queue), 1010, 1499)
    assert pace(run, 1010, 1499) < 1.01 * even
    assert pace(Run(run.job, usual_queue), 1010, 1499) > 1.03 * even


def test_short_epochs_keep_their_workers_and_long_ones_do_not():
    world = replace(SLOW, fork_seconds=0.03)
    short = Run(Job(replace(world, samples=30 * BATCH), own(12), steps=300))
    assert short.settings == own(12).but(keep_workers=True)
    assert Run(Job(replace(world, samples=2000 * BATCH), own(12), steps=4100)).settings == own(12)


@pytest.mark.parametrize("load", [0.01, 0.03, 0.06])
def test_training_on_every_core_is_no_slower(load):
    world = World(cores=2, samples=100 * BATCH, cpu=load / BATCH, step_overhead=0.04)
    job = Job(world, steps=300, step_threads=2, step_noise=0.05)
    assert Run(job).now < Run(job, job.own).now + 1


def test_an_earlier_pick_that_slows_the_step_is_taken_back():
    world = World(cores=2, samples=100 * BATCH, cpu=0.008 / BATCH, step_overhead=0.04)
    job = Job(world, steps=300, step_threads=2)
    assert Run(job, first=own(2), learned=Run(job).search.learned).settings == job.own


def test_trials_stay_within_the_budget():
    assert not Run(Job(SLOW, steps=100), budget=0.1).switches


def test_a_small_gain_does_not_change_the_draws():
    world = replace(SLOW, cpu=0.0, wait=0.08 * STEP / BATCH, message_cpu=1e-4)
    assert Run(Job(world, steps=1500)).settings.num_workers
    assert not Run(Job(world, steps=1500, draws=True)).switches


@pytest.mark.parametrize("seed", range(200, 208))
def test_a_random_job_is_no_slower_than_with_its_own_settings(seed):
    job = replace(random_job(seed), steps=600)
    plain = Run(job, job.own).now
    assert Run(job).now < max(1.03 * plain, plain + 1)
