"""Hashes all of a value or nothing. Other hashers leave out what is large or hidden."""

import collections
import copyreg
import functools
import gc
import logging
import mmap
import os
import pathlib
import pickle
import random
import re
import sys
import threading
import types
import weakref
import zlib
from multiprocessing.managers import BaseProxy
from typing import Any

import numpy as np
import torch

from speedtune.common.stand_in import StandIn, innermost
from speedtune.state.digests import Hasher, is_image
from speedtune.state.random_state import is_global
from speedtune.state.reachable import is_users_module, slots_of
from speedtune.state.walk import ARRAYS, CONTAINERS, Found, filled_cells, is_users_code, tables_of
from speedtune.state.watch.memory import Memory

# Estimated seconds. The limit goes by these, so that a busy machine gives the same answer.
_SECONDS_PER_VALUE = 4e-7
_SECONDS_PER_OBJECT = 5e-6
_SECONDS_PER_BYTE = 7e-10

_HEAP_TYPE = 1 << 9  # In a class's flags.
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_CACHED_FUNCTION = type(functools.cache(int))
_CHANNELS = ("multiprocessing.connection", "multiprocessing.queues", "socket")
# Shared or read-only, with an offset and a file's device and inode.
_FILE_MAPPING = re.compile(rb"^(\w+)-(\w+) (?:r-..|...s) (\w+) (\S+ \d+)", re.MULTILINE)


class Incomparable(Exception):
    """Nothing can be said of whether the state has changed. The text continues "..., as"."""


def _base_in_c(kind: type) -> type:
    """The nearest of its classes that may hold fields which Python can't see."""
    return next(
        base
        for base in kind.__mro__
        if not base.__flags__ & _HEAP_TYPE
        or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )


def _owns_memory(array: Any) -> bool:
    if isinstance(array, torch.Tensor):
        return bool(array.untyped_storage().resizable() and not array.is_shared())
    while isinstance(array, np.ndarray) and array.base is not None:
        array = array.base
    return isinstance(array, np.ndarray | bytes | bytearray)


