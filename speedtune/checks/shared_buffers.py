"""Finds memory that loading uses as its own, although every forked worker would share it."""

import zlib
from collections.abc import Sequence
from typing import Any

from speedtune._compat.dataloader import Loader
from speedtune.isolation.read_samples import read_one
from speedtune.machine.device import accelerator_is_started
from speedtune.state.random_state import seed_globals
from speedtune.state.reachable import Reachable
from speedtune.state.walk import ARRAYS
from speedtune.state.watch.memory import Memory, SharedMappings
from speedtune.state.watch.state_watch import data_of

_MOST_BYTES = 2**28  # Anything larger holds the data set, and not one batch.
_TURNS = 4  # Loading may use so many buffers in turn.


def _arrays(loader: Loader) -> list[Memory]:
    reached = Reachable(data_of(loader)).objects
    arrays = (Memory(each) for each in reached if issubclass(type(each.thing), ARRAYS))
    return [each for each in arrays if each.can_be_written()]


def pinned_memory(loader: Loader) -> str | None:
    """The path of some. A fork gets no copy of it, so even tuning's reads could change it."""
    arrays = _arrays(loader) if accelerator_is_started() else []
    return next((each.found.path for each in arrays if each.is_pinned()), None)


def shared_arrays(loader: Loader) -> list[Memory]:
    mappings = SharedMappings()
    small = (each for each in _arrays(loader) if each.place()[1] <= _MOST_BYTES)
    return list(filter(mappings.is_shared, small))


def scratch_memory(loader: Loader, keys: Sequence[Any]) -> str | None:
    """In a child: the path of a shared array that holds whatever was loaded last.

    It loads one sample, another, and the first again. Only such an array changes and changes back:
    a counter goes on, and a cache stays as it is.
    """
    arrays = shared_arrays(loader)

    def contents_after(key: Any) -> list[int]:
        for _ in range(_TURNS):
            seed_globals(0)
            sample = read_one(loader, key)
            is_batched = loader.batch_sampler is not None
            loader.collate_fn([sample] * (loader.batch_size or 1) if is_batched else sample)
        return [zlib.crc32(each.view()) for each in arrays]

    first, other, again = map(contents_after, (keys[0], keys[-1], keys[0]))
    for position, array in enumerate(arrays):
        if first[position] == again[position] != other[position]:
            return array.found.path
    return None
