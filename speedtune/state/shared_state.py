"""Finds what a dataset holds that workers might share or copy. It reads no sample."""

import collections
import dis
import functools
import io
import itertools
import logging
import mmap
import os
import pickle
import random
import re
import stat
import types
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from speedtune._compat.dataloader import Loader
from speedtune.common.identity import LIBRARIES

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_GLOBAL_GENERATORS = (np.random.mtrand._rand, random._inst, torch.default_generator)
_DATABASES = {
    ("h5py", "File"), ("h5py", "Group"), ("h5py", "Dataset"), ("tables", "File"),
    ("netCDF4", "Dataset"), ("sqlite3", "Connection"), ("sqlite3", "Cursor"),
    ("builtins", "Environment"), ("builtins", "Transaction"),
    ("lmdb", "Environment"), ("lmdb", "Transaction"),
}  # fmt: skip
_STOCK = ("builtins", "torch")
_OPAQUE = (
    *(str, bytes, int, float, type(None), np.ndarray, mmap.mmap, type),
    *(types.ModuleType, logging.Logger, logging.Handler),
)


@dataclass
class SharedState:
    """Each is named by its path from the loader, such as `dataset.archive.fp`."""

    files: dict[int, str] = field(default_factory=dict)
    buffers: dict[int, io.BufferedIOBase] = field(default_factory=dict)  # Of those files.
    connections: dict[int, str] = field(default_factory=dict)
    databases: list[str] = field(default_factory=list)
    generators: dict[str, Any] = field(default_factory=dict)
    on_device: list[str] = field(default_factory=list)
    cache_sizes: list[int] = field(default_factory=list)  # Of bounded functools caches.


def parts_of(path: str, thing: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(thing, dict):
        yield from ((f"{path}[{k!r:.30}]", v) for k, v in itertools.islice(thing.items(), 32))
    elif isinstance(thing, list | tuple | collections.deque):
        yield from ((f"{path}[{i}]", v) for i, v in enumerate(itertools.islice(thing, 32)))
    elif isinstance(thing, functools.partial):
        yield from ((path, part) for part in (thing.func, thing.args, thing.keywords))
    elif isinstance(thing, types.MethodType):
        yield from ((path, thing.__self__), (path, thing.__func__))
    elif isinstance(thing, types.FunctionType):
        code = thing.__code__
        for name, cell in zip(code.co_freevars, thing.__closure__ or (), strict=True):
            if cell != types.CellType():
                yield name, cell.cell_contents
        if not code.co_filename.startswith(LIBRARIES):
            names = (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
            yield from ((n, thing.__globals__[n]) for n in names if n in thing.__globals__)
    for owner in (thing, *type(thing).__mro__[:-1]):
        is_stock = isinstance(owner, type) and owner.__module__.split(".")[0] in _STOCK
        try:  # Not getattr, which would run the user's lazy properties.
            attributes = {} if is_stock else object.__getattribute__(owner, "__dict__")
        except AttributeError:
            continue
        for name, value in list(attributes.items()):
            with suppress(AttributeError):  # An empty slot.
                is_slot = isinstance(value, types.MemberDescriptorType)
                yield f"{path}.{name}", value.__get__(thing) if is_slot else value


def _descriptor(thing: Any) -> tuple[int, int] | None:
    """The descriptor and mode of an open file, pipe or socket."""
    if not hasattr(type(thing), "fileno") or type(thing).__name__ == "SpooledTemporaryFile":
        return None
    try:
        fd = thing.fileno()
        if isinstance(thing, io.IOBase) and not thing.readable():
            return None
        return (fd, os.fstat(fd).st_mode) if fd > 2 else None
    except Exception:  # Closed, or no real file.
        return None


def find_shared_state(loader: Loader) -> SharedState:
    found, seen = SharedState(), dict[int, Any]()
    queue = collections.deque([("dataset", loader.dataset), ("collate_fn", loader.collate_fn)])
    while queue and len(seen) < 10_000:
        path, thing = queue.popleft()
        if id(thing) in seen or issubclass(type(thing), _OPAQUE):
            continue
        seen[id(thing)] = thing
        kind = type(thing)
        if issubclass(kind, torch.Tensor):
            found.on_device += [] if thing.is_cpu else [f"{path} ({thing.device})"]
        elif issubclass(kind, _GENERATORS):
            if thing not in _GLOBAL_GENERATORS and kind is not random.SystemRandom:
                found.generators[path] = thing
        elif (str(kind.__module__).split(".")[0], kind.__name__) in _DATABASES:
            found.databases.append(f"{path} ({kind.__module__.split('.')[0]}.{kind.__name__})")
        elif opened := _descriptor(thing):
            fd, mode = opened
            if stat.S_ISREG(mode):
                found.files.setdefault(fd, path)
                buffer = thing.buffer if isinstance(thing, io.TextIOWrapper) else thing
                if isinstance(buffer, io.BufferedReader | io.BufferedRandom):
                    found.buffers.setdefault(fd, buffer)
            elif stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode):
                found.connections.setdefault(fd, path)
        elif issubclass(kind, functools._lru_cache_wrapper):
            found.cache_sizes += filter(None, [thing.cache_info().maxsize])  # type: ignore
        else:
            queue.extend(parts_of(path, thing))
    return found


def reseeding_line(path: str, generator: Any) -> str:
    """A statement for a worker_init_fn."""
    own = "torch.utils.data.get_worker_info().dataset"
    name, seed = re.sub(r"^dataset\b", own, path), "torch.initial_seed()"
    if isinstance(generator, np.random.Generator):
        kind = type(generator.bit_generator).__name__
        return f"{name}.bit_generator.state = np.random.{kind}({seed}).state"
    is_torchs = isinstance(generator, torch.Generator)
    return f"{name}.manual_seed({seed})" if is_torchs else f"{name}.seed({seed} % 2**32)"


def generator_states(loader: Loader) -> dict[str, bytes]:
    return {
        path: pickle.dumps(each.get_state().tolist() if isinstance(each, torch.Generator) else each)
        for path, each in find_shared_state(loader).generators.items()
    }
