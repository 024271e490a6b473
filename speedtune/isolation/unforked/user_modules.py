"""The script and the user's other modules, and their stand-ins in a process that never ran them."""

import builtins
import functools
import importlib.util
import sys
from collections.abc import Collection
from types import ModuleType
from typing import Any

from speedtune.common.user_code import is_users
from speedtune.state.walk import tables_of

MAIN = ("__main__", "__mp_main__")  # multiprocessing gives the script the second name too.
_IDENTITY = ("__name__", "__file__", "__package__", "__doc__")


@functools.cache
def _is_users_source(name: str, file: str) -> bool:
    return file.endswith(".py") and name.partition(".")[0] != "speedtune" and is_users(name, file)


def user_modules() -> dict[str, ModuleType]:
    found = {}
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), ModuleType):
            file = tables_of(module)[0].get("__file__")  # `getattr` would load a lazy module.
            if name in MAIN or _is_users_source(name, str(file)):
                found[name] = module
    for name in list(found):
        while name := name.rpartition(".")[0]:  # A package without an __init__.py has no file.
            if name in sys.modules and not getattr(sys.modules[name], "__file__", None):
                found[name] = sys.modules[name]
    return found


def user_files() -> list[str]:
    """The source files of those modules."""
    files = {tables_of(module)[0].get("__file__") for module in user_modules().values()}
    return sorted(map(str, filter(None, files)))


def outline(module: ModuleType) -> tuple[dict[str, Any], frozenset[str]]:
    """The arguments of `add_empty_module` after the name."""
    variables = tables_of(module)[0]
    identity = {name: variables[name] for name in _IDENTITY if name in variables}
    if "__path__" in variables:
        identity["__path__"] = list(variables["__path__"])
    return identity, frozenset(name for name in variables if not name.startswith("__"))


def _missing(module: str, names: Collection[str], name: str) -> None:
    if name in names:  # `hasattr` would take an AttributeError for an answer.
        raise RuntimeError(f"{module}.{name} was not sent to this process")
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def add_empty_module(name: str, identity: dict[str, Any], names: Collection[str]) -> None:
    """Importing `name` then runs nothing, and pickles can refer to what is put into it."""
    if name not in sys.modules:
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__spec__ = importlib.util.spec_from_file_location(
            name, identity.get("__file__"), submodule_search_locations=identity.get("__path__")
        )
    elif name not in MAIN:
        return
    missing = functools.partial(_missing, name, names)
    vars(sys.modules[name]).update(identity, __builtins__=vars(builtins), __getattr__=missing)
