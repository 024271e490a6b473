"""Which random numbers the data draws, when it is loaded elsewhere than the baseline loads it."""

import collections
import ctypes
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch

from speedtune._compat.dataloader import Loader
from speedtune.common.ranks import own_rank
from speedtune.state.digests import digest
from speedtune.state.generators import TransformGenerators
from speedtune.state.random_state import NUMPY, PYTHON, TORCH, RandomState
from speedtune.state.watch.state_watch import data_of

_DRAW_ONCE: dict[str, Callable[[], object]] = {
    PYTHON: random.random,
    NUMPY: np.random.random,
    TORCH: partial(torch.rand, (), device="cpu"),
}


class BatchSeed(NamedTuple):
    """For `seeds_each_batch`: what a batch's random numbers are made from, in any process."""

    epoch_seed: int  # The one that DataLoader draws for each epoch.
    rank: int
    seed_reuses: int  # The earlier epochs that had the same seed.
    batch_index: int

    def at(self, batch_index: int) -> "BatchSeed":
        return self._replace(batch_index=batch_index)

    def later(self, batches: int = 1) -> "BatchSeed":
        return self.at(self.batch_index + batches)


def seed_batch(seed: BatchSeed, transforms: TransformGenerators) -> None:
    # NumPy's and Python's generators are the same algorithm, so each gets other words.
    words = np.random.SeedSequence(seed).generate_state(8)
    random.seed(words[:3].tobytes())
    np.random.seed(words[3:6])
    torch.default_generator.manual_seed(int(words[6]))
    transforms.seed(int(words[7]))


@cache
def _thread_setter() -> Callable[[int], object]:
    """torch.set_num_threads would also rebuild its pools, and drop the step's cached kernels."""
    with suppress(AttributeError, OSError, TypeError):
        return ctypes.CDLL(None).omp_set_num_threads
    return lambda count: None


@contextmanager
def on_one_thread() -> Iterator[None]:
    """Sums round differently on more threads than a worker's one."""
    threads = torch.get_num_threads()
    try:
        _thread_setter()(1)
        yield
    finally:
        _thread_setter()(threads)


@contextmanager
def as_in_a_worker(seed: BatchSeed, transforms: TransformGenerators) -> Iterator[set[str]]:
    """Seeds a batch that the training process loads. Its own random numbers go on afterwards.

    The set that it gives then has the names of the global generators that loading drew from.
    """
    state, drew = RandomState(), set[str]()
    try:
        with on_one_thread():
            seed_batch(seed, transforms)
            seeded = state.now()
            yield drew
            drew |= seeded.changed()
    finally:
        state.restore()


# For each epoch seed, a number for each random state that added workers have started in. It is for
# the whole process, since a script may make a new loader with the same seed for each epoch.
_STARTS = collections.defaultdict[int, dict[object, int]](dict)


def _number_of_start(epoch_seed: int, *, is_new: bool) -> int:
    """Starts from one seed share a number only if the global generators are in the same state.

    The states themselves would not do as a salt, since a script may leave some of them unseeded.
    """
    starts = _STARTS[epoch_seed]
    state = object() if is_new else digest(RandomState().by_name())
    return starts.setdefault(state, len(starts))


class AddedDraws:
    """Has added workers repeat their draws only where the baseline would repeat its own.

    Workers are seeded from the epoch's seed. A baseline without workers never uses that seed, so a
    script may well give it the same one twice, or on every rank, and its data still draws new
    numbers. Workers then get a `salt`. If the script has put all the global generators back to
    where they were, it wants the same draws again, and the salt is the same too.
    """

    def __init__(self, loader: Loader, epoch_seed: int, first_batch: int = 0) -> None:
        # No seeding of the global generators rewinds those that transforms keep.
        has_own_generators = bool(TransformGenerators(data_of(loader)))
        self.start = _number_of_start(epoch_seed, is_new=has_own_generators)
        self.salt = (own_rank(), self.start, first_batch)
        # Drawing the epoch's seed has moved torch's, unless the loader has a generator of its own.
        self._moved = {TORCH} if loader.generator is None else set()

    def record(self, drew: frozenset[str]) -> None:
        """Moves each global generator that workers have drawn from, as the baseline would have.
        Otherwise it would look as if the script had put it back."""
        for name in drew - self._moved:
            _DRAW_ONCE[name]()
        self._moved |= drew
