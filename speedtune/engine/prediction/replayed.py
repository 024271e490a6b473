"""Predicts a sampler whose code is known, by running a copy of it from the epoch's start.

These samplers draw from torch's global generator only for their first batch, and change nothing
but their own attributes. So a copy can run in this process, which needs no fork.
"""

import copy
import itertools
from collections.abc import Generator
from typing import Any

import torch

_KNOWN_MODULES = (
    "torch.utils.data.sampler",
    "torch.utils.data.distributed",
    "accelerate.data_loader",
    "speedtune.loading.samplers",
)
_INNER_SAMPLERS = ("batch_sampler", "sampler")  # The attributes by which one wraps another.


def _inner_samplers(sampler: Any) -> dict[str, Any]:
    return {name: vars(sampler)[name] for name in _INNER_SAMPLERS if name in vars(sampler)}


def can_replay(sampler: Any) -> bool:
    if type(sampler) in (list, tuple, range):
        return True
    is_known = type(sampler).__module__ in _KNOWN_MODULES
    return is_known and all(map(can_replay, _inner_samplers(sampler).values()))


def _copy_sampler(sampler: Any, generators: dict[int, torch.Generator]) -> Any:
    """A copy with generators of its own. `generators` keeps those that were shared, shared."""
    if type(sampler) in (list, tuple, range):
        return sampler
    twin = copy.copy(sampler)
    for name, inner in _inner_samplers(sampler).items():
        vars(twin)[name] = _copy_sampler(inner, generators)
    generator = vars(sampler).get("generator")
    if isinstance(generator, torch.Generator):
        if id(generator) not in generators:
            generators[id(generator)] = torch.Generator(generator.device)
            generators[id(generator)].set_state(generator.get_state())
        twin.generator = generators[id(generator)]
    return twin


class Replay:
    """A sampler and torch's generator, as they were before an epoch's first batch."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = _copy_sampler(sampler, {})
        self._random_state = torch.get_rng_state()

    def after(self, count: int) -> Generator[Any, None, None]:
        """The epoch's batches, without the first `count`."""
        scripts_state = torch.get_rng_state()
        torch.set_rng_state(self._random_state)
        try:
            batches = iter(_copy_sampler(self._sampler, {}))
            first = list(itertools.islice(batches, 1))
        finally:
            torch.set_rng_state(scripts_state)
        yield from itertools.islice(itertools.chain(first, batches), count, None)
