"""Pickles the user's classes and functions as code, with the globals that they name.

The process that loads them runs none of the user's modules. It gets empty ones, and each definition
is put under its own name there. So a plain pickle of a batch or an index names the same class on
both sides, and no class ever travels back.

cloudpickle does the rest. Its own functions and classes won't do here: they take every global that
any method names, such as the log of a constructor, and have no module to be found in.
"""

import abc
import builtins
import collections
import contextvars
import dataclasses
import enum
import functools
import importlib
import io
import pickle
import sys
import types
from collections.abc import Iterable, Iterator
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from operator import attrgetter, setitem
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import torch

from speedtune.isolation.unforked import script_effects
from speedtune.isolation.unforked.reducers import REDUCERS, Reduced, copied_storage, own_objects
from speedtune.isolation.unforked.script_effects import Call
from speedtune.isolation.unforked.user_modules import add_empty_module, outline, user_modules
from speedtune.state.bytecode import mentions
from speedtune.state.reachable import Reachable
from speedtune.state.walk import SCALARS, tables_of

_SPARE_BYTES = 2**20  # At most, for a variable that loading is not seen to read.
_COPIED_BYTES = 2**28  # Of all tensors. Any more are moved to shared memory, as torch does.
_CODE = (types.FunctionType, type, types.ModuleType)
_MARKERS = (object, contextvars.ContextVar)  # A copy is of no use.
_DATASET_METHODS = {"__getitem__", "__iter__"}
_OF_FUNCTION = ("__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_BEFORE_CLASS = ("__module__", "__slots__", "__orig_bases__")
# A class's members that making it provides. `__init_subclass__` has had its effects already.
_NOT_OF_CLASS = (
    *("__dict__", "__weakref__", "_abc_impl", "__init_subclass__"),
    *("__annotate_func__", "__annotations_cache__"),
)


def _ignore(made: object, results: object) -> None:
    """Takes the place of `__setstate__` where the state is a list of calls."""


def _made_by(make: Any, arguments: tuple[Any, ...], then: Iterable[Call]) -> Reduced:
    """The calls may refer to the object that is being made."""
    return make, arguments, list(then), None, None, _ignore


def _new_class(meta: Any, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> Any:
    """What a metaclass did to the class is among its members, and is not done twice."""
    base: Any = abc.ABCMeta if issubclass(meta, abc.ABCMeta) else type
    return base.__new__(meta, name, bases, body)


def _new_enum(meta: Any, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> Any:
    def fill(namespace: dict[str, Any]) -> None:
        for key, value in body.items():
            namespace[key] = value

    return types.new_class(name, bases, {"metaclass": meta}, fill)


def _is_importable(definition: Any) -> bool:
    with suppress(AttributeError, KeyError):
        return attrgetter(definition.__qualname__)(sys.modules[definition.__module__]) is definition
    return False


def _is_sunder(name: str) -> bool:
    return name[0] == name[-1] == "_" and name[1:2] != "_"


class Cargo:
    """`root`, and what is known of the process that it is sent from."""

    def __init__(self, root: object) -> None:
        self.root = root
        self.modules = user_modules()
        self.patches = script_effects.patches(script_effects.user_sources())
        reached = Reachable({"root": root})
        self.classes = dict.fromkeys(type(found.thing) for found in reached.objects)
        # A `super()` leads to a dataset's class, but loading does not make another dataset.
        datasets = [kind for kind in self.classes if _DATASET_METHODS & {*dir(kind)}]
        constructors = [vars(base).get("__init__") for kind in datasets for base in kind.__mro__]
        reached = Reachable({"root": root}, skip=constructors)
        # The variables that loading may read, each as the id of its owner and its name.
        self.read = {(id(each.owner), name) for each in reached.variables for name in each.paths}

    @functools.cached_property
    def markers(self) -> dict[int, tuple[object, str]]:
        """The module and the name of each of the libraries' markers, by id."""
        return {
            id(value): (module, name)
            for module_name, module in reversed(sys.modules.copy().items())  # The first one wins.
            if module_name not in self.modules and issubclass(type(module), types.ModuleType)
            for name, value in tables_of(module)[0].copy().items()
            if type(value) in _MARKERS
        }


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """multiprocessing's and torch's reducers apply too."""

    def __init__(self, file: Any, cargo: Cargo) -> None:
        stock: Any = ForkingPickler(file).dispatch_table
        self.dispatch_table = collections.ChainMap(cloudpickle.Pickler.dispatch_table, stock)
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._cargo = cargo
        self._modules = cargo.modules
        self._own_objects = own_objects()
        self._bytes_to_copy = _COPIED_BYTES
        self._namespaces: dict[int, object] = {}
        self._seen_variables: set[tuple[int, str]] = set()
        self._waiting = collections.deque[tuple[str, Call]]()
        self.variable: str | None = None  # The global that is being pickled.

    def dump_root(self) -> None:
        """Writes a series of pickles, for `loads`."""
        outlines = [
            Call(add_empty_module, name, *outline(it)) for name, it in self._modules.items()
        ]
        self.dump_with_globals([*outlines, *script_effects.settings()])
        # Classes come first, since a `__setstate__` may read their globals.
        kinds = self._cargo.classes
        self.dump_with_globals([kind for kind in kinds if kind.__module__ in self._modules])
        self.dump_with_globals([self._cargo.root])
        patches = [patch for patch in self._cargo.patches if self._is_harmless(patch)]
        self.dump_with_globals([Call(script_effects.apply_patch, *patch) for patch in patches])
        self.dump((self._cargo.root,))
        with suppress(Exception):
            self.dump_with_globals(list(filter(self._is_harmless, self._index_classes())))

    def dump_with_globals(self, things: list[Any]) -> None:
        """Data waits until the classes are whole, as it may hold their instances."""
        self.dump(things)
        while self._waiting:
            self.variable, assignment = self._waiting.popleft()
            self.dump([assignment])
        self.variable = None

    def _index_classes(self) -> Iterator[type]:
        """Those that a sampler may hand to a worker, although the dataset never names them."""
        for name, module in self._modules.items():
            for kind in list(vars(module).values()):
                if issubclass(type(kind), type) and kind.__module__ in self._modules:
                    is_value = issubclass(kind, tuple | int | str | enum.Enum)
                    is_plain = name == "__main__" and kind.__bases__ == (object,)
                    if is_value or is_plain or dataclasses.is_dataclass(kind):
                        yield kind

    def reducer_override(self, thing: Any) -> Reduced:
        kind = type(thing)
        if id(thing) in self._own_objects:
            return self._own_objects[id(thing)]
        if kind in REDUCERS:
            return REDUCERS[kind](thing)
        if kind is torch.UntypedStorage and self._takes_copy(thing):
            return copied_storage(thing)
        if kind in _MARKERS and id(thing) in self._cargo.markers:
            return getattr, self._cargo.markers[id(thing)]
        if kind is types.CellType:
            return _made_by(types.CellType, (), self._fill_cell(thing))
        if issubclass(kind, types.ModuleType) and thing.__name__ in self._modules:
            names = [name for name in vars(thing) if (id(vars(thing)), name) in self._cargo.read]
            variables = self._set_variables(vars(thing), names)
            return _made_by(importlib.import_module, (thing.__name__,), variables)
        if not issubclass(kind, types.FunctionType | types.BuiltinFunctionType | type):
            return NotImplemented
        written_in = thing.__globals__.get("__name__") if kind is types.FunctionType else None
        if thing.__module__ not in self._modules and written_in not in self._modules:
            if _is_importable(thing):
                return NotImplemented
            if patch := self._patch_over(thing):
                return script_effects.unpatched, (patch.owner, patch.name)
        elif issubclass(kind, type):
            return self._reduce_class(thing)
        if kind is types.FunctionType:
            return self._reduce_function(thing)
        return super().reducer_override(thing)

    def _takes_copy(self, storage: torch.UntypedStorage) -> bool:
        """Moving it would part it from its NumPy views, and let a trial's writes reach it."""
        is_private = storage.device.type == "cpu" and not storage.is_shared()
        if is_private and 0 < storage.nbytes() <= self._bytes_to_copy:
            self._bytes_to_copy -= storage.nbytes()
            return True
        return False

    def _patch_over(self, definition: Any) -> script_effects.Patch | None:
        """The one that has taken the place of this function or class of a library's."""
        for patch in self._cargo.patches:
            home = getattr(patch.owner, "__module__", patch.owner.__name__)
            packages = {name.partition(".")[0] for name in (home, definition.__module__ or home)}
            if definition.__name__ == patch.name and len(packages) == 1:
                return patch if definition is not patch.value else None
        return None

    def _reduce_class(self, kind: Any) -> Reduced:
        body = {name: vars(kind)[name] for name in _BEFORE_CLASS if name in vars(kind)}
        body["__qualname__"] = kind.__qualname__
        members = {
            name: value
            for name, value in vars(kind).items()
            if name not in (*body, *_NOT_OF_CLASS) and type(value) is not types.MemberDescriptorType
        }
        make, then = _new_class, []
        if issubclass(kind, enum.Enum):
            make = _new_enum
            for name, member in kind.__members__.items():
                body[name] = member._value_
                own = {k: v for k, v in vars(member).items() if not _is_sunder(k)}
                then += [Call(object.__setattr__, member, *each) for each in own.items()]
            made = {*body, "__new__", *filter(_is_sunder, members)} - {"_missing_"}
            members = {name: value for name, value in members.items() if name not in made}
        # Methods come first, since other members may be instances of the class.
        names = sorted(members, key=lambda name: not hasattr(type(members[name]), "__get__"))
        then[:0] = [Call(type.__setattr__, kind, name, members[name]) for name in names]
        arguments = type(kind), kind.__name__, kind.__bases__, body
        return _made_by(make, arguments, [*then, *self._publish(kind)])

    def _reduce_function(self, function: types.FunctionType) -> Reduced:
        namespace = self._namespace(function.__globals__)
        arguments = function.__code__, namespace, function.__name__, None, function.__closure__
        attributes = {name: getattr(function, name) for name in _OF_FUNCTION} | vars(function)
        then = [Call(setattr, function, *each) for each in attributes.items()]
        if "." not in function.__qualname__:
            then += self._publish(function)
        return _made_by(types.FunctionType, arguments, [*then, *self._set_globals(function)])

    def _publish(self, definition: Any) -> Iterator[Call]:
        """Lets a plain pickle find it, as in the script's process."""
        if definition.__module__ in self._modules and _is_importable(definition):
            namespace = vars(self._modules[definition.__module__])
            yield from self._set_variables(namespace, definition.__qualname__.split(".")[:1])

    def _module_of(self, namespace: dict[str, Any]) -> Any:
        module = sys.modules.get(namespace.get("__name__", ""))
        return module if module and tables_of(module)[0] is namespace else None

    def _namespace(self, namespace: dict[str, Any]) -> object:
        """What stands for a function's globals in the pickle."""
        if id(namespace) not in self._namespaces:
            module = self._module_of(namespace)
            apart = {"__name__": namespace.get("__name__"), "__builtins__": Call(vars, builtins)}
            self._namespaces[id(namespace)] = Call(vars, module) if module else apart
        return self._namespaces[id(namespace)]

    def _set_globals(self, function: types.FunctionType) -> Iterator[Call]:
        """Its own, and those that it may read as attributes of the user's other modules."""
        namespace = function.__globals__
        if self._module_of(namespace) and namespace["__name__"] not in self._modules:
            return
        mentioned = mentions(function.__code__)
        reads_any = not {"globals", "eval"}.isdisjoint(mentioned.globals)
        names = [name for name in list(namespace) if reads_any or name in mentioned.globals]
        yield from self._set_variables(namespace, names)
        held = [namespace[name] for name in names]
        held += [
            module
            for name, module in self._modules.items()
            if any(f".{name}".endswith(f".{each}") for each in mentioned.imports)
            or (mentioned.imports and f"{namespace.get('__package__')}.".startswith(f"{name}."))
        ]
        seen = set()
        for module in held:  # It grows by the submodules that are named.
            if issubclass(type(module), types.ModuleType) and module.__name__ not in seen:
                seen.add(module.__name__)
                variables = tables_of(module)[0]
                named = sorted((mentioned.names | {"__getattr__"}) & variables.keys())
                held += [variables[name] for name in named]
                if module.__name__ in self._modules:
                    named = list(variables) if mentioned.computes_names else named
                    yield from self._set_variables(variables, named)
                else:  # Importing a library's package may not import this submodule.
                    yield Call(id, module)

    def _set_variables(self, namespace: dict[str, Any], names: Iterable[str]) -> Iterator[Call]:
        """Gives the calls that set code and constants. Those for other data wait."""
        for name in names:
            key, value = (id(namespace), name), namespace[name]
            if key in self._seen_variables or name in ("__builtins__", "__spec__", "__loader__"):
                continue
            self._seen_variables.add(key)
            if key in self._cargo.read or self._is_harmless(value):
                assignment = Call(setitem, self._namespace(namespace), name, value)
                if issubclass(type(value), (*_CODE, *SCALARS)):
                    yield assignment
                else:
                    self._waiting.append((name, assignment))

    def _fill_cell(self, cell: types.CellType) -> Iterator[Call]:
        if cell != types.CellType():
            value = cell.cell_contents
            is_read = (id(cell), "cell_contents") in self._cargo.read
            if is_read or issubclass(type(value), _CODE) or self._is_harmless(value):
                yield Call(setattr, cell, "cell_contents", value)

    def _is_harmless(self, value: object) -> bool:
        """What loading is not seen to need is sent only if that costs next to nothing."""
        if type(value) in (bool, int, float, type(None)):
            return True
        try:
            _Rehearsal(_SmallFile(), self._cargo).dump(value)
        except Exception:
            return False
        return True


class _SmallFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _SPARE_BYTES:
            raise OverflowError
        return super().write(data)


class _Rehearsal(Pickler):
    """Fails on what has effects as it is sent, rebuilt or freed. It follows no variable."""

    def reducer_override(self, thing: Any) -> Reduced:
        kind = type(thing)
        has_hooks = hasattr(kind, "__del__") or (
            kind.__module__ not in self._modules
            and isinstance(getattr(kind, "__setstate__", None), types.FunctionType)
        )
        is_shared = issubclass(kind, torch.Tensor) or kind.__module__.startswith("multiprocessing")
        if (has_hooks or is_shared) and id(thing) not in self._own_objects:
            raise pickle.PicklingError
        return super().reducer_override(thing)

    def _set_variables(self, namespace: dict[str, Any], names: Iterable[str]) -> Iterator[Call]:
        return iter(())

    def _set_globals(self, function: types.FunctionType) -> Iterator[Call]:
        return iter(())

    def _fill_cell(self, cell: types.CellType) -> Iterator[Call]:
        return iter(())


def loads(data: bytes) -> Any:
    """The root that `Pickler.dump_root` wrote."""
    unpickler = pickle.Unpickler(io.BytesIO(data))
    while type(loaded := unpickler.load()) is list:
        pass
    with suppress(Exception):  # Loading may well do without the rest, which ends in an EOFError.
        while True:
            unpickler.load()
    return loaded[0]
