"""`reproducible`: each batch draws from a seed of its own, whichever process loads it."""

import ctypes
import random
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from speedtune._compat.dataloader import RunningFetch, running_fetch
from speedtune.common.stand_in import StandIn, innermost
from speedtune.state.generators import TransformGenerators

Place = tuple[int, ...]  # The epoch's seed, the rank, the epochs that had that seed, the batch.


def later(place: Place | None, batches: int = 1) -> Place | None:
    return place and (*place[:-1], place[-1] + batches)


def seed_batch(place: Place, transforms: TransformGenerators) -> None:
    # NumPy's and Python's generators are the same algorithm, so each gets other words.
    words = np.random.SeedSequence(place).generate_state(8)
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
def as_in_a_worker(place: Place, transforms: TransformGenerators) -> Iterator[None]:
    """For a batch that the training process loads. Its own random numbers go on afterwards.

    Sums round differently on more threads than a worker's one.
    """
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(_thread_setter(), torch.get_num_threads())
        _thread_setter()(1)
        seed_batch(place, transforms)
        yield


def _rank() -> int | None:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else None


class Seeded(StandIn):
    """`Seeded(dataset)` seeds each batch that a loader takes from it. Other readers bypass it.

    It is the dataset that does so, because trainers keep that when they build a loader again.
    """

    def __init__(self, dataset: Any, rank: int | None = None, resumes_at: int = 0) -> None:
        """`rank` is for workers that are not forked, and so are in no process group. They count
        from 0 in an epoch that `resumes_at` a later batch."""
        super().__init__(dataset)
        # By each epoch's fetcher: its number, its transforms, and the batches that it has loaded.
        vars(self).update(_rank=rank, _epochs=weakref.WeakKeyDictionary(), _in_worker=0)
        vars(self)["_resumes_at"] = resumes_at

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), (self.__wrapped__, _rank(), vars(self)["_resumes_at"])

    def __getitem__(self, index: Any) -> Any:
        return self._seeded(self.__wrapped__.__getitem__, index)

    def __getitems__(self, indices: Sequence[Any]) -> Any:
        dataset = self.__wrapped__
        singly = lambda keys: [dataset[key] for key in keys]  # noqa: E731
        return self._seeded(getattr(dataset, "__getitems__", None) or singly, indices)

    def _place(self, fetch: RunningFetch) -> tuple[Place, TransformGenerators]:
        own = vars(self)
        if fetch.fetcher not in own["_epochs"]:
            data = {"dataset": innermost(self), "collate_fn": fetch.collate_fn}
            own["_epochs"][fetch.fetcher] = [
                own["_in_worker"],
                TransformGenerators(data),
                fetch.number,
            ]
            own["_in_worker"] += fetch.in_worker  # Persistent workers keep their seed.
        epoch = own["_epochs"][fetch.fetcher]
        repeats, transforms, loaded = epoch
        epoch[2] += 1
        rank = _rank() or (own["_rank"] if fetch.in_worker else 0) or 0
        number = fetch.number + own["_resumes_at"] * (not repeats) if fetch.in_worker else loaded
        return (fetch.seed, rank, repeats, number), transforms

    def _seeded(self, read: Callable[[Any], Any], key: Any) -> Any:
        if (fetch := running_fetch()) is None:
            return read(key)
        if fetch.in_worker:
            seed_batch(*self._place(fetch))
            return read(key)
        with ExitStack() as stack:
            stack.enter_context(as_in_a_worker(*self._place(fetch)))
            samples = read(key)
            fetch.after_collating(stack.pop_all().close)
            return samples


def unseeded(dataset: Any) -> Any:
    return dataset.__wrapped__ if type(dataset) is Seeded else dataset
