"""Lists the state that a dataset, collate function or sampler can read. It runs none of their code.

In the user's own objects only the attributes that their code names are followed. Otherwise a
collate method would seem to read the whole model that it belongs to.
"""

import argparse
import array
import collections
import ctypes
import functools
import gc
import io
import itertools
import logging
import math
import pathlib
import sys
import time
import types
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from speedtune._compat.torch_state import attribute_tables
from speedtune.common.identity import LIBRARIES
from speedtune.state.bytecode import mentions

SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic, range)
CONTAINERS = (dict, list, set, collections.deque)
BUFFERS = (bytearray, array.array, ctypes.Array, ctypes.c_int.__mro__[1])
_OPAQUE = (
    *(*SCALARS, pathlib.PurePath, logging.Logger, logging.Handler, io.IOBase),
    *(types.CodeType, types.FrameType),
)
_CODELESS = (argparse.Namespace, types.SimpleNamespace)
_PROTOCOLS = frozenset(
    f"__{name}__"
    for name in ("call", "getitem", "getitems", "iter", "next", "len", "contains", "enter", "exit")
)
# By a class's module: an attribute that it holds, but whose contents it never reads.
_UNREAD = {"transformers.data.data_collator": "model"}
_MOST_OBJECTS = 4096
_SHORT = 64  # A longer container's items are followed a few at a time, while time allows.
_FEW = 8


def _is_users(module_name: Any) -> bool:
    if module_name == "__main__" or module_name not in sys.modules:
        return True
    home = getattr(sys.modules[module_name], "__dict__", {}).get("__file__")
    return bool(home) and not str(home).startswith(LIBRARIES)


def _is_users_code(function: types.FunctionType) -> bool:
    return not function.__code__.co_filename.startswith(LIBRARIES)


def _function_in(member: Any) -> types.FunctionType | None:
    """The function behind a method, a property and the like."""
    for name in ("fget", "__func__", "func"):
        if type(member) in (property, staticmethod, classmethod, functools.cached_property):
            member = getattr(member, name, member)
    return member if type(member) is types.FunctionType else None


def _is_large(value: Any) -> bool:
    if issubclass(type(value), np.ndarray | torch.Tensor):
        return bool(np.prod(value.shape) > 1024)
    return issubclass(type(value), CONTAINERS) and len(value) > 1024


def _is_unread(thing: Any, name: str) -> bool:
    return any(_UNREAD.get(each.__module__) == name for each in type(thing).__mro__)


def _pairs(container: Any, base: Any, count: int) -> Iterator[tuple[Any, Any]]:
    """Keys and items. A long sequence's come in an order that covers it evenly from the start."""
    if count > _SHORT and base in (list, tuple):
        step = next(n for n in itertools.count(int(0.618 * count)) if math.gcd(n, count) == 1)
        places = (at * step % count for at in range(min(count, _MOST_OBJECTS)))
        return ((at, base.__getitem__(container, at)) for at in places)
    pairs = dict.items(container) if base is dict else enumerate(base.__iter__(container))
    return iter(list(itertools.islice(pairs, _MOST_OBJECTS)))  # A thread may be adding to it.


@dataclass
class Variables:
    """Names in `owner`: a dict, or else a class, a closure's cell or an object with slots."""

    paths: dict[str, str]  # By name.
    owner: Any
    users: bool
    preset: set[str] = field(default_factory=set)  # Names that its class has a number for.


@dataclass(frozen=True)
class Found:
    """`users` tells the user's own state from what a library keeps inside its objects."""

    path: str
    thing: Any
    users: bool


@dataclass
class _Object:
    """One of the user's, whose attributes are followed as their names turn up."""

    path: str
    thing: Any
    whole: bool = False
    names: set[str] = field(default_factory=set)  # Those that only its inherited code uses.
    done: set[str] = field(default_factory=set)


