"""What the script has done to its process and its libraries, for a process that never ran it.

A fork inherits all of this. Here it is a list of calls, which unpickling makes.
"""

import ast
import functools
import importlib
import linecache
import logging
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import reduction, resource_sharer
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import wrapt

from speedtune.isolation.unforked.user_modules import user_modules

# A module, and its functions that read and write one setting.
_SETTINGS = (
    ("csv", "field_size_limit", "field_size_limit"),
    ("cv2", "getNumThreads", "setNumThreads"),
    ("decimal", "getcontext", "setcontext"),
    ("socket", "getdefaulttimeout", "setdefaulttimeout"),
    ("sys", "getrecursionlimit", "setrecursionlimit"),
    ("torch", "get_default_dtype", "set_default_dtype"),
    ("torch", "is_grad_enabled", "set_grad_enabled"),
    ("torch.multiprocessing", "get_sharing_strategy", "set_sharing_strategy"),
    ("torchvision", "get_image_backend", "set_image_backend"),
)
_displaced: dict[tuple[object, str], object] = {}  # In a child: what each patch has replaced.


class Call:
    """Unpickling it calls the function, and gives the result."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._parts = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._parts


class Patch(NamedTuple):
    """An attribute of a library's module or class that the user's code assigns to."""

    owner: Any
    name: str
    value: Any


@dataclass
class _Source:
    """What one file or notebook cell does with other modules."""

    imports: dict[str, str] = field(default_factory=dict)  # Dotted names, by their variable.
    modules: list[str] = field(default_factory=list)
    plugins: list[str] = field(default_factory=list)  # Imported only for the effect of that.
    assigned: list[str] = field(default_factory=list)  # Such as "Image.MAX_IMAGE_PIXELS".


@functools.cache
def _read(text: str) -> _Source:
    source = _Source()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nodes = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError):
        return source
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    for node in nodes:
        match node:
            case ast.Import(names):
                for each in names:
                    package = each.name.partition(".")[0]
                    source.imports[each.asname or package] = each.name if each.asname else package
                    source.modules.append(each.name)
                    if (each.asname or package) not in used:
                        source.plugins.append(each.name)
            case ast.ImportFrom(str(module), names, 0):
                source.imports |= {
                    each.asname or each.name: f"{module}.{each.name}" for each in names
                }
                source.modules += [module, *(f"{module}.{each.name}" for each in names)]
            case ast.Attribute(ctx=ast.Store()):
                source.assigned.append(ast.unparse(node))
            case ast.Call(ast.Name("setattr"), [owner, ast.Constant(str(name)), _]):
                source.assigned.append(f"{ast.unparse(owner)}.{name}")
    return source


Sources = list[tuple[str, _Source]]  # With the names of their modules.


def user_sources() -> Sources:
    sources = []
    for name, module in user_modules().items():
        cells = vars(module).get("_ih", ())  # IPython keeps the cells that it has run there.
        file = vars(module).get("__file__") or ""
        sources += [(name, _read(text)) for text in ["".join(linecache.getlines(file)), *cells]]
    return sources


def _libraries_among(names: set[str]) -> list[str]:
    return sorted((names & sys.modules.keys()) - user_modules().keys())


def imported_libraries() -> list[str]:
    """The modules that running the user's code again would import."""
    return _libraries_among({name for _, source in user_sources() for name in source.modules})


def _look_up(path: str, module: ModuleType, source: _Source) -> object:
    """The module or class at a dotted path. It runs no code."""
    first, *rest = path.split(".")
    found = vars(module).get(first)
    if found is None and first in source.imports:  # A function has imported it.
        first, *rest = [*source.imports[first].split("."), *rest]
        found = sys.modules.get(first)
    for name in rest:
        found = vars(found).get(name) if issubclass(type(found), ModuleType | type) else None
    return found if issubclass(type(found), ModuleType | type) else None


def patches(sources: Sources) -> list[Patch]:
    """As they are now, in this process."""
    users = {name for name, _ in sources}
    found = {}
    for module_name, source in sources:
        module = sys.modules.get(module_name)
        if module is None:
            continue
        for path in source.assigned:
            owner_path, _, name = path.rpartition(".")
            owner: Any = _look_up(owner_path, module, source)
            if owner is None or owner is sys:  # A process has its own streams and hooks.
                continue
            home = owner.__module__ if isinstance(owner, type) else owner.__name__
            if home not in users and name in vars(owner):
                found[id(owner), name] = Patch(owner, name, vars(owner)[name])
    return list(found.values())


def apply_patch(owner: object, name: str, value: object) -> None:
    _displaced.setdefault((owner, name), getattr(owner, name, None))
    setattr(owner, name, value)


def unpatched(owner: object, name: str) -> object:
    return _displaced.get((owner, name)) or getattr(owner, name)


def _set_environment(variables: dict[str, str]) -> None:
    """A fork server has those of the time at which it booted."""
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def _set_warning_filters(filters: list[Any]) -> None:
    warnings.resetwarnings()
    vars(warnings)["filters"][:] = filters


def _stream_handler(stream: Any, level: int, formatter: Any) -> logging.Handler:
    if stream not in (sys.stdout, sys.stderr):
        descriptor = stream.detach()
        if not isinstance(stream, resource_sharer.DupFd):  # Inherited, so others may name it too.
            descriptor = os.dup(descriptor)
        stream = open(descriptor, "w", encoding="utf-8", closefd=False)  # noqa: SIM115
        weakref.finalize(stream, os.close, descriptor).atexit = False  # It may be sent again.
    handler = logging.StreamHandler(stream)
    handler.setLevel(level)
    handler.setFormatter(formatter)
    return handler


def _handlers(logger: logging.Logger) -> Iterator[Call]:
    """A file's descriptor is shared, as with a fork, so that no line overwrites another."""
    for handler in logger.handlers:
        stream: Any = vars(handler).get("stream")
        if isinstance(handler, logging.FileHandler) and stream and hasattr(reduction, "DupFd"):
            stream = reduction.DupFd(stream.fileno())
        elif stream is None or stream not in (sys.stdout, sys.stderr):
            continue
        formatter = handler.formatter if type(handler.formatter) is logging.Formatter else None
        yield Call(_stream_handler, stream, handler.level, formatter)


def _set_up_logger(name: str, level: int, propagate: bool, handlers: Any) -> None:
    logger = logging.getLogger(name)
    logger.setLevel(level)
    logger.propagate = propagate
    logger.handlers = handlers or logger.handlers


def _set(module: str, setter: str, value: object) -> None:
    """At the module's import, since a child may well do without it."""
    wrapt.register_post_import_hook(lambda found: getattr(found, setter)(value), module)


def _import_plugin(name: str) -> None:
    with suppress(ImportError):
        importlib.import_module(name)


def settings() -> Iterator[Call]:
    yield Call(_set_environment, dict(os.environ))
    for name in _libraries_among({name for _, source in user_sources() for name in source.plugins}):
        yield Call(_import_plugin, name)
    for module, getter, setter in _SETTINGS:
        if read := getattr(sys.modules.get(module), getter, None):
            yield Call(_set, module, setter, read())
    yield Call(functools.partial(np.seterr, **np.geterr()))
    yield Call(logging.disable, logging.root.manager.disable)
    for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        if isinstance(logger, logging.Logger) and (logger.level or logger.handlers):
            handlers = list(_handlers(logger))
            yield Call(_set_up_logger, logger.name, logger.level, logger.propagate, handlers)
    # A library's own kinds of warning would take its import.
    filters = [each for each in warnings.filters if each[2].__module__ == "builtins"]
    yield Call(_set_warning_filters, filters)
