"""A digest of all that an object's behaviour comes from: its data, code and the files it names."""

import functools
import hashlib
import io
import os
import re
import stat
import sys
import threading
import time
import types
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from speedtune.common.cache import cache_folder
from speedtune.common.identity import LIBRARIES

_PLAIN = {int, float, complex, bool, type(None), type(...)}
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_URL = re.compile(r"[\w+.:-]+://\S+")
_LONGEST_PATH = 1024
_CHUNK = 2**20


class _CannotTell(Exception):
    """Something might change unseen."""


def _library(module: str | None) -> str | None:
    """The name and version of an installed package, or None for the user's own code."""
    name = str(module).partition(".")[0]
    about = vars(sys.modules[name]) if name in sys.modules else {}
    place = about.get("__file__") or next(iter(about.get("__path__", ())), "")
    is_installed = place.startswith(LIBRARIES) if place else name in sys.stdlib_module_names
    # A launcher or a debugger may be the file of `__main__`, where the user's code runs too.
    return f"{name} {about.get('__version__')}" if is_installed and name != "__main__" else None


def _names(code: types.CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*map(_names, inner))


def _used(value: Any, names: set[str], depth: int = 3) -> Any:
    """Of a module of the user's, only what goes by one of `names`."""
    if not (depth and type(value) is types.ModuleType) or _library(value.__name__):
        return value
    found = sorted(names & vars(value).keys())
    return {name: _used(vars(value)[name], names, depth - 1) for name in found}


def _function_parts(function: types.FunctionType) -> Iterator[Any]:
    code, names = function.__code__, _names(function.__code__)
    for cell in function.__closure__ or ():
        yield None if cell == types.CellType() else _used(cell.cell_contents, names)
    if code.co_filename.startswith(LIBRARIES):
        yield _library(function.__module__), function.__qualname__, code.co_code
        return
    yield code, function.__defaults__, function.__kwdefaults__, vars(function)
    scope = function.__globals__
    yield {name: _used(scope[name], names) for name in sorted(names & scope.keys())}


def _class_parts(kind: type) -> Iterator[Any]:
    yield kind.__qualname__, (library := _library(kind.__module__))
    if not library:
        yield kind.__bases__
        for name, value in list(vars(kind).items()):
            is_bookkeeping = name.startswith(("__", "_abc_")) and not callable(value)
            is_bookkeeping |= name == "__annotate_func__"  # Python 3.14's lazy annotations.
            if not is_bookkeeping and not isinstance(value, _DESCRIPTORS):
                yield value


