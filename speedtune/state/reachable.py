"""Lists the state that a dataset, collate function or sampler can read. It runs none of their code.

In the user's own objects only the attributes that their code names are followed. Otherwise a
collate method would seem to read the whole model that it belongs to.
"""

import argparse
import collections
import functools
import gc
import io
import logging
import math
import operator
import os
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from speedtune.common.code_usage import function_in
from speedtune.common.identity import LIBRARIES
from speedtune.state.bytecode import mentions
from speedtune.state.walk import (
    ARRAYS,
    CONTAINERS,
    EXTRA_OBJECTS,
    IGNORED,
    SCALARS,
    Found,
    Visit,
    Walk,
    filled_cells,
    is_users_code,
    tables_of,
)

logger = logging.getLogger(__name__)

_CODELESS = (argparse.Namespace, types.SimpleNamespace)  # Only the user's code reads these.
_PROTOCOLS = frozenset(
    f"__{name}__"
    for name in ("call", "getitem", "getitems", "iter", "next", "len", "contains", "enter", "exit")
)
# By a class's module: an attribute that it holds, but whose contents it never reads.
_UNREAD = {"transformers.data.data_collator": "model"}
# pandas lists the views of a block in the first, and a manager's proxy connects in the second.
_CHANGED_BY_READS = ("BlockValuesRefs", "ForkAwareLocal")
_MOST_PARTS_IN_C = 16  # Of one object.
_MOST_OBJECTS = 4096
_OBJECTS_PER_ROOT = 256  # Many roots raise that limit.
_LARGE = 1024  # Elements or items.


@dataclass
class Variables:
    """Names in `owner`: a dict, or else a class, a closure's cell or an object with slots."""

    paths: dict[str, str]  # By name.
    owner: Any
    users: bool
    preset: set[str] = field(default_factory=set)  # Names that its class has a number for.

    def getter(self, name: str) -> Callable[[], Any]:
        if isinstance(self.owner, dict):
            return functools.partial(self.owner.get, name)
        return functools.partial(getattr, self.owner, name, None)

    def value(self, name: str) -> Any:
        """None if the variable has no value."""
        try:
            return self.getter(name)()
        except ValueError:  # A closure's variable has been deleted.
            return None


@dataclass
class _UsersObject:
    """An object, class or module of the user's. Its attributes are followed as names turn up."""

    path: str
    thing: Any
    whole: bool = False  # Whether a library holds it, and so may use any of its attributes.
    own_names: set[str] = field(default_factory=set)  # Those that only its inherited code uses.
    followed: set[str] = field(default_factory=set)

    @property
    def is_instance(self) -> bool:
        return not issubclass(type(self.thing), types.ModuleType | type)

    @property
    def classes(self) -> tuple[type, ...]:
        """Those in which its attributes are looked up, without `object`."""
        kind = self.thing if issubclass(type(self.thing), type) else type(self.thing)
        return tuple(kind.__mro__[:-1])


