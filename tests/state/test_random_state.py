import random

import numpy as np
import pytest
import torch

from speedtune.state.random_state import NUMPY, PYTHON, TORCH, RandomState, seed_globals


@pytest.fixture(params=["MT19937", "PCG64", "Philox", "SFC64"], autouse=True)
def bit_generator(request):
    stock = np.random.get_bit_generator()
    np.random.set_bit_generator(getattr(np.random, request.param)(0))
    yield
    np.random.set_bit_generator(stock)


def global_draws():
    return random.random(), np.random.normal(), torch.rand(1).item()


def test_restoring_repeats_the_draws():
    own = [random.Random(1), np.random.default_rng(1), np.random.RandomState(1), torch.Generator()]

    def draws():
        from_torch = torch.rand(1, generator=own[3]).item()
        return *global_draws(), *(each.random() for each in own[:3]), from_torch

    state = RandomState([*own, random.SystemRandom()])
    first = draws()
    assert len(state.changed()) == 7
    for _ in range(2):
        state.restore()
        assert state.changed() == set()
        assert draws() == first


@pytest.mark.parametrize("name", [PYTHON, NUMPY, TORCH, "dataset.rng"])
def test_only_the_generator_that_moved_is_named(name):
    own = np.random.default_rng(0)
    draw = {PYTHON: random.random, NUMPY: np.random.rand, TORCH: lambda: torch.rand(1)}
    state = RandomState({"dataset.rng": own})
    draw.get(name, own.random)()
    assert state.changed() == {name}


def test_drawing_a_waiting_normal_number_is_a_change():
    np.random.normal()
    state = RandomState()
    second = np.random.normal()
    assert state.changed() == {NUMPY}
    state.restore()
    assert np.random.normal() == second


def test_a_replaced_bit_generator_is_put_back():
    bits, state = np.random.get_bit_generator(), RandomState()
    np.random.set_bit_generator(np.random.PCG64DXSM(3))
    assert state.changed() == {NUMPY}
    state.restore()
    assert np.random.get_bit_generator() is bits


def test_a_seed_decides_every_draw():
    def draws_from(seed):
        seed_globals(seed)
        return global_draws()

    first, again, other = draws_from(2**40), draws_from(2**40), draws_from(2**40 + 1)
    assert first == again
    assert all(one != two for one, two in zip(first, other, strict=True))
