"""Protects samples that the dataset keeps in memory from a collate function that edits them.

The reading child serves many trials, so it would collate such a sample a second time.
"""

import pickle
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from speedtune._compat.dataloader import Loader
from speedtune.isolation.read_samples import digest, read_one
from speedtune.isolation.reader_process import dumps


@dataclass
class _OnCopies:
    collate: Callable[[Any], Any]
    seconds: float = 0.0

    def __call__(self, samples: Any) -> Any:
        start = time.perf_counter()
        samples = pickle.loads(dumps(samples))
        self.seconds += time.perf_counter() - start
        return self.collate(samples)


def copying_seconds(loader: Loader) -> float:
    """The time that has gone into copies so far, which training would not spend."""
    return loader.collate_fn.seconds if isinstance(loader.collate_fn, _OnCopies) else 0.0


def _held(first: Any, second: Any, depth: int = 8) -> Iterator[Any]:
    """The changeable parts that two reads of one sample have in common."""
    if first is second and not isinstance(first, tuple):
        yield from () if isinstance(first, str | bytes | int | float | None) else [first]
    elif depth and type(first) is type(second):
        if not isinstance(first, Mapping | list | tuple):
            first, second = getattr(first, "__dict__", {}), getattr(second, "__dict__", {})
        if isinstance(first, Mapping):
            first, second = first.values(), second.values()
        for one, other in zip(first, second, strict=False):
            yield from _held(one, other, depth - 1)


def protect_held_samples(loader: Loader, keys: Sequence[Any]) -> bool:
    """Runs in the child, on one real batch. Returns whether collating edits the dataset's own
    objects. If so, this child's collate function gets copies from now on."""
    first = read_one(loader, keys[0])
    if not (held := list(_held(first, read_one(loader, keys[0])))):
        return False
    batch = [first, *(read_one(loader, key) for key in keys[1:])]
    try:
        batch, held = pickle.loads(dumps((batch, held)))  # In one pickle, so they stay linked.
        before = digest(held)
        loader.collate_fn(batch)
        edits = digest(held) != before
    except Exception:  # The probe meets an error of the collate function again, and explains it.
        return False
    if edits:
        loader.collate_fn = _OnCopies(loader.collate_fn)
    return edits
