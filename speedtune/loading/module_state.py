"""The global variables and class attributes that loading reads.

A worker that is not forked gets the dataset as a pickle, and these by importing the script again.
So it misses whatever the script did to them under its `__main__` guard.
"""

import collections
import enum
import itertools
import types
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from speedtune._compat.dataloader import Loader
from speedtune.loading.reachable import SCALARS, Reachable, Variables
from speedtune.loading.state_watch import data_of

ModuleState = dict[str, int]  # A checksum for each path.
_PICKLED = "<pickled>"
_MOST_ITEMS = 4096  # Of one variable.


def _describe(value: Any, depth: int = 4) -> Iterator[object]:
    """The same in any process. Of other objects only the kind, as their attributes have paths."""
    if isinstance(value, (*SCALARS, PurePath, enum.Enum, torch.dtype)):
        yield value
    elif isinstance(value, torch.Tensor | np.ndarray):
        flat = value.reshape(-1)
        yield tuple(value.shape), value.dtype
        yield from _describe(flat[:: 1 + len(flat) // _MOST_ITEMS].tolist(), depth)
    elif isinstance(value, set | frozenset):  # Each process has an order of its own.
        yield from (len(value), sum(map(_checksum, value)) if len(value) <= _MOST_ITEMS else 0)
    elif isinstance(value, dict | list | tuple | collections.deque):
        yield len(value)
        for item in (value.items() if isinstance(value, dict) else value) if depth else ():
            yield from _describe(item, depth - 1)
    else:
        is_named = isinstance(value, type | types.FunctionType)
        yield (value if is_named else type(value)).__qualname__


def _checksum(value: Any) -> int:
    return zlib.crc32(ascii(list(itertools.islice(_describe(value), _MOST_ITEMS))).encode())


def _unpickled(group: Variables) -> Iterator[tuple[str, Any]]:
    """Each path and value. A library's private attributes are left out, as they may be caches."""
    owner = group.owner
    for name, path in group.paths.items():
        if isinstance(owner, type):
            yield f"{owner.__name__}.{name}", vars(owner).get(name)
        elif not path.startswith(_PICKLED) and (group.users or "._" not in path):
            yield path, owner.get(name) if isinstance(owner, dict) else getattr(owner, name, None)


def module_state(loader: Loader) -> ModuleState:
    roots = {_PICKLED + name: each for name, each in data_of(loader).items()}
    state = {"torch's default dtype": _checksum(torch.get_default_dtype())}
    for group in Reachable(roots).variables:
        for path, value in _unpickled(group):
            with suppress(Exception):  # What can't be looked at is left out.
                if not path.startswith("__"):  # As `__name__`, which is another in a worker.
                    state[path] = state.get(path, 0) + _checksum(value)  # Modules may share names.
    return state


def changed(one: ModuleState, other: ModuleState) -> list[str]:
    return [path for path, checksum in one.items() if other.get(path, checksum) != checksum]
