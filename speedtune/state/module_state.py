"""The global variables and class attributes that loading reads.

A worker that is not forked gets the dataset as a pickle, and these by importing the script again.
So it misses whatever the script did to them under its `__main__` guard.
"""

import collections
import enum
import functools
import inspect
import itertools
import math
import types
import zlib
from collections.abc import Collection, Iterator, Sized
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from speedtune._compat.dataloader import Loader
from speedtune.state.reachable import Reachable
from speedtune.state.state_watch import data_of
from speedtune.state.walk import SCALARS

ModuleState = dict[str, int]  # A checksum for each path.
_PICKLED = "<pickled>"
_MOST_ITEMS = 4096  # Of one variable, spread evenly over it.


def _describe(value: Any, most: int = _MOST_ITEMS, depth: int = 4) -> Any:
    """The same in any process. Of other objects only the kind, as their attributes have paths."""
    kind = type(value)
    if issubclass(kind, (*SCALARS, PurePath, enum.Enum, torch.dtype)):
        return value
    if issubclass(kind, torch.Tensor | np.ndarray):
        shape, count = tuple(value.shape), math.prod(value.shape)
        places = np.unravel_index(range(0, count, 1 + count // most), shape) if shape else ()
        return shape, value.dtype, _describe(value[places].tolist(), most, depth)
    if issubclass(kind, set | frozenset):  # Each process has an order of its own.
        return len(value), len(value) <= most and sorted(ascii(_describe(v, 2)) for v in value)
    if issubclass(kind, dict | list | tuple | collections.deque):
        items = value.items() if issubclass(kind, dict) else value
        some = itertools.islice(items, 0, None if depth else 0, -(-len(value) // most) or 1)
        return len(value), [_describe(v, max(2, most // len(value)), depth - 1) for v in some]
    if issubclass(kind, torch.nn.Module):
        return kind.__name__, _describe([*value.parameters(), *value.buffers()], most, depth)
    if kind.__module__.startswith("pandas") and hasattr(kind, "iloc"):
        return value.shape, _describe(value.iloc[:: 1 + len(value) // most].to_numpy(), most, depth)
    if kind.__module__.startswith("transformers") and issubclass(kind, Sized):  # A tokenizer.
        return kind.__name__, len(value)
    return (value if issubclass(kind, type | types.FunctionType) else kind).__qualname__


@functools.lru_cache(1024)
def _arguments(kind: type) -> Collection[str]:
    with suppress(TypeError, ValueError):
        return inspect.signature(kind).parameters.keys()
    return ()


def _unpickled(reached: Reachable) -> Iterator[tuple[str, Any]]:
    """Each path and value. Of a library's attributes only those that its constructor takes count,
    since the others may be caches, or a transform's latest draw."""
    kinds: dict[int, type] = {}
    for each in reached.objects:
        with suppress(AttributeError):
            kinds[id(object.__getattribute__(each.thing, "__dict__"))] = type(each.thing)
    for group in reached.variables:
        owner, kind = group.owner, kinds.get(id(group.owner))
        for name, path in group.paths.items():
            counts = group.users or (kind and name in _arguments(kind))
            if name.startswith("__"):  # As `__name__`, which is another in a worker.
                continue
            if isinstance(owner, type):
                yield f"the class attribute {path.removeprefix(_PICKLED)}", vars(owner).get(name)
            elif counts and not path.startswith(_PICKLED):
                yield path, owner.get(name) if type(owner) is dict else getattr(owner, name, None)


def module_state(loader: Loader) -> ModuleState:
    reached = Reachable({_PICKLED + name: each for name, each in data_of(loader).items()})
    state: ModuleState = {}
    for path, value in [("torch's default dtype", torch.get_default_dtype()), *_unpickled(reached)]:
        with suppress(Exception):  # What can't be looked at is left out.
            checksum = zlib.crc32(ascii(_describe(value)).encode())
            state[path] = state.get(path, 0) + checksum  # Modules and classes may share names.
    return state


def changed(state: ModuleState, *known: ModuleState) -> list[str]:
    """The paths whose value is none of those known for them."""
    options = {path: {each[path] for each in known if path in each} for path in state}
    return [path for path, values in options.items() if values and state[path] not in values]