class Reachable:
    """`objects` and `variables` are what can be reached from `roots`, nearest first.

    `names` are those that the user's code among them mentions. `seconds` limits only how many of a
    long container's items are followed.
    """

    def __init__(
        self, roots: Mapping[str, Any], skip: Iterable[Any] = (), seconds: float = 0.01
    ) -> None:
        self._deadline = time.perf_counter() + seconds
        self.objects: list[Found] = []
        self._variables: dict[tuple[int, bool], Variables] = {}
        self._seen = {id(each): each for each in skip}
        self._users: dict[int, _Object] = {}
        self._names: set[str] = set()
        self._computes_names, self._own_names, self._opened_at = False, 0, (0, 0, False)
        self._queue = collections.deque((path, each, True, False) for path, each in roots.items())
        self._later = collections.deque[Iterator[tuple[str, Any, bool, bool]]]()
        while len(self._seen) < _MOST_OBJECTS and (self._queue or self._refill()):
            with suppress(Exception):  # What can't be looked at is left out.
                self._visit(*self._queue.popleft())

    @property
    def variables(self) -> list[Variables]:
        return list(self._variables.values())

    @property
    def names(self) -> set[str]:
        return self._names

    def iterator(self) -> str | None:
        """The path of a running iterator, whose position can't be seen from outside."""
        running = (each for each in self.objects if hasattr(type(each.thing), "__next__"))
        hidden = (each for each in running if id(each.thing) not in self._users)
        return next((each.path for each in hidden if each.users), None)

    def _refill(self) -> bool:
        while not self._queue and self._opened_at != (known := self._known_names()):
            self._opened_at = known
            for each in list(self._users.values()):
                with suppress(Exception):
                    self._open(each)
        while not self._queue and self._later and time.perf_counter() < self._deadline:
            items = self._later.popleft()
            with suppress(Exception):
                self._queue.extend(itertools.islice(items, _FEW))
                self._later.extend([items] if self._queue else [])
        return bool(self._queue)

    def _known_names(self) -> tuple[int, int, bool]:
        return len(self._names), self._own_names, self._computes_names

    def _follow(self, path: str, owner: Any, name: str, users: bool, whole: bool = False) -> None:
        group = self._variables.setdefault((id(owner), users), Variables({}, owner, users))
        group.paths.setdefault(name, path)
        value = owner.get(name) if isinstance(owner, dict) else getattr(owner, name, None)
        if not issubclass(type(value), _OPAQUE):
            self._queue.append((path, value, users, whole))

    def _visit(self, path: str, thing: Any, users: bool, whole: bool) -> None:
        kind = type(thing)
        if id(thing) in self._seen or issubclass(kind, _OPAQUE):
            return
        self._seen[id(thing)] = thing
        if kind is types.FunctionType:
            return self._function(path, thing)
        if kind is types.MethodType:
            return self._method(path, thing, users)
        if issubclass(kind, types.ModuleType | type):
            if _is_users(thing.__module__ if issubclass(kind, type) else thing.__name__):
                self._users[id(thing)] = _Object(path, thing, names={"__init__", "__new__"})
                self._own_names += 1
            return None
        self.objects.append(Found(path, thing, users))
        if issubclass(kind, (torch.Tensor, np.ndarray, *BUFFERS)):
            return None
        if issubclass(kind, (*CONTAINERS, tuple)):
            self._items(path, thing, users, whole)
        if kind in _CODELESS or _is_users(kind.__module__):
            found = self._users.setdefault(id(thing), _Object(path, thing))
            found.whole |= whole
            found.names |= _PROTOCOLS
            self._open(found)
        elif kind not in (*CONTAINERS, tuple, collections.OrderedDict):
            self._library_object(path, thing)
        return None

    def _items(self, path: str, container: Any, users: bool, whole: bool) -> None:
        base: Any = next(k for k in (*CONTAINERS, tuple) if issubclass(type(container), k))
        length = base.__len__(container)
        rest = _pairs(container, base, length)

        def take(count: int) -> Iterator[tuple[str, Any, bool, bool]]:
            for key, item in itertools.islice(rest, count):
                is_flat = type(item) is tuple and all(type(v) in SCALARS for v in item[:_SHORT])
                if not is_flat and not issubclass(type(item), _OPAQUE):
                    yield f"{path}[{key!r:.30}]", item, users, whole

        if first := list(take(_SHORT)):
            self._queue.extend(first if length <= _SHORT else first[:_FEW])
            if length > _SHORT:
                self._later.append(itertools.chain(first[_FEW:], take(_MOST_OBJECTS)))

    def _function(self, path: str, function: types.FunctionType) -> None:
        code, users = function.__code__, _is_users_code(function)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It is empty.
                self._follow(name if users else path, cell, "cell_contents", users)
        if users:
            read = mentions(code)
            self._names |= read.names
            self._computes_names |= read.computes_names
            for name in read.globals:
                self._follow(name, function.__globals__, name, True)
            self._queue.extend((name, sys.modules.get(name), True, False) for name in read.imports)
            defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
            self._queue.extend((f"a default of {path}", each, True, False) for each in defaults)

    def _method(self, path: str, method: types.MethodType, users: bool) -> None:
        owner, function = method.__self__, _function_in(method.__func__)
        if function and _is_users(type(owner).__module__):
            found = self._users.setdefault(id(owner), _Object(f"{path}.__self__", owner))
            self._enter(found, function)
            self._own_names += 1
        else:
            self._queue.extend((path, each, users, False) for each in (owner, method.__func__))

    def _enter(self, found: _Object, method: types.FunctionType) -> None:
        read, before = mentions(method.__code__), len(found.names)
        if not _is_users_code(method):
            found.names |= read.names
        elif read.passes_self:
            found.names |= _PROTOCOLS
        self._own_names += len(found.names) - before
        self._queue.append((f"{found.path}.{method.__name__}", method, True, False))

    def _open(self, found: _Object) -> None:
        thing = found.thing
        classes = (thing if isinstance(thing, type) else type(thing)).__mro__[:-1]
        tables = _tables(thing)
        slots = _slots(thing)
        held = {*slots, *(name for table in tables for name in table)}
        wanted = self._names | found.names
        if any("__getattr__" in vars(each) and _is_users(each.__module__) for each in classes):
            wanted.add("__getattr__")
        is_object = not issubclass(type(thing), types.ModuleType | type)
        if is_object and (found.whole or self._computes_names):
            members = (
                name for each in classes if _is_users(each.__module__) for name in vars(each)
            )
            wanted |= {name for name in (*held, *members) if not name.startswith("__")}
        if is_object and any(_is_large(t[name]) for t in tables for name in wanted & t.keys()):
            # A write to one row is hard to see, but it tends to move a position kept nearby.
            wanted |= {name for t in tables for name, v in t.items() if type(v) in (int, float)}
        fresh = wanted - found.done
        found.done |= fresh
        for name in sorted(fresh & held.union(*map(vars, classes))):
            path, users = f"{found.path}.{name}", name in self._names or name not in found.names
            if not users and _is_unread(thing, name):
                continue
            for each in (each for each in classes if name in vars(each)):
                if method := _function_in(vars(each)[name]):
                    self._enter(found, method)
                elif _is_users(each.__module__) and name not in slots:
                    self._class_attribute(path, each, name)
            owners = [table for table in tables if name in table] or tables[:1]
            for owner in [thing] if name in slots else owners:
                self._follow(path, owner, name, users)
                if any(type(vars(each).get(name)) in (int, float) for each in classes):
                    self._variables[id(owner), users].preset.add(name)
        if tables and is_object and self._names & {"getattr", "hasattr"}:  # It may be set later.
            for name in filter(str.isidentifier, sorted((wanted & self._names) - held)):
                self._follow(f"{found.path}.{name}", tables[0], name, True)

    def _class_attribute(self, path: str, kind: type, name: str) -> None:
        if hasattr(type(member := vars(kind)[name]), "__get__"):  # Reading it would run it.
            self._queue.append((path, member, False, False))
        else:
            self._follow(path, kind, name, True)

    def _library_object(self, path: str, thing: Any) -> None:
        # torch's containers only call what they hold. Other libraries may use any part of it.
        whole = not type(thing).__module__.startswith(("torch", "functools", "builtins"))
        tables, slots = _tables(thing)[:1], _slots(thing)
        for table in tables:
            for name, value in list(table.items()):
                is_setting = isinstance(thing, Dataset) and type(value) in SCALARS
                # A module has a dozen dicts of hooks, all empty.
                if "_hooks" not in name and not _is_unread(thing, name):
                    self._follow(f"{path}.{name}", table, name, is_setting, whole)
        for name in slots:
            self._follow(f"{path}.{name}", thing, name, type(thing) is functools.partial, whole)
        if not (tables or slots or hasattr(type(thing), "__next__")):  # It is written in C.
            self._queue.extend((path, each, False, whole) for each in gc.get_referents(thing)[:16])


def _tables(thing: Any) -> list[dict[str, Any]]:
    """The dicts that hold an object's attributes. Not by getattr, which may run the user's code."""
    with suppress(AttributeError):
        if isinstance(own := object.__getattribute__(thing, "__dict__"), dict):
            return [own, *attribute_tables(thing)]
    return []


def _slots(thing: Any) -> list[str]:
    kind: Any = type(thing)
    return [] if issubclass(kind, type | types.ModuleType) else _slots_of(kind)


@functools.lru_cache(1024)
def _slots_of(kind: Any) -> list[str]:
    members = (each for base in kind.__mro__ for each in vars(base).items())
    slots = (name for name, member in members if type(member) is types.MemberDescriptorType)
    return [name for name in slots if not name.startswith("__")]
