"""A cheap name for a dataset or a function, to file cached decisions under.

It is made of the code that loading runs and the values that this code reads. Arrays count by their
shape and long lists by their length, so it does not prove that two datasets hold the same samples.
It is the same in every process, and making it runs none of the user's code.
"""

import dataclasses
import enum
import functools
import hashlib
import itertools
import json
import logging
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

from speedtune.common.code_usage import LIBRARIES as LIBRARIES
from speedtune.common.code_usage import Usage, function_in, is_library, usage_of
from speedtune.common.stand_in import innermost

_log = logging.getLogger(__name__)

Names = frozenset[str]

_MOST_OBJECTS = 1000
_MOST_DEPTH = 10
_MOST_CHARACTERS = 500
_MOST_ITEMS = 16  # A longer list is data, whose order often varies between runs.
_MOST_STEPS = 64  # Of a list of transforms.
_MOST_SETTINGS = 1000  # A larger dict is data.
_COLLECTIONS = (list, tuple, set, frozenset)

# How a loader enters a dataset or a transform.
_ENTRY_POINTS = frozenset({"__call__", "__getitem__", "__getitems__", "__iter__", "__next__"})
_ALWAYS_FOLLOWED = _ENTRY_POINTS | {"__getattr__", "__len__"}
# These vary between epochs or runs, and loading costs the same.
_IRRELEVANT = re.compile(r"(^|_)(epoch|seed|pid|fingerprint)$", re.IGNORECASE)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")

# Asking for the shape of one of their objects computes nothing.
_ARRAY_PACKAGES = frozenset({"h5py", "numpy", "pandas", "polars", "pyarrow", "scipy", "torch"})
# The insides of loggers, locks, files, proxies and optimizers say nothing about loading.
_OPAQUE_PACKAGES = (sys.stdlib_module_names | {"wrapt"}) - {"argparse", "collections", "types"}
_OPAQUE_MODULES = ("torch.optim",)


@dataclass(frozen=True, kw_only=True)
class Identity:
    signature: str
    outline: str


