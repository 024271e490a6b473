"""Finds memory that loading uses as its own, although every forked worker would share it."""

import copy
import itertools
import logging
import zlib
from collections.abc import Collection, Sequence
from typing import Any

from speedtune._compat.dataloader import Loader
from speedtune.isolation.read_samples import read_one, samples
from speedtune.loading.build import is_stream
from speedtune.machine.device import accelerator_is_started
from speedtune.state.random_state import seed_globals
from speedtune.state.reachable import Reachable
from speedtune.state.walk import ARRAYS
from speedtune.state.watch.memory import Memory, SharedMappings
from speedtune.state.watch.state_watch import data_of

logger = logging.getLogger(__name__)

MOST_BYTES = 2**28  # Of the arrays that a check compares, together. More is a data set.
_MOST_FILE_BYTES = 2**20  # A larger mapped file holds data, and may be slow to read.
_TURNS = 4  # Loading may use so many buffers in turn.


def _arrays(loader: Loader) -> list[Memory]:
    reached = Reachable(data_of(loader)).objects
    arrays = (Memory(each) for each in reached if issubclass(type(each.thing), ARRAYS))
    return [each for each in arrays if each.can_be_written()]


def _size(array: Memory) -> int:
    return array.place()[1]


def _load(loader: Loader, keys: Sequence[Any], position: int) -> None:
    """Reads one sample under a fixed seed, and collates a batch of copies of it."""
    seed_globals(0)
    sample: Any
    if is_stream(loader):
        sample = next(itertools.islice(samples(loader, keys), position, None), None)
    else:
        sample = read_one(loader, keys[position % len(keys)])
    try:
        if loader.batch_sampler is None:
            loader.collate_fn(sample)
        else:
            loader.collate_fn([copy.deepcopy(sample) for _ in range(loader.batch_size or 1)])
    except Exception as error:  # It may need samples that differ.
        logger.debug("Copies of a sample can't be collated: %r", error)


def pinned_sizes(loader: Loader) -> dict[str, int]:
    """The bytes of each pinned array, by its path. A fork gets no copy of those."""
    arrays = _arrays(loader) if accelerator_is_started() else []
    return {each.found.path: _size(each) for each in arrays if each.is_pinned()}


def written_array(loader: Loader, keys: Sequence[Any], paths: Collection[str]) -> str | None:
    """In a child: one of these `paths` that loading writes to. It puts their contents back."""
    saved = [(each, each.view().copy()) for each in _arrays(loader) if each.found.path in paths]
    try:
        for position in (0, 1):
            _load(loader, keys, position)
    finally:
        written = [(array, before) for array, before in saved if (array.view() != before).any()]
        for array, before in written:
            array.view()[:] = before
    return written[0][0].found.path if written else None


def shared_arrays(loader: Loader) -> list[Memory]:
    """The smallest of them, up to `MOST_BYTES`."""
    mappings = SharedMappings()
    shared = filter(mappings.is_shared, _arrays(loader))
    small = (
        each for each in shared if _size(each) <= _MOST_FILE_BYTES or not mappings.has_name(each)
    )
    arrays = sorted(small, key=_size)
    totals = itertools.accumulate(map(_size, arrays))
    return [each for each, total in zip(arrays, totals, strict=True) if total <= MOST_BYTES]


def scratch_memory(loader: Loader, keys: Sequence[Any]) -> str | None:
    """In a child: the path of a shared array that holds whatever was loaded last.

    It loads one sample, another, and the first again. Only such an array changes and changes back:
    a counter goes on, and a cache stays as it is.
    """
    arrays = shared_arrays(loader)

    def contents_after(position: int) -> list[int]:
        for _ in range(_TURNS):
            _load(loader, keys, position)
        return [zlib.crc32(each.view()) for each in arrays]

    first, other, again = map(contents_after, (0, 1, 0))
    for number, array in enumerate(arrays):
        if first[number] == again[number] != other[number]:
            return array.found.path
    return None