class WholeHasher(Hasher):
    """`add` raises `Incomparable` for what it can't see all of, or once it has taken `seconds`.

    Memory that a fork shares with its parent counts by where it lies, and not by its contents.
    """

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.users_code: dict[object, object] = {}  # The user's functions, and one of each class.
        self._seconds_left = seconds

    def add(self, value: object) -> None:
        try:
            self.dump(value)
        except Incomparable:
            raise
        except Exception as error:
            raise Incomparable(f"the data can't be compared ({error!r:.80})") from None

    def _spend(self, seconds: float) -> None:
        self._seconds_left -= seconds
        if self._seconds_left < 0:
            raise Incomparable("comparing the data would take longer than starting them")

    def persistent_id(self, value: Any) -> object:
        kind = type(value)
        if kind in (str, bytes, bytearray):
            self._spend(_SECONDS_PER_VALUE + 3 * _SECONDS_PER_BYTE * len(value))
        else:
            items = len(value) if kind in (list, tuple, set, frozenset) else 0
            self._spend(_SECONDS_PER_VALUE * (1 + items / 8))
        return super().persistent_id(value)

    def unknown(self, value: object) -> object:
        self._spend(0)
        raise Incomparable(f"the data holds a {type(value).__qualname__}, which can't be compared")

    def parts(self, value: Any) -> Any:
        self._spend(_SECONDS_PER_OBJECT)
        kind: Any = type(value)
        if issubclass(kind, StandIn):
            return innermost(value)
        if issubclass(kind, type):
            return self._class_parts(value)
        if issubclass(kind, types.ModuleType):
            return value.__name__
        if issubclass(kind, ARRAYS):
            return self._array_parts(value)
        if callable(value) and (parts := self._callable_parts(value)) is not None:
            return parts
        if (parts := self._special_parts(value)) is not None:
            return parts
        return self._instance_parts(value)

    def _class_parts(self, kind: type) -> object:
        if not is_users_module(kind.__module__):
            return kind.__module__, kind.__qualname__
        members = [
            (name, member)
            for name, member in vars(kind).items()
            if type(member) is types.FunctionType or not name.startswith(("__", "_abc_"))
        ]
        return kind.__qualname__, kind.__bases__, members

    def _callable_parts(self, value: Any) -> object:
        kind = type(value)
        if kind is types.FunctionType:
            return self._function_parts(value)
        if kind is types.MethodType:
            return value.__func__, value.__self__
        if kind is types.BuiltinFunctionType:
            return value.__qualname__, value.__self__
        if kind is _CACHED_FUNCTION:  # It shows its entries only to the garbage collector.
            return gc.get_referents(value)
        return [value()] if kind is weakref.ref else None

    def _function_parts(self, function: types.FunctionType) -> object:
        name = function.__module__, function.__qualname__
        if is_users_code(function):
            self.users_code[function.__code__] = function
        elif "<" not in function.__qualname__:  # A library has only one of that name.
            return name
        cells = [cell.cell_contents for _, cell in filled_cells(function)]
        defaults = function.__defaults__, function.__kwdefaults__
        return name, function.__code__, defaults, cells, vars(function)

    def _special_parts(self, value: Any) -> object:
        """For objects whose attributes would say too little, or would differ to no effect."""
        kind: Any = type(value)
        if kind is types.CodeType or is_image(value):
            self._spend(
                _SECONDS_PER_BYTE * 4 * value.width * value.height if is_image(value) else 0
            )
            return super().parts(value)
        if is_global(value) or kind in (*_LOCKS, random.SystemRandom, types.MemberDescriptorType):
            return ()  # Each epoch seeds the global generators.
        if kind.__name__ == "_lru_list_elem":
            return ()
        if kind is torch.Generator:
            return value.get_state()
        if kind in (property, staticmethod, classmethod):
            return value.fget if kind is property else value.__func__
        if issubclass(kind, pathlib.PurePath):
            return pathlib.PurePath.__str__(value)
        if issubclass(kind, logging.Logger):
            return value.name, value.getEffectiveLevel()
        if issubclass(kind, BaseProxy):  # What it stands for is the same for every process.
            return repr(vars(value)["_token"])
        if kind.__module__ in ("multiprocessing.synchronize", "_multiprocessing"):
            return id(value)
        if kind.__module__ in _CHANNELS:
            self.unknown(value)
        if issubclass(kind, threading.local):
            return [vars(value)]
        if kind in (types.MappingProxyType, type(os.environ)):
            return [dict(value)]
        return None

    def _instance_parts(self, value: Any) -> object:
        kind: Any = type(value)
        if is_users_module(kind.__module__):
            self.users_code.setdefault(kind, value)
        base: Any = _base_in_c(kind)
        # Reading a DataFrame fills caches among its attributes, which its pickles leave out.
        if kind.__module__.startswith("pandas"):
            return self._pickled_parts(value)
        slots = [getattr(value, name, None) for name in slots_of(kind)]
        attributes = kind, tables_of(value)[:1], slots
        if base is object:
            return attributes
        if issubclass(base, dict):
            ordered = base if base is collections.OrderedDict else dict
            return attributes, list(ordered.items(value))
        if issubclass(base, (*CONTAINERS, tuple, frozenset)):
            return attributes, list(base.__iter__(value))
        return attributes, self._pickled_parts(value)

    def _pickled_parts(self, value: Any) -> object:
        reduce = copyreg.dispatch_table.get(type(value))
        parts: Any = reduce(value) if reduce else value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if isinstance(parts, str):
            return parts
        return parts[:3], [list(items or ()) for items in parts[3:5]]

    def _array_parts(self, array: Any) -> object:
        if isinstance(array, torch.Tensor):
            if not array.is_cpu or array.layout != torch.strided or array.is_quantized:
                self.unknown(array)
            form = str(array.dtype), tuple(array.shape), array.stride(), array.requires_grad
            return form, vars(array), self._memory_parts(array)
        if isinstance(array, np.ndarray):
            contents = array.tolist() if array.dtype.hasobject else self._memory_parts(array)
            return repr(array.dtype), array.shape, array.strides, tables_of(array), contents
        return isinstance(array, mmap.mmap) and array.tell(), self._memory_parts(array)

    def buffer_parts(self, flat: np.ndarray) -> object:
        return self._memory_parts(flat)

    def _memory_parts(self, array: Any) -> object:
        memory = Memory(Found("", array, users=True))
        address, size = memory.place()
        if size and not _owns_memory(array):
            for start, end, offset, file in self._file_mappings:
                if start <= address < end:
                    if file.endswith(b" 0"):  # The system does not say which memory it is.
                        self.unknown(array)
                    return file, offset + address - start, size
        self._spend(_SECONDS_PER_BYTE * size)
        return zlib.crc32(memory.view()), size

    @functools.cached_property
    def _file_mappings(self) -> list[tuple[int, int, int, bytes]]:
        if sys.platform != "linux":
            raise OSError("Only Linux tells which memory is shared.")
        rows = _FILE_MAPPING.findall(pathlib.Path("/proc/self/maps").read_bytes())
        return [(int(start, 16), int(end, 16), int(at, 16), file) for start, end, at, file in rows]