def hashed(key: object) -> str:
    """A short digest of plain values and dataclasses, which is the same in every process."""
    text = json.dumps(key, sort_keys=True, default=_as_json)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _as_json(value: Any) -> object:
    if isinstance(value, set | frozenset):
        return sorted(map(hashed, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return _ADDRESS.sub("", repr(value))


def signature(thing: object) -> str:
    """Differs if the code that `thing` runs differs, or a value that this code reads."""
    return identity_of(thing).signature


def outline(thing: object) -> str:
    """Differs only if the datasets, transforms and functions that `thing` is made of differ."""
    return identity_of(thing).outline


def identity_of(thing: object) -> Identity:
    """Both at the cost of one."""
    description = _Description()
    description.add("", thing, frozenset(), depth=0)
    _log.debug("The key of a %s is made of %s", type(thing).__name__, description.facts)
    return Identity(signature=hashed(description.facts), outline=hashed(sorted(description.parts)))


def _name_of(named: Any) -> str:
    return f"{named.__module__}.{named.__qualname__}"


def _plain_text(thing: Any) -> str | None:
    """Of a single value. Like all checks here it goes by `type`, as `isinstance` wakes proxies."""
    kind = type(thing)
    if thing is None or kind is bool or kind is range:
        return repr(thing)
    if issubclass(kind, enum.Enum):
        return f"{_name_of(kind)}.{thing._name_}"
    if issubclass(kind, str):
        return repr(_ADDRESS.sub("", str.__getitem__(thing, slice(_MOST_CHARACTERS))))
    if issubclass(kind, int):
        return int.__repr__(thing)
    if issubclass(kind, float):
        return float.__repr__(thing)
    if _name_of(kind).startswith(("torch.dtype", "numpy.dtypes.")):
        return str(thing)
    if issubclass(kind, PurePath):
        return repr(PurePath.__str__(thing))
    if issubclass(kind, ModuleType):
        return f"module {object.__getattribute__(thing, '__dict__').get('__name__')}"
    if kind.__module__.partition(".")[0] in _ARRAY_PACKAGES and hasattr(kind, "shape"):
        if kind.__module__ == "numpy" and not hasattr(kind, "__len__"):  # A scalar.
            return str(thing)
        dtype = thing.dtype if hasattr(kind, "dtype") else ""
        return f"{_name_of(kind)} {tuple(thing.shape)} {dtype}"
    return None


@dataclass(frozen=True, kw_only=True)
class _ClassUsage:
    """What loading does with an instance of one class."""

    code: Usage
    names: Names  # Those that it reads and does not write. What it writes is state.
    members: dict[str, Any]  # The slots and the class attributes among them.
    has_dict: bool  # One that can be had without running code.
    is_loading_step: bool  # Whether it is a dataset or a transform, rather than a value.


def _class_usage(kind: type, wanted: Names) -> _ClassUsage:
    """`wanted` are the names that the code which holds the instance mentions."""
    members: dict[str, Any] = {}
    methods: dict[str, list[FunctionType]] = {}  # Overridden ones too, for `super()`.
    constants: set[str] = set()
    for base in reversed(kind.__mro__[:-1]):
        members.update(vars(base))
        if _is_from_library(base):
            functions = _library_methods(base)
        else:
            functions = _methods(base)
            constants.update(name for name in vars(base) if not name.startswith("__"))
        for name, function in functions.items():
            methods.setdefault(name, []).append(function)

    called = sorted(methods.keys() & (_ALWAYS_FOLLOWED | wanted))
    code = usage_of((function for name in called for function in methods[name]), methods)
    names = (wanted | code.read) - code.written
    # A cached property is state too: it appears among the attributes on first use.
    names -= {name for name in members.keys() & names if _is_cached_property(members[name])}
    descriptor = members.get("__dict__")
    return _ClassUsage(
        code=code,
        names=names,
        members={
            name: members[name]
            for name in members.keys() & names
            if type(members[name]) is MemberDescriptorType
            or (name in constants and name not in methods)
        },
        has_dict=type(descriptor) in (GetSetDescriptorType, MemberDescriptorType),
        is_loading_step=not _ENTRY_POINTS.isdisjoint(methods),
    )


def _is_cached_property(member: object) -> bool:
    return type(member) is functools.cached_property


def _is_from_library(kind: type) -> bool:
    return is_library(sys.modules.get(kind.__module__))


def _methods(kind: type) -> dict[str, FunctionType]:
    found = ((name, function_in(member)) for name, member in vars(kind).items())
    # A constructor has run already, and what it writes is no state of loading.
    return {name: function for name, function in found if function and name != "__init__"}


# The user's own classes are not cached: they get edited in notebooks, and may hold a dataset.
_library_methods = functools.lru_cache(1024)(_methods)
_library_class_usage = functools.lru_cache(1024)(_class_usage)


def _is_opaque(kind: type) -> bool:
    is_listed = kind.__module__.partition(".")[0] in _OPAQUE_PACKAGES
    return kind.__module__.startswith(_OPAQUE_MODULES) or (is_listed and _is_from_library(kind))


def _attributes(thing: object, usage: _ClassUsage) -> dict[str, object]:
    """Those that loading reads."""
    found = {}
    for name, member in usage.members.items():
        try:
            found[name] = member.__get__(thing) if type(member) is MemberDescriptorType else member
        except AttributeError:  # An empty slot.
            continue
    own = object.__getattribute__(thing, "__dict__") if usage.has_dict else {}
    names = dict.keys(own) & usage.names
    if usage.code.reads_any_name:
        names = {name for name in dict.keys(own) if type(name) is str} - usage.code.written
    return found | {name: dict.__getitem__(own, name) for name in names}


class _Description:
    """`facts` are all that was seen, in a fixed order. `parts` are only the classes and code."""

    def __init__(self) -> None:
        self.facts: list[str] = []
        self.parts: set[str] = set()
        self._seen: set[tuple[int, Names]] = set()

    def add(self, label: str, thing: object, wanted: Names, depth: int) -> None:
        """`wanted` are the names that the code which holds `thing` mentions."""
        if depth > _MOST_DEPTH or len(self.facts) >= _MOST_OBJECTS:
            return
        self.facts.append(f"{depth} {label}")
        try:
            self._describe(innermost(thing), wanted, depth)
        except Exception as error:
            _log.debug("%r is left out of a key, as looking at it raised %r", label, error)

    def _add_part(self, text: str) -> None:
        self.facts[-1] += f" {text}"
        self.parts.add(text)

    def _add_named(self, values: Iterable[tuple[str, object]], wanted: Names, depth: int) -> None:
        for name, value in sorted(values, key=lambda pair: pair[0]):
            if not _IRRELEVANT.search(name):
                self.add(name, value, wanted, depth + 1)

    def _describe(self, thing: Any, wanted: Names, depth: int) -> None:
        kind = type(thing)
        if (text := _plain_text(thing)) is not None:
            self.facts[-1] += f" {text}"
        elif issubclass(kind, type) or kind is BuiltinFunctionType:
            self._add_part(_name_of(thing))
        elif function := function_in(thing):
            self._add_function(function, depth)
        elif kind is MethodType:
            self._add_part(thing.__func__.__qualname__)
            self.add("self", thing.__self__, frozenset({thing.__func__.__name__}), depth + 1)
        elif kind is functools.partial:
            self._add_partial(thing, depth)
        else:
            self._add_instance(thing, wanted, depth)

    def _add_function(self, function: FunctionType, depth: int) -> None:
        usage = usage_of([function], {})
        self._add_part(f"{_name_of(function)} {usage.digests}")
        if self._is_new(function, frozenset()):
            self._add_named(usage.variables, usage.read - usage.written, depth)

    def _add_partial(self, partial: "functools.partial[object]", depth: int) -> None:
        function = function_in(partial.func)
        wanted = usage_of([function], {}).read if function else frozenset()
        self.add("func", partial.func, frozenset(), depth + 1)
        self.add("args", partial.args, wanted, depth + 1)
        self._add_named(partial.keywords.items(), wanted, depth)

    def _add_instance(self, thing: Any, wanted: Names, depth: int) -> None:
        kind: type = type(thing)
        if _is_opaque(kind):
            self.facts[-1] += f" {_name_of(kind)}"
            self._add_items(thing, wanted, depth)
            return
        usage = (_library_class_usage if _is_from_library(kind) else _class_usage)(kind, wanted)
        text = f"{_name_of(kind)} {usage.code.digests}"
        if usage.is_loading_step or depth == 0:
            self._add_part(text)
        else:
            self.facts[-1] += f" {text}"
        if self._is_new(thing, wanted):
            self._add_named(_attributes(thing, usage).items(), usage.names, depth)
            self._add_named(usage.code.variables, usage.names, depth)
            self._add_items(thing, usage.names, depth)

    def _add_items(self, thing: Any, wanted: Names, depth: int) -> None:
        """Through the methods of the built-in class, since a subclass may have its own."""
        kind = type(thing)
        if issubclass(kind, dict):
            self._add_named(_settings_in(thing, wanted), wanted, depth)
            return
        base: Any = next((each for each in _COLLECTIONS if issubclass(kind, each)), None)
        if base is None:
            return
        length = base.__len__(thing)
        self.facts[-1] += f" of {length}"
        items = list(itertools.islice(base.__iter__(thing), _MOST_STEPS))
        is_ordered = base is list or base is tuple
        if length > _MOST_ITEMS and not (is_ordered and _is_transform(items[0])):
            return
        # A list of names may have been made from a set.
        if not is_ordered or all(type(each) is str for each in items):
            self.facts[-1] += f" {sorted(_plain_text(each) or '' for each in items)}"
            return
        for item in items:
            self.add("item", item, wanted, depth + 1)

    def _is_new(self, thing: object, wanted: Names) -> bool:
        """Two holders of one object may read different parts of it."""
        is_new = (id(thing), wanted) not in self._seen
        self._seen.add((id(thing), wanted))
        return is_new


def _is_transform(thing: object) -> bool:
    """Some samples, such as graphs, can be called too."""
    return callable(thing) and not hasattr(type(thing), "__getitem__")


def _settings_in(table: dict[Any, object], wanted: Names) -> list[tuple[str, object]]:
    """The entries that the code names. If it names none, then all of a small table."""
    if dict.__len__(table) > _MOST_SETTINGS:
        return []
    keys = [key for key in dict.keys(table) if type(key) is str]
    named = [key for key in keys if key in wanted]
    if not named and len(keys) <= _MOST_ITEMS:
        named = keys
    return [(key, dict.__getitem__(table, key)) for key in named]
