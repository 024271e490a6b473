"""What loading reads besides its own objects: variables of modules, and settings of the process."""

import functools
import os
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from speedtune.common.identity import LIBRARIES
from speedtune.state.fingerprint.whole_hasher import Incomparable
from speedtune.state.random_state import is_generator
from speedtune.state.reachable import Reachable, is_users_module
from speedtune.state.walk import SCALARS, tables_of

# Their functions draw from the generators that each epoch seeds, or from the system.
_SEEDED_PACKAGES = ("numpy", "torch", "random", "os")


def process_settings() -> list[object]:
    """Those that a fork inherits, and that could change a batch."""
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return [
        os.getcwd(),
        sorted(vars(os.environ)["_data"].items()),  # os.environ would decode each in Python.
        (id(sys.stdout), id(sys.stderr)),
        (str(torch.get_default_dtype()), str(torch.get_default_device()), modes),
        (torch.is_autocast_enabled("cpu"), torch.are_deterministic_algorithms_enabled()),
        torch.multiprocessing.get_sharing_strategy(),
        np.geterr(),
    ]


@functools.lru_cache(256)
def _generators_near(kind: type) -> list[tuple[Any, str]]:
    """Those that a library keeps on a class, or in its module, for all instances to share."""
    found = []
    for base in kind.__mro__:
        for owner in filter(None, (base, sys.modules.get(base.__module__))):
            found += [(owner, name) for name, each in vars(owner).items() if is_generator(each)]
    return found


def _label(owner: Any) -> str:
    return str(owner.get("__name__")) if isinstance(owner, dict) else owner.__name__


def _is_modules_table(owner: object) -> bool:
    return isinstance(owner, dict) and "__name__" in owner and "__builtins__" in owner


class Surroundings:
    """The variables of modules and classes that the code of `roots` reads. It holds no root."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        reached = Reachable(roots, extra_objects=0)
        self._names = reached.names
        variables = [
            (group.owner, name)
            for group in reached.variables
            if _is_modules_table(group.owner) or isinstance(group.owner, type)
            for name in group.paths
        ]
        kinds: set[Any] = {type(found.thing) for found in reached.objects}
        variables += [each for kind in kinds for each in _generators_near(kind)]
        unique = {(id(owner), name): (owner, name) for owner, name in variables}
        self._variables = sorted(unique.values(), key=lambda each: (_label(each[0]), each[1]))
        users_kinds = (kind for kind in kinds if is_users_module(kind.__module__))
        self._classes = sorted(users_kinds, key=lambda kind: (kind.__qualname__, id(kind)))

    def values(self) -> list[object]:
        """As they are now."""
        values = [
            (owner if isinstance(owner, dict) else vars(owner)).get(name)
            for owner, name in self._variables
        ]
        # A function may import a module by itself.
        modules = [*values, *map(sys.modules.get, sorted(self._names))]
        return [values, self._classes, list(self._named_in_modules(modules))]

    def _named_in_modules(self, things: list[object]) -> Iterator[object]:
        """The settings and generators in modules, of those that the user's code names."""
        modules = [each for each in things if isinstance(each, types.ModuleType)]
        seen = set()
        for module in modules:  # It grows by the submodules that are named.
            if id(module) in seen:
                continue
            seen.add(id(module))
            variables = tables_of(module)[0]
            for name in sorted(self._names & variables.keys()):
                value = variables[name]
                if issubclass(type(value), types.ModuleType):
                    modules.append(value)
                elif type(value) is types.BuiltinFunctionType:
                    _refuse_hidden_state(variables, name)
                elif type(value) in SCALARS or is_generator(value):
                    yield name, value


def _refuse_hidden_state(module: Mapping[str, Any], function: str) -> None:
    """Nobody can read the state of a generator in C, or any that the user's own C code keeps."""
    name, file = module["__name__"], str(module.get("__file__"))
    draws = "rand" in function.lower() and name.partition(".")[0] not in _SEEDED_PACKAGES
    is_own_extension = file.endswith((".so", ".pyd")) and not file.startswith(LIBRARIES)
    if draws or is_own_extension:
        raise Incomparable(f"{name}.{function} may keep a state that can't be compared")