class Reachable(Walk):
    """`objects` and `variables` are what can be reached from `roots`, nearest first.

    `names` are those that the user's code among them mentions, and `counted_names` those that it
    counts up. `extra_objects` limits how far the items of long containers are followed.
    """

    ignored = (*IGNORED, io.IOBase, type(os.environ))

    def __init__(
        self,
        roots: Mapping[str, object],
        skip: Iterable[object] = (),
        *,
        extra_objects: int = EXTRA_OBJECTS,
    ) -> None:
        super().__init__(skip)
        self.names: set[str] = set()
        self.counted_names: set[str] = set()
        self._variables: dict[tuple[int, bool], Variables] = {}
        self._users_objects: dict[int, _UsersObject] = {}
        self._computes_names = False  # Whether the user's code reads attributes it does not name.
        self._has_new_names = False  # Since the user's objects were last opened.
        most_objects = max(_MOST_OBJECTS, _OBJECTS_PER_ROOT * len(roots))
        self._run(roots, most_objects=most_objects, extra_objects=extra_objects)
        if self._computes_names or any(each.whole for each in self._users_objects.values()):
            self.counted_names.clear()  # Methods that only the loop calls are among the code too.

    @property
    def variables(self) -> list[Variables]:
        return list(self._variables.values())

    def iterator(self) -> str | None:
        """The path of a running iterator, whose position can't be seen from outside."""
        for found in self.objects:
            is_running = hasattr(type(found.thing), "__next__")
            if is_running and found.users and id(found.thing) not in self._users_objects:
                return found.path
        return None

    def _queue_more(self) -> None:
        """A name that turned up late may be an attribute of an object that was visited early."""
        while self._has_new_names and not self._queue:
            self._has_new_names = False
            for each in list(self._users_objects.values()):
                try:
                    self._open(each)
                except Exception as error:
                    logger.debug("%s can't be looked into: %r", each.path, error)

    def _add_names(self, known: set[str], names: frozenset[str]) -> None:
        if not names <= known:
            known |= names
            self._has_new_names = True

    def _visit(self, visit: Visit) -> None:
        path = visit.path
        thing = visit.thing
        kind = type(thing)
        if kind is types.FunctionType:
            self._visit_function(path, thing)
        elif kind is types.MethodType:
            self._visit_method(visit)
        elif kind in weakref.ProxyTypes or kind is weakref.ref:
            if visit.users:
                self._queue.append(visit._replace(thing=_target_of(thing), get=None))
        elif kind is operator.attrgetter:
            self._add_names(self.names, frozenset(".".join(thing.__reduce__()[1]).split(".")))
        elif issubclass(kind, types.ModuleType | type):
            if is_users_module(thing.__module__ if issubclass(kind, type) else thing.__name__):
                constructors = {"__init__", "__new__"}
                self._users_objects[id(thing)] = _UsersObject(path, thing, own_names=constructors)
                self._has_new_names = True
        else:
            self.objects.append(visit.found())
            if not issubclass(kind, ARRAYS):
                self._visit_instance(visit)
            elif issubclass(kind, np.ndarray) and thing.dtype == object:
                step = thing.size // _MOST_OBJECTS + 1  # An even spread of a long one.
                item_at = functools.partial(_item_of, self.objects[-1], step)
                self._queue_items(visit._replace(thing=list(thing.flat[::step])), item_at=item_at)

    def _visit_instance(self, visit: Visit) -> None:
        path = visit.path
        thing = visit.thing
        kind = type(thing)
        if issubclass(kind, (*CONTAINERS, tuple)):
            self._queue_items(visit)
        if kind in (*CONTAINERS, tuple, collections.OrderedDict):
            return
        if kind in _CODELESS or is_users_module(kind.__module__):
            users_object = self._users_objects.setdefault(id(thing), _UsersObject(path, thing))
            users_object.whole |= visit.whole
            users_object.own_names |= _PROTOCOLS
            self._open(users_object)
        else:
            self._open_library_object(path, thing)

    def _visit_function(self, path: str, function: types.FunctionType) -> None:
        users = is_users_code(function)
        for name, cell in filled_cells(function):
            self._follow(name if users else path, cell, "cell_contents", users=users)
        if not users:
            return
        mentioned = mentions(function.__code__)
        self._add_names(self.names, mentioned.names)
        self.counted_names |= mentioned.counted
        if mentioned.computes_names and not self._computes_names:
            self._computes_names = self._has_new_names = True
        for name in mentioned.globals:
            self._follow(name, function.__globals__, name, users=True)
        self._queue.extend(Visit(name, sys.modules.get(name)) for name in mentioned.imports)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self._queue.extend(Visit(f"a default of {path}", each) for each in defaults)

    def _visit_method(self, visit: Visit) -> None:
        owner = visit.thing.__self__
        function = function_in(visit.thing.__func__)
        if function and is_users_module(type(owner).__module__):
            new = _UsersObject(f"{visit.path}.__self__", owner)
            self._enter(self._users_objects.setdefault(id(owner), new), function)
            self._has_new_names = True
        else:
            self._queue.append(Visit(visit.path, owner, visit.users))
            self._queue.append(Visit(visit.path, visit.thing.__func__, visit.users))

    def _enter(self, users_object: _UsersObject, method: types.FunctionType) -> None:
        """Notes that `method` may be called on the object."""
        mentioned = mentions(method.__code__)
        if not is_users_code(method):
            self._add_names(users_object.own_names, mentioned.names)
        elif mentioned.passes_self:
            self._add_names(users_object.own_names, _PROTOCOLS)
        self._queue.append(Visit(f"{users_object.path}.{method.__name__}", method))

    def _follow(
        self, path: str, owner: object, name: str, *, users: bool, whole: bool = False
    ) -> Variables:
        """Lists one variable of `owner`, and queues its value. Returns the variable's group."""
        group = self._variables.setdefault((id(owner), users), Variables({}, owner, users))
        group.paths.setdefault(name, path)
        if not self._is_ignored(value := group.value(name)):
            self._queue.append(Visit(path, value, users, whole, group.getter(name)))
        return group

    def _wanted_names(self, users_object: _UsersObject, held: set[str]) -> set[str]:
        """The attributes that code may read. `held` are those that the object itself has."""
        users_classes = [each for each in users_object.classes if is_users_module(each.__module__)]
        members = {name for each in users_classes for name in vars(each)}
        wanted = self.names | users_object.own_names | (members & {"__getattr__"})
        if not users_object.is_instance:
            return wanted
        if users_object.whole or self._computes_names:
            wanted |= {name for name in held | members if not name.startswith(("__", "_abc_"))}
        attributes = [each for table in tables_of(users_object.thing) for each in table.items()]
        if any(name in wanted and _is_large(value) for name, value in attributes):
            # A write to one row is hard to see, but it tends to move a position kept nearby.
            wanted |= {name for name, value in attributes if type(value) in (int, float)}
        return wanted

    def _open(self, users_object: _UsersObject) -> None:
        """Follows the wanted attributes that it has not followed yet."""
        tables = tables_of(users_object.thing)
        held = set(_slots(users_object.thing)).union(*tables)
        wanted = self._wanted_names(users_object, held)
        fresh = wanted - users_object.followed
        users_object.followed |= fresh
        for name in sorted(fresh & held.union(*map(vars, users_object.classes))):
            self._follow_attribute(users_object, name)
        if tables and users_object.is_instance and self.names & {"getattr", "hasattr"}:
            # The code may ask for an attribute that is only set later.
            for name in filter(str.isidentifier, sorted(self.names - held)):
                self._follow(f"{users_object.path}.{name}", tables[0], name, users=True)

    def _follow_attribute(self, users_object: _UsersObject, name: str) -> None:
        thing = users_object.thing
        path = f"{users_object.path}.{name}"
        users = name in self.names or name not in users_object.own_names
        if not users and _is_unread(thing, name):
            return
        is_slot = name in _slots(thing)
        members = [(each, vars(each)[name]) for each in users_object.classes if name in vars(each)]
        for kind, member in members:
            if method := function_in(member):
                self._enter(users_object, method)
            elif is_slot or not is_users_module(kind.__module__):
                continue
            elif hasattr(type(member), "__get__"):  # Reading it would run it.
                self._queue.append(Visit(path, member, users=False))
            else:
                self._follow(path, kind, name, users=True)
        tables = tables_of(thing)
        owners = [thing] if is_slot else [each for each in tables if name in each] or tables[:1]
        for owner in owners:
            group = self._follow(path, owner, name, users=users)
            if any(type(member) in (int, float) for _, member in members):
                group.preset.add(name)

    def _open_library_object(self, path: str, thing: object) -> None:
        kind = type(thing)
        # torch's containers only call what they hold. Other libraries may use any part of it.
        whole = not kind.__module__.startswith(("torch", "functools", "builtins"))
        tables = tables_of(thing)[:1]
        for table in tables:
            for name, value in list(table.items()):
                is_setting = issubclass(kind, Dataset) and type(value) in SCALARS
                # A module has a dozen dicts of hooks, all empty.
                if "_hooks" not in name and not _is_unread(thing, name):
                    self._follow(f"{path}.{name}", table, name, users=is_setting, whole=whole)
        slots = _slots(thing)
        for name in slots:
            users = kind is functools.partial
            self._follow(f"{path}.{name}", thing, name, users=users, whole=whole)
        for part in parts_in_c(thing):
            self._queue.append(Visit(path, part, users=False, whole=whole))


