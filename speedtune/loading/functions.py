"""Loaders of other libraries, which the user's function builds from settings."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from speedtune.errors import UsageError
from speedtune.settings import IN_LOADER, SEARCHABLE, Settings

Function = Callable[..., Any]
NAMES = [name for name in SEARCHABLE if name != "sampling"]
_FOR_KWARGS = (*IN_LOADER, "fetch_threads")  # A function has to name any other to get it.
NO_DEFAULT = inspect.Parameter.empty


def is_function(source: Any) -> bool:
    is_data = any(hasattr(type(source), name) for name in ("__getitem__", "__iter__"))
    return callable(source) and not is_data and not isinstance(source, type)


def defaults(function: Function) -> dict[str, Any]:
    """The settings that `function` names, with their defaults."""
    parameters = inspect.signature(function).parameters
    return {name: parameters[name].default for name in NAMES if name in parameters}


def takes(function: Function, name: str) -> bool:
    parameters = inspect.signature(function).parameters
    has_rest = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return name in NAMES and (name in parameters or (has_rest and name in _FOR_KWARGS))


def arguments_for(function: Function, settings: Settings) -> dict[str, Any]:
    """The settings that it names. With **kwargs, also those that differ from DataLoader's."""
    named, usual = defaults(function), Settings(batch_size=None)
    values = {name: getattr(settings, name) for name in NAMES if takes(function, name)}
    always = {*named, "num_workers"} - ({"batch_size"} if settings.batch_size is None else set())
    return {k: value for k, value in values.items() if k in always or value != getattr(usual, k)}


def call(function: Function, settings: Settings, others: Mapping[str, Any]) -> Any:
    arguments = {**arguments_for(function, settings), **others}
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError as error:
        raise UsageError(f"Can't call the loader function: {error}. Check its arguments.") from None
    batches = function(**arguments)
    if not hasattr(batches, "__iter__"):
        kind = type(batches).__name__
        raise UsageError(f"The loader function gave a {kind}. Return an iterable of batches.")
    return batches
