"""Digests of all that a dataset's samples may come from, to tell when any of it has changed."""

import hashlib
import os
import pickle
import types
import zlib
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from speedtune._compat.torch_state import write_counter
from speedtune.loading.reachable import CONTAINERS, Reachable
from speedtune.loading.reuse.draws import GENERATORS

_MOST_BYTES = 2**28  # Of one array. A larger one may be a mapped file, and is known by a sample.
_BLOCK = 2**16
_STATELESS = ("_thread", "threading", "logging", "multiprocessing.synchronize")


def _checksum(data: Any) -> int:
    flat = np.frombuffer(data, np.uint8)
    step, checksum = _BLOCK * -(-len(flat) // _MOST_BYTES), 0
    for start in range(0, len(flat), step or 1):
        checksum = zlib.crc32(flat[start : start + _BLOCK].data, checksum)
    return checksum


def _thinned(array: Any) -> Any:
    return array[:: -(-array.nbytes // _MOST_BYTES)] if array.nbytes > _MOST_BYTES else array


class _Digest(pickle.Pickler):
    """Its pickle is only hashed. It calls no pickling hook of the user's, which may close files."""

    def __init__(self, skipped: Collection[int]) -> None:
        self.hash = hashlib.sha256()
        sink: Any = types.SimpleNamespace(write=self.hash.update)
        add = self.hash.update
        super().__init__(sink, 5, buffer_callback=lambda raw: add(b"%d" % _checksum(raw.raw())))
        self.fast = True  # Whether equal strings are one object must make no difference.
        self._skipped, self._seen = skipped, dict[int, tuple[int, Any]]()

    def _parts(self, value: Any) -> Any:
        kind: Any = type(value)
        if issubclass(kind, GENERATORS) or kind.__module__ in _STATELESS:
            return None
        if issubclass(kind, torch.Tensor):
            if not value.is_cpu:
                return id(value), write_counter(value)()
            bare = torch.Tensor.as_subclass(value.detach(), torch.Tensor).to_dense()
            flat = _thinned(bare).contiguous().reshape(-1)
            edits = write_counter(value)() if bare.nbytes > _MOST_BYTES else 0
            return str(bare.dtype), bare.shape, edits, flat.clone().view(torch.uint8).numpy()
        if issubclass(kind, np.ndarray):
            if value.dtype.hasobject:
                return value.tolist()
            flat = np.ascontiguousarray(_thinned(value)).reshape(-1)
            return str(value.dtype), value.shape, _checksum(flat.view(np.uint8))
        if kind is types.FunctionType:
            return value.__qualname__, value.__code__, value.__defaults__
        if kind is types.CodeType:
            return value.co_code, value.co_consts, value.co_names
        if issubclass(kind, type | types.ModuleType):
            return getattr(value, "__qualname__", value.__name__)
        if issubclass(kind, os.PathLike):
            return os.fspath(value)
        if issubclass(kind, (*CONTAINERS, tuple)):
            return list(dict.items(value) if issubclass(kind, dict) else value)
        if id(value) in self._skipped:
            return None
        if kind.__new__ is object.__new__ and getattr(value, "__dict__", None):
            return vars(value)
        return value.__reduce_ex__(5)[:3]

    def reducer_override(self, value: Any) -> Any:
        if value is str:
            return NotImplemented
        if id(value) in self._seen:
            return str, (self._seen[id(value)][0],)
        self._seen[id(value)] = len(self._seen), value
        try:
            parts = self._parts(value)
        except Exception:  # Such as an open file, which is like no other, in any process.
            parts = os.getpid(), id(value)
        return str, (type(value).__qualname__, parts)


def digest(value: Any, skipped: Collection[int] = ()) -> bytes:
    """The objects whose ids are `skipped` count by their class alone."""
    pickler = _Digest(skipped)
    try:
        pickler.dump(value)
    except (ValueError, RecursionError):  # Lists that hold each other.
        return b"%d %d" % (os.getpid(), id(value))
    return pickler.hash.digest()


def digests_of(dataset: Any) -> dict[str, bytes]:
    """By the path of each attribute, global or closure that its code can read."""
    reached = Reachable({"dataset": dataset}, seconds=0)
    tables = {id(each.owner) for each in reached.variables}
    listed = {id(o.thing) for o in reached.objects if id(getattr(o.thing, "__dict__", 0)) in tables}
    found = {"dataset": digest(dataset, listed)}
    for variables in reached.variables:
        owner = variables.owner
        for name, path in variables.paths.items():
            value = owner.get(name) if isinstance(owner, dict) else getattr(owner, name, None)
            found[path] = found.get(path, b"") + digest(value, listed)
    return found
