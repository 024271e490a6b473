"""Which names some code reads and writes, from its bytecode. None of it is run.

This goes by names alone: code that mentions `size` is taken to read the `size` of every object
that it can reach. That is exact enough for a cache key, and takes microseconds.
"""

import dis
import functools
import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from speedtune.common.instructions import instructions

# Code under these paths is not the user's own.
LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    # As after `pip install --user`, or in a virtual environment that sees the system's packages.
    *(place for place in sys.path if Path(place).name in ("site-packages", "dist-packages")),
    *(str(Path(__file__).parents[1]) + os.sep, "<frozen"),
)

_MOST_FUNCTIONS = 200
_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_MUTATORS = frozenset({"add", "append", "extend", "pop", "setdefault", "update"})


@dataclass(frozen=True, kw_only=True)
class _Summary:
    """Of one function, with its lambdas and comprehensions."""

    digest: str  # The same wherever the code stands in its file.
    attributes: frozenset[str]
    globals: frozenset[str]
    strings: frozenset[str]  # Any may name a key, or an attribute for `getattr`.
    written: frozenset[str]


@dataclass(frozen=True, kw_only=True)
class Usage:
    """Of some functions and of all that they call."""

    read: frozenset[str]
    written: frozenset[str]
    reads_any_name: bool  # Whether the user's code takes attributes without naming them.
    digests: tuple[str, ...]  # Of the user's own functions.
    variables: tuple[tuple[str, object], ...]  # The globals and closures that those read.


def is_library(module: ModuleType | None) -> bool:
    if module is None:  # Such as a script that was run by `exec`.
        return False
    file = vars(module).get("__file__")
    if file is None:
        return module.__name__ in sys.builtin_module_names
    return bool(file.startswith(LIBRARIES))


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _with_nested(constant)


def _constant_text(constant: object) -> str:
    if type(constant) is CodeType:  # Its repr holds an address and a line.
        return "code"
    if type(constant) is frozenset:  # Its order depends on the process's hash seed.
        return repr(sorted(map(_constant_text, constant)))
    return repr(constant)


def _written_names(code: CodeType, steps: list[dis.Instruction]) -> Iterator[str]:
    """As in `self.file = ...`, `count += 1`, `self.seen.append(...)` and `cache[key] = ...`."""
    for at, step in enumerate(steps):
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF") and step.argval not in code.co_cellvars:
            yield step.argval
        elif step.opname == "STORE_ATTR":
            target = steps[at - 1]
            is_a_local = "LOAD_FAST" in target.opname and target.argval not in code.co_varnames[:1]
            if not is_a_local:
                yield step.argval
        elif step.opname in ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF") and at + 2 < len(steps):
            following = steps[at + 1]
            is_mutated = following.opname in _LOADS_ATTRIBUTE and following.argval in _MUTATORS
            if is_mutated or steps[at + 2].opname == "STORE_SUBSCR":
                yield step.argval


@functools.lru_cache(4096)
def _summary(outermost: CodeType) -> _Summary:
    digest = hashlib.sha256()
    attributes: set[str] = set()
    global_names: set[str] = set()
    strings: set[str] = set()
    written: set[str] = set()
    for code in _with_nested(outermost):
        steps = instructions(code)
        attributes.update(step.argval for step in steps if step.opname in _LOADS_ATTRIBUTE)
        global_names.update(step.argval for step in steps if step.opname == "LOAD_GLOBAL")
        for constant in code.co_consts:
            parts = constant if type(constant) is tuple else (constant,)
            strings.update(each for each in parts if type(each) is str)
        written.update(_written_names(code, steps))
        if "__firstlineno__" not in code.co_names:  # The body of a class holds its own line.
            constants = [_constant_text(each) for each in code.co_consts]
            digest.update(repr((code.co_code, code.co_names, constants)).encode())
    return _Summary(
        digest=digest.hexdigest()[:16],
        attributes=frozenset(attributes),
        globals=frozenset(global_names),
        strings=frozenset(strings),
        written=frozenset(written),
    )


def function_in(member: Any) -> FunctionType | None:
    """The function behind a method, a property or a cached function."""
    kind = type(member)
    if kind is FunctionType:
        function: FunctionType = member
        return function
    if kind is staticmethod or kind is classmethod:
        return function_in(member.__func__)
    if kind is property:
        return function_in(member.fget)
    if kind is functools.cached_property:
        return function_in(member.func)
    if kind is functools._lru_cache_wrapper:
        return function_in(member.__wrapped__)
    return None


def _closure(function: FunctionType) -> Iterator[tuple[str, object]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            yield name, cell.cell_contents


def _globals(function: FunctionType, summary: _Summary) -> Iterator[tuple[str, object]]:
    """Those that it names, also as `helpers.resize` in another module of the user's."""
    for name in sorted(function.__globals__.keys() & summary.globals):
        value = function.__globals__[name]
        if type(value) is not ModuleType:
            yield name, value
        elif not is_library(value):
            for attribute in sorted(vars(value).keys() & summary.attributes):
                yield attribute, vars(value)[attribute]


def _defaults(function: FunctionType) -> Iterator[tuple[str, object]]:
    code = function.__code__
    arguments = code.co_varnames[: code.co_argcount]
    yield from zip(reversed(arguments), reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()


def usage_of(functions: Iterable[FunctionType], methods: Mapping[str, list[FunctionType]]) -> Usage:
    """Follows calls to `methods`, by name, and to the user's own functions."""
    read: set[str] = set()
    written: set[str] = set()
    reads_any_name = False
    digests: list[str] = []
    variables: list[tuple[str, object]] = []
    pending = list(functions)
    seen: set[FunctionType] = set()
    while pending and len(seen) < _MOST_FUNCTIONS:
        function = pending.pop(0)
        if function in seen:
            continue
        seen.add(function)
        summary = _summary(function.__code__)
        read |= summary.attributes | summary.strings
        written |= summary.written
        for name in sorted(methods.keys() & summary.attributes):
            pending += methods[name]

        reached = list(_closure(function))  # A library's decorator may hold the user's function.
        is_users = not function.__code__.co_filename.startswith(LIBRARIES)
        if is_users:
            digests.append(summary.digest)
            reads_any_name |= "vars" in summary.globals or "__dict__" in summary.attributes
            reached += [*_globals(function, summary), *_defaults(function)]
        for name, value in reached:
            if called := function_in(value):
                pending.append(called)
            elif is_users:
                variables.append((name, value))
    return Usage(
        read=frozenset(read),
        written=frozenset(written),
        reads_any_name=reads_any_name,
        digests=tuple(digests),
        variables=tuple(each for each in variables if each[0] not in written),
    )
