"""Digests of all that a dataset's samples may come from, to tell when any of it has changed."""

import hashlib
import mmap
import os
import pickle
import sys
import types
import zlib
from collections.abc import Collection
from contextlib import suppress
from multiprocessing.managers import BaseProxy
from typing import Any

import numpy as np
import torch

from speedtune._compat.torch_state import write_counter
from speedtune.common.identity import LIBRARIES
from speedtune.state.random_state import GENERATORS
from speedtune.state.reachable import CONTAINERS, Reachable

_MOST_BYTES = 2**30  # Of all arrays together. Beyond that, each is known by a sample of it.
_SMALL_BYTES = 2**24
_SAMPLED = 64  # Places in such an array.
_STATELESS = ("_thread", "threading", "logging", "multiprocessing.synchronize")


def _file_behind(array: Any) -> Any:
    """For an array over a mapped file, a text with its name if it has one."""
    name = getattr(array, "filename", None)
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return isinstance(array, mmap.mmap) and f"file {name}"


def is_image(value: Any) -> bool:
    """Whether it is a PIL image that lies in memory."""
    return type(value) is getattr(sys.modules.get("PIL.Image"), "Image", None)


def own_code(kind: type) -> list[Any]:
    members = (each for base in kind.__mro__ for each in vars(base).values())
    functions = (each for each in members if type(each) is types.FunctionType)
    return [f.__code__ for f in functions if not f.__code__.co_filename.startswith(LIBRARIES)]


class _Digests:
    """The objects whose ids are `listed` count by their class alone."""

    def __init__(self, listed: Collection[int] = ()) -> None:
        self.listed, self.bytes_left = listed, _MOST_BYTES
        self._known: dict[int, tuple[bytes, Any]] = {}

    def checksum(self, array: Any, is_constant: Any = False) -> int:
        if array.nbytes > self.bytes_left or (is_constant and array.size > _SAMPLED):
            places = np.linspace(0, array.size - 1, _SAMPLED).astype(np.int64)
            array = array[np.unravel_index(places, array.shape)] if array.ndim else array
        self.bytes_left -= min(self.bytes_left, array.nbytes)
        return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def of(self, value: Any) -> bytes:
        if id(value) not in self._known:
            pickler = _Hasher(self)
            try:
                pickler.dump(value)
            except Exception:  # It may have changed, for all that we know.
                pickler.hash.update(os.urandom(16))
            self._known[id(value)] = pickler.hash.digest(), value
        return self._known[id(value)][0]


class _Hasher(pickle.Pickler):
    """It goes by attributes where it can, since a pickling hook may close or leave out files."""

    def __init__(self, digests: _Digests) -> None:
        self.hash, self._digests = hashlib.sha256(), digests
        add = self.hash.update

        def add_buffer(buffer: pickle.PickleBuffer) -> None:
            flat = np.frombuffer(buffer.raw(), np.uint8)
            # A library's read-only buffer may hide a mapped file, which is slow to read whole.
            is_constant = not flat.flags.writeable and len(flat) > _SMALL_BYTES
            add(b"%d %d" % (len(flat), digests.checksum(flat, is_constant)))

        sink: Any = types.SimpleNamespace(write=add)
        super().__init__(sink, 5, buffer_callback=add_buffer)
        self.fast = True  # Whether equal strings are one object must make no difference.
        self._seen: dict[int, tuple[int, Any]] = {}

    def _tensor_parts(self, tensor: torch.Tensor) -> Any:
        if not tensor.is_cpu:
            return id(tensor), write_counter(tensor)()
        bare = torch.Tensor.as_subclass(tensor.detach(), torch.Tensor).to_dense()
        edits = write_counter(tensor)() if bare.nbytes > self._digests.bytes_left else 0
        array = bare.unsqueeze(-1).view(torch.uint8)  # NumPy lacks some of the dtypes.
        return str(bare.dtype), tuple(bare.shape), edits, self._digests.checksum(array.numpy())

    def _parts(self, value: Any) -> Any:
        kind: Any = type(value)
        if issubclass(kind, GENERATORS) or kind.__module__ in _STATELESS:
            return None
        if issubclass(kind, torch.Tensor):
            return self._tensor_parts(value)
        if issubclass(kind, np.ndarray):
            if value.dtype.hasobject:
                return value.tolist()
            file = not value.flags.writeable and _file_behind(value)
            return str(value.dtype), value.shape, file, self._digests.checksum(value, file)
        if is_image(value) and self._digests.bytes_left:
            pixels = np.frombuffer(value.tobytes(), np.uint8)
            return value.mode, value.size, value.getpalette(), self._digests.checksum(pixels)
        if kind is types.FunctionType:
            return value.__qualname__, value.__code__, value.__defaults__
        if kind is types.CodeType:
            return value.co_code, value.co_consts, value.co_names
        if issubclass(kind, type):
            return value.__qualname__, own_code(value)
        if issubclass(kind, types.ModuleType):
            return value.__name__
        if issubclass(kind, BaseProxy):
            return value._getvalue()
        if issubclass(kind, os.PathLike):
            return os.fspath(value)
        if issubclass(kind, (*CONTAINERS, tuple)):
            return tuple(dict.items(value) if issubclass(kind, dict) else value)
        if id(value) in self._digests.listed:
            return kind
        if kind.__new__ is object.__new__ and getattr(value, "__dict__", None):
            return kind, vars(value)
        return value.__reduce_ex__(5)[:3]

    def _number(self, value: Any) -> int | None:
        """Of an object that has been hashed already."""
        if known := self._seen.get(id(value)):
            return known[0]
        self._seen[id(value)] = len(self._seen), value
        return None

    def persistent_id(self, value: Any) -> int | None:
        kind = type(value)
        is_shareable = kind in (list, dict, set) or (kind is tuple and len(value) > _SAMPLED)
        return self._number(value) if is_shareable else None

    def reducer_override(self, value: Any) -> Any:
        if value is str:
            return NotImplemented
        if not issubclass(type(value), np.generic) and (number := self._number(value)) is not None:
            return str, (number,)
        try:
            parts = self._parts(value)
        except Exception:  # Such as an open file, which is like no other, in any process.
            parts = os.getpid(), id(value)
        return str, (type(value).__qualname__, parts)


def digest(value: Any) -> bytes:
    return _Digests().of(value)


def digests_of(dataset: Any) -> dict[str, bytes]:
    """By the path of each attribute, global or closure that its code can read."""
    reached = Reachable({"dataset": dataset}, extra_objects=0)
    tables = {id(each.owner) for each in reached.variables}
    things = (each.thing for each in reached.objects)
    digests = _Digests({id(each) for each in things if id(getattr(each, "__dict__", 0)) in tables})
    found = {"dataset": digests.of(dataset)}
    for variables in reached.variables:
        owner = variables.owner
        for name, path in variables.paths.items():
            with suppress(ValueError):  # A closure's variable that has no value yet.
                value = owner.get(name) if isinstance(owner, dict) else getattr(owner, name, None)
                found[path] = found.get(path, b"") + digests.of(value)
    return found


def numbers_of(dataset: Any) -> dict[str, Any]:
    """The attributes and globals that its code can read and that are numbers, by their paths."""
    reached = Reachable({"dataset": dataset}, extra_objects=0)
    tables = (each for each in reached.variables if isinstance(each.owner, dict))
    values = {path: t.owner.get(name) for t in tables for name, path in t.paths.items()}
    return {path: repr(v) for path, v in values.items() if isinstance(v, int | float | np.number)}
