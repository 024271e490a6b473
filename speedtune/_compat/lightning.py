"""Keeps settings alive where Lightning builds a loader again, to give it a DistributedSampler.

Lightning replays the arguments that it saw a constructor get. A copy's are those of its original.
"""

import inspect
import sys
import warnings
from typing import Any

from torch.utils.data import DataLoader

from speedtune.errors import SpeedtuneWarning
from speedtune.notices import warning
from speedtune.settings import IN_LOADER

_SETTINGS = (*IN_LOADER, "timeout", "multiprocessing_context")


def record_arguments(thing: Any, **arguments: Any) -> None:
    """Has Lightning rebuild `thing` from these."""
    saved = {"args": (), "arg_names": (), "kwargs": arguments, "default_kwargs": {}}
    vars(thing).update({f"__pl_saved_{name}": value for name, value in saved.items()})


def _sets_itself(kind: type, argument: str) -> bool:
    """Whether a subclass's constructor names one of DataLoader's arguments itself."""
    own = kind.__mro__[: kind.__mro__.index(DataLoader)]
    inits = (inspect.unwrap(vars(each)["__init__"]) for each in own if "__init__" in vars(each))
    return any(
        repr(argument) in repr(init.__code__.co_consts)
        for init in inits
        if inspect.isfunction(init)
    )


def keep_through_rebuild(loader: DataLoader[Any], original: DataLoader[Any]) -> None:
    state = vars(loader)
    recorded = [name for name in state if name.startswith("__pl_")]
    if type(loader) is DataLoader:  # Without the record, Lightning goes by the attributes.
        for name in recorded:
            del state[name]
        return
    parameters = inspect.signature(type(loader)).parameters
    has_rest = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    takes_no_mark = f"{type(loader).__name__}'s constructor takes no timeout"
    if not recorded:
        uses_lightning = {"lightning", "pytorch_lightning"} & sys.modules.keys()
        if (
            uses_lightning
            and "num_workers" in parameters
            and not (has_rest or "timeout" in parameters)
        ):
            _warn(takes_no_mark)
        return
    if not all(f"__pl_saved_{name}" in state for name in ("args", "arg_names", "kwargs")):
        return _warn("this Lightning version stores a loader's arguments in an unknown way")
    given = dict(zip(state["__pl_saved_arg_names"], state["__pl_saved_args"], strict=False))

    def can_pass(name: str) -> bool:
        is_known = name in parameters or name in state["__pl_saved_kwargs"]
        return is_known or (has_rest and not _sets_itself(type(loader), name))

    if not can_pass("timeout"):  # Without the mark in it, other workers could change the training.
        return _warn(takes_no_mark)
    current = {
        name: getattr(loader, name)
        for name in _SETTINGS
        if can_pass(name)
        and (name in parameters or getattr(loader, name) is not getattr(original, name))
    }
    positional = [current.pop(name, value) for name, value in given.items()]
    state["__pl_saved_args"] = (*positional, *state["__pl_saved_args"][len(positional) :])
    state["__pl_saved_kwargs"] = state["__pl_saved_kwargs"] | current


def _warn(cause: str) -> None:
    warnings.warn(warning("lightning-rebuild", cause=cause).text, SpeedtuneWarning, stacklevel=5)
