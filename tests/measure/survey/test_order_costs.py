"""Unshuffled data whose cost changes along the epoch."""

import random

import numpy as np
import pytest
from helpers import tune
from torch.utils.data import ConcatDataset
from workloads import Waits

from speedtune.measure.bench.merge_timings import SteadyBatches
from speedtune.measure.bench.stretches import weighed
from speedtune.measure.survey.order_costs import Look, find_costs
from speedtune.records.measurements import Run
from speedtune.search.model.epoch_replay import Tail, samples_per_second
from speedtune.settings import Settings

COUNT = 20_000
SHAPES = {
    "costly end": lambda slot: 0.005 if slot >= 18_000 else 0.0002,
    "costly middle": lambda slot: 0.02 if 7_000 <= slot < 7_400 else 0.0005,
    "sorted": lambda slot: 0.0001 + 0.01 * slot / COUNT,
    "even": lambda slot: 0.001,
}


def costs_of(cost, seek=0.0):
    return find_costs(lambda slot: Look(cost(slot), 0.0, seek), COUNT, [], 60)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_stretches_add_up_to_the_epoch(shape):
    costs = costs_of(SHAPES[shape])
    mean = np.mean([SHAPES[shape](slot) for slot in range(COUNT)])
    assert costs.shares @ costs.seconds == pytest.approx(mean, rel=0.05)
    assert (len(costs.seconds) == 1) == (shape == "even")


def test_a_pause_of_the_machine_is_no_stretch():
    rng = random.Random(0)
    assert len(costs_of(lambda slot: 0.001 * (9 if rng.random() < 0.02 else 1)).seconds) == 1


@pytest.mark.parametrize("readers", [1, 4, 7])
def test_a_tour_meets_every_kind_early_and_no_batch_twice(readers):
    costs = costs_of(SHAPES["costly middle"])
    tour = costs.tour(16, readers, 10**6, 0.3)
    assert sorted(tour) == list(range(COUNT // 16))
    assert set(costs.kind_at(tour[: 3 * readers] * 16 + 8)) == {0, 1}


def test_a_tour_stays_in_order_where_a_seek_is_costly():
    assert set(np.diff(costs_of(SHAPES["even"], seek=0.05).tour(16, 1, 50, 0.3))) == {1}


def test_the_queue_does_not_hide_a_costly_stretch():
    costs, kinds = costs_of(SHAPES["costly end"]), np.array([1, 1, 0])
    fetch, step = 16 * costs.seconds[kinds], np.array([0.005])
    run = Run(Settings(2, batch_size=16), 16, fetch, step, 0.0, np.array([0.0032]))
    steady = SteadyBatches(np.arange(1, 4), np.zeros(3), np.zeros(3))
    rate = samples_per_second(
        weighed(run, steady, costs, np.append(0, kinds)), Tail(0, step[:0]), COUNT, 2
    )
    assert rate == pytest.approx(COUNT / (1125 * 0.005 + 125 * 0.04), rel=0.05)


@pytest.mark.usefixtures("virtual_time")
def test_joined_datasets_get_workers_for_their_costly_part():
    joined = ConcatDataset([Waits([0.0002] * 4500, (1,)), Waits([0.01] * 500, (1,))])
    result = tune(joined, 16, step=0.005, num_workers=[0, 4], budget=15)
    epoch_seconds = (
        4500 / 16 * 0.005 + 500 * 0.01 / 4
    )  # The step bounds one part, reading the other.
    assert result.config.num_workers == 4
    assert result.samples_per_second == pytest.approx(5000 / epoch_seconds, rel=0.3)


def test_costs_that_vary_at_random_make_no_stretches():
    rng = random.Random(0)

    def look(slot):
        reads = sorted(0.02 if rng.random() < 0.25 else 0.001 for _ in range(3))
        return Look(reads[1], 0.0, 0.0, reads[2] / reads[0])

    assert len(find_costs(look, COUNT, [], 60).seconds) == 1


def test_a_slow_hand_over_before_a_costly_batch_does_not_slow_the_cheap_stretch():
    costs, planned = costs_of(SHAPES["costly end"]), np.array([0, 0, 1, 1] + [0] * 20 + [1, 1])
    receive = np.where(np.roll(planned, -2), 0.08, 0.002)
    fetch, consume = 16 * costs.seconds[planned[2:]], np.array([receive[2:].mean()])
    run = Run(Settings(2, batch_size=16), 16, fetch, consume, 0.0, np.array([0.0032]))
    steady = SteadyBatches(np.arange(2, 26), np.zeros(24), np.zeros(24), receive - consume)
    cheap, _ = weighed(run, steady, costs, planned).stretches
    assert consume[0] + cheap.extra_receive_seconds == pytest.approx(0.002)


def test_a_kind_that_a_run_did_not_meet_does_not_multiply_its_overhead():
    costs, fetch = costs_of(SHAPES["costly end"]), np.full(3, 16 * 0.0002 + 0.003)
    run = Run(Settings(2, batch_size=16), 16, fetch, np.array([0.001]), 0.0, fetch[:1])
    steady = SteadyBatches(np.arange(1, 4), np.zeros(3), np.zeros(3))
    mean = weighed(run, steady, costs, np.zeros(4, int)).fetch_seconds.mean()
    assert mean == pytest.approx(16 * (0.9 * 0.0002 + 0.1 * 0.005) + 0.003, rel=0.05)