def parts_in_c(thing: object) -> list[object]:
    """What an object holds in fields that are written in C, as a DataFrame's columns are held."""
    kind = type(thing)
    is_container = hasattr(kind, "__next__") or issubclass(kind, (*CONTAINERS, tuple))
    if is_container or kind.__name__ in _CHANGED_BY_READS:
        return []
    tables = tables_of(thing)[:1]
    in_python = [kind, *tables, *(value for table in tables for value in table.values())]
    in_python += [getattr(thing, name, None) for name in _slots(thing)]
    known = set(map(id, in_python))
    return [each for each in gc.get_referents(thing) if id(each) not in known][:_MOST_PARTS_IN_C]


def _target_of(weak: Any) -> object:
    return weak() if type(weak) is weakref.ref else weak.__repr__.__self__


def _item_of(array: Found, step: int, index: int) -> object:
    return array.thing.flat[index * step]


def fields_of(thing: object) -> list[object]:
    """The attributes of an object of the user's. A library's may be caches."""
    kind = type(thing)
    if kind not in _CODELESS and not is_users_module(kind.__module__):
        return []
    values = [value for table in tables_of(thing)[:1] for value in table.values()]
    return values + [getattr(thing, name, None) for name in _slots(thing)]


def is_users_module(module_name: str) -> bool:
    if module_name == "__main__" or module_name not in sys.modules:
        return True
    home = getattr(sys.modules[module_name], "__dict__", {}).get("__file__")
    return bool(home) and not str(home).startswith(LIBRARIES)


def _is_large(value: Any) -> bool:
    if issubclass(type(value), np.ndarray | torch.Tensor):
        return bool(math.prod(value.shape) > _LARGE)
    return issubclass(type(value), CONTAINERS) and len(value) > _LARGE


def _is_unread(thing: object, name: str) -> bool:
    return any(_UNREAD.get(each.__module__) == name for each in type(thing).__mro__)


def _slots(thing: object) -> list[str]:
    kind: Any = type(thing)
    return [] if issubclass(kind, type | types.ModuleType) else slots_of(kind)


@functools.lru_cache(1024)
def slots_of(kind: type) -> list[str]:
    members = (each for base in kind.__mro__ for each in vars(base).items())
    slots = (name for name, member in members if type(member) is types.MemberDescriptorType)
    return [name for name in slots if not name.startswith("__")]
