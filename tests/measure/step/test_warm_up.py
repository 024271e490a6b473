"""Steps that are slow at first."""

import itertools
import time

import pytest
import torch
from hazards import Healthy
from helpers import codes, tune

import speedtune

pytestmark = pytest.mark.usefixtures("virtual_time")


class Ragged(Healthy):
    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.ones(5 + index * 7919 % 2000)


def tuned(step, **arguments):
    given = {"collate_fn": speedtune.PadCollate(), "num_workers": [0, 1, 6], "budget": 6}
    return tune(Ragged(64_000), 8, step=step, restore=[], **given | arguments)


def slow_compiler(function):
    torch.compiler.reset()
    return torch.compile(function, backend=lambda graph, inputs: time.sleep(3) or graph)


def test_compiling_again_for_the_second_shape_costs_no_budget(capfd):
    double = slow_compiler(lambda rows: (2 * rows).sum())
    result = tuned(
        lambda rows: (double(rows), time.sleep(0.02)), clock=time.perf_counter, verbose=True
    )
    assert result.config.num_workers == 6 and result.samples_per_second > 300
    assert result.seconds > 6 and "unsettled-step" not in codes(result)
    printed = capfd.readouterr().err
    assert printed.index("does not count against the budget") < printed.index("trial 0")
    assert "Warming up and compiling took" in printed


def test_a_trial_in_which_the_step_compiles_is_run_again():
    late, calls = slow_compiler(lambda rows: rows + 1), itertools.count()

    def step(rows):
        if next(calls) > 30:
            late(torch.ones(2))
        time.sleep(0.02)

    result = tuned(step, num_workers=6)
    assert min(trial.samples_per_second for trial in result.trials[1:]) > 250


@pytest.mark.parametrize("slow", [[1.0], [0.45] * 3, [0.8, 0, 0, 0.8]])
def test_one_time_costs_of_any_origin_are_not_the_step(slow):
    delays = iter(slow)
    result = tuned(lambda rows: time.sleep(0.02 + next(delays, 0)), budget=10)
    assert result.config.num_workers == 6 and result.diagnosis.ceiling_samples_per_second > 300


def test_a_step_that_never_settles_is_named_and_not_cached(own_cache):
    shapes = set()

    def step(rows):
        time.sleep(0.01 if rows.shape in shapes else 0.15)
        shapes.add(rows.shape)

    assert "unsettled-step" in codes(tuned(step))
    assert not list(own_cache.rglob("*result*"))


@pytest.mark.parametrize("period", [2, 3])
def test_gradient_accumulation_is_no_one_time_cost(period):
    calls = itertools.count()
    result = tuned(lambda rows: time.sleep(0.02 if next(calls) % period else 0.1), num_workers=0)
    assert codes(result) == set()
    assert 8 / 0.1 < result.diagnosis.ceiling_samples_per_second < 8 / 0.03
