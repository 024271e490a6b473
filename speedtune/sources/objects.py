"""Finds the Python object that `file.py:name` or `package.module:name` stands for."""

import importlib
import importlib.util
import inspect
import itertools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from speedtune.common.parsers import suggestion
from speedtune.errors import SpeedtuneError, UsageError, WorkloadError, user_traceback
from speedtune.loading import functions
from speedtune.loading.wrappers import is_wrapper


@contextmanager
def _users_code(doing: str, program: str) -> Iterator[None]:
    """Hides our flags from code that parses sys.argv."""
    argv, sys.argv = sys.argv, [program]
    try:
        yield
    except SpeedtuneError:
        raise
    except (Exception, SystemExit) as error:
        raise WorkloadError(f"{doing} failed:\n{user_traceback(error)}") from None
    finally:
        sys.argv = argv


def _import_file(path: Path) -> ModuleType:
    """Under its own name where that is free, since spawned workers import it by name."""
    if not path.is_file():
        raise UsageError(f"There is no file {path}. Check the path.")
    path = path.resolve()
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    name = path.stem.replace(".", "_")
    while (module := sys.modules.get(name)) is not None:
        if getattr(module, "__file__", None) == str(path):
            return module
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def find(reference: str) -> Any:
    place, _, name = reference.rpartition(":")
    if not place or not name:
        raise UsageError(f"{reference!r} should look like file.py:name or package.module:name.")
    with _users_code(f"Importing {place}", place):
        if place.endswith(".py"):
            found = _import_file(Path(place))
        else:
            if os.getcwd() not in sys.path:
                sys.path.insert(0, os.getcwd())
            found = importlib.import_module(place)
    for part in name.split("."):
        if not hasattr(found, part):
            known = [each for each in dir(found) if not each.startswith("_")]
            raise UsageError(f"{place} has no {name!r}. {suggestion(part, known)}")
        found = getattr(found, part)
    return found


def _is_data(thing: Any) -> bool:
    if isinstance(thing, type | str):
        return False
    is_iterable = isinstance(thing, DataLoader | IterableDataset) or is_wrapper(thing)
    return is_iterable or hasattr(thing, "__getitem__")


def find_data(reference: str) -> Any:
    """A Dataset or a DataLoader, calling the object if it is a function that makes one."""
    found = find(reference)
    defaults = functions.defaults(found) if functions.is_function(found) else {}
    if defaults.get("num_workers") is functions.NO_DEFAULT:
        return found  # It builds another library's loader from settings.
    if not _is_data(found) and callable(found):
        with _users_code(f"Calling {reference}()", reference):
            found = found()
    parts = found.values() if isinstance(found, dict) else found
    if isinstance(found, dict | list | tuple) and any(
        isinstance(part, DataLoader | Dataset) for part in itertools.islice(parts, 4)
    ):
        raise UsageError(f"{reference} gives several datasets or loaders. Name one of them.")
    if not _is_data(found):
        raise UsageError(
            f"{reference} gives a {type(found).__name__}. "
            "Name a Dataset, a DataLoader, or a function that returns one."
        )
    return found


def state_of(step: Any) -> list[Any]:
    """The models, optimizers and the like that a step function refers to by name."""
    if not inspect.isfunction(step):
        return []
    names = inspect.getclosurevars(step)
    things = (*names.globals.values(), *names.nonlocals.values())
    return [t for t in things if hasattr(t, "load_state_dict") and not isinstance(t, type)]
