"""Keeps settings alive where Lightning builds a loader again, to give it a DistributedSampler.

Lightning replays the arguments that it saw a constructor get. A copy's are those of its original.
"""

import inspect
import warnings
from typing import Any

from torch.utils.data import DataLoader

from speedtune.errors import SpeedtuneWarning
from speedtune.notices import warning
from speedtune.settings import IN_LOADER

_CONTEXT = "multiprocessing_context"
_SETTINGS = ("dataset", *IN_LOADER, "timeout", _CONTEXT)


def record_arguments(thing: Any, **arguments: Any) -> None:
    """Has Lightning rebuild `thing` from these."""
    saved = {"args": (), "arg_names": (), "kwargs": arguments, "default_kwargs": {}}
    vars(thing).update({f"__pl_saved_{name}": value for name, value in saved.items()})


def _sets_context(kind: type) -> bool:
    """Whether a subclass's constructor names that argument itself."""
    own = kind.__mro__[: kind.__mro__.index(DataLoader)]
    inits = (inspect.unwrap(vars(each)["__init__"]) for each in own if "__init__" in vars(each))
    return any(
        _CONTEXT in repr(init.__code__.co_consts) for init in inits if inspect.isfunction(init)
    )


def keep_through_rebuild(loader: DataLoader[Any], original: DataLoader[Any]) -> None:
    state = vars(loader)
    recorded = [name for name in state if name.startswith("__pl_")]
    if not recorded:
        return
    if type(loader) is DataLoader:  # Without the record, Lightning goes by the attributes.
        for name in recorded:
            del state[name]
        return
    if not all(f"__pl_saved_{name}" in state for name in ("args", "arg_names", "kwargs")):
        return warnings.warn(warning("lightning-rebuild").text, SpeedtuneWarning, stacklevel=4)
    given = dict(zip(state["__pl_saved_arg_names"], state["__pl_saved_args"], strict=False))
    parameters = inspect.signature(type(loader)).parameters
    has_rest = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    current = {
        name: getattr(loader, name)
        for name in _SETTINGS
        if name in parameters or (has_rest and getattr(loader, name) is not getattr(original, name))
    }
    if _CONTEXT not in {*parameters, *state["__pl_saved_kwargs"]} and _sets_context(type(loader)):
        current.pop(_CONTEXT, None)
    positional = [current.pop(name, value) for name, value in given.items()]
    if len(positional) < len(state["__pl_saved_args"]) or "dataset" not in parameters:
        current.pop("dataset", None)
    state["__pl_saved_args"] = (*positional, *state["__pl_saved_args"][len(positional) :])
    state["__pl_saved_kwargs"] = state["__pl_saved_kwargs"] | current