class _Contents:
    def __init__(self, deadline: float, most_files: int) -> None:
        self.hash, self._deadline, self._files_left = hashlib.sha256(), deadline, most_files
        self._seen: dict[int, tuple[int, Any]] = {}  # Keeps each alive, so that no id is reused.
        self._folders: set[tuple[int, int]] = set()
        with suppress(OSError):  # Writing a scan must not count as an edit.
            status = os.stat(cache_folder())
            self._folders.add((status.st_dev, status.st_ino))

    def _write(self, data: str | bytes) -> None:
        if time.monotonic() > self._deadline:
            raise _CannotTell
        data = data.encode(errors="surrogatepass") if isinstance(data, str) else data
        self.hash.update(b"%d:" % len(data))
        self.hash.update(data)

    def _stamp(self, status: os.stat_result) -> None:
        self._write(f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")

    def _path(self, path: str) -> bool:
        """Adds a file, or every file under a folder. Gives whether there is one."""
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            return False
        if stat.S_ISREG(status.st_mode):
            self._stamp(status)
        elif stat.S_ISDIR(status.st_mode) and (status.st_dev, status.st_ino) not in self._folders:
            self._folders.add((status.st_dev, status.st_ino))
            names = sorted(set(os.listdir(path)) - {"__pycache__", ".git"})
            self._files_left -= len(names)
            if self._files_left < 0:
                raise _CannotTell
            for name in names:
                self._write(name)
                self._path(os.path.join(path, name))
        return True

    def _text(self, text: str) -> None:
        """Any text may be a path, or the start or pattern of some, such as `data/part-{}.txt`."""
        self._write(text)
        if len(text) > _LONGEST_PATH or not text.strip("./\\"):
            return
        if _URL.fullmatch(text):
            raise _CannotTell
        path = os.path.expanduser(text)
        if not self._path(path):
            folder = os.path.dirname(re.split(r"[{*?%]", path, maxsplit=1)[0])
            if folder.strip("/\\"):
                self._path(folder)

    def _array(self, array: Any) -> None:
        self._write(f"{array.shape} {array.dtype.descr}")
        if isinstance(array, np.memmap) and array.mode == "r" and array.filename:
            whole: Any = array
            while isinstance(whole.base, np.ndarray):
                whole = whole.base
            start = array.ctypes.data - whole.ctypes.data + array.offset
            self.add((array.filename, start, array.strides))
        elif array.dtype.kind in "OSTUV":
            self.add(array.tolist())
        elif array.size <= _CHUNK:
            self._write(array.tobytes())
        else:
            flags: Any = ["external_loop", "buffered"]
            chunks: Any = np.nditer(array, flags, buffersize=_CHUNK, order="C")
            for chunk in chunks:
                self._write(chunk.tobytes())

    def _parts(self, thing: Any) -> Iterable[Any]:
        """What `thing` is made of. Apart from code and files, that is what pickle would store."""
        kind: Any = type(thing)
        if kind in (list, tuple):
            return [repr(thing).encode()] if set(map(type, thing)) <= _PLAIN else thing
        if kind is dict:
            return (part for pair in thing.items() for part in pair)
        if kind in (set, frozenset):
            return sorted(thing, key=repr)
        if kind is types.FunctionType:
            return _function_parts(thing)
        if kind is types.CodeType:
            return thing.co_code, " ".join(thing.co_names).encode(), thing.co_consts
        if kind in (types.MethodType, staticmethod, classmethod):
            return thing.__func__, getattr(thing, "__self__", None)
        if kind is property:
            return [thing.fget]
        if kind is functools.cached_property:
            return [thing.func]
        if kind is functools._lru_cache_wrapper:
            return [thing.__wrapped__]
        if kind in _LOCKS:
            return ()
        if issubclass(kind, type):
            return _class_parts(thing)
        if issubclass(kind, types.ModuleType) and (library := _library(thing.__name__)):
            return library, thing.__name__.encode()
        if issubclass(kind, torch.Tensor):
            tensor = thing.detach().cpu()
            return [(tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()]
        if issubclass(kind, os.PathLike):
            return [os.path.abspath(thing)]
        if kind in (io.FileIO, io.BufferedReader, io.BufferedRandom, io.TextIOWrapper):
            if thing.readable():
                self._stamp(os.fstat(thing.fileno()))
            return [thing.name]
        is_column = kind.__module__.startswith("pyarrow") and hasattr(thing, "to_pylist")
        if is_column and "string" in str(getattr(thing, "type", "")):
            return [thing.to_pylist()]  # Its buffers would hide a column of paths.
        has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
        if kind.__new__ is object.__new__ and not has_slots and not _library(kind.__module__):
            # Not by its __getstate__, which may close or leave out what it reads from.
            values = vars(thing).values()
            here = [os.path.abspath(v) for v in values if type(v) is str and v in (".", "./", "..")]
            return kind, vars(thing), here
        reduced = thing.__reduce_ex__(4)
        return [reduced.encode()] if isinstance(reduced, str) else self._pickled(*reduced)

    def _pickled(self, make: Any, arguments: Any, state: Any = None, *items: Any) -> Iterator[Any]:
        yield from (make, arguments, state)
        for each in items[:2]:
            yield from each or ()

    def add(self, thing: Any) -> None:
        kind = type(thing)
        self._write(kind.__name__)
        if kind in _PLAIN:
            self._write(repr(thing))
        elif kind is str:
            self._text(thing)
        elif kind in (bytes, bytearray):
            self._write(thing)
        elif id(thing) in self._seen:
            self._write(f"as {self._seen[id(thing)][0]}")
        elif kind in (np.ndarray, np.memmap):
            self._array(thing)
        else:
            if kind is not tuple:  # Whether equal tuples are one object varies between runs.
                self._seen[id(thing)] = len(self._seen), thing
            for part in self._parts(thing):
                self.add(part)
            self._write("end")


def contents(thing: Any, seconds: float, most_files: int) -> str | None:
    """None if that takes over `seconds`, if its folders hold over `most_files`, or if it holds
    what may change unseen: a URL, a connection, or anything else that can't be pickled."""
    found = _Contents(time.monotonic() + seconds, most_files)
    try:
        found.add(thing)
    except Exception:  # Pickling hooks raise errors of every kind.
        return None
    return found.hash.hexdigest()
