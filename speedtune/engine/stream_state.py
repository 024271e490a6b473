"""Whether a script uses a stream's `state_dict`, which Hugging Face's streams all have."""

import ast
import functools
import linecache
import os
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from traceback import walk_stack
from typing import Any

import torch

from speedtune._compat import torchdata
from speedtune._compat.dataloader import Loader
from speedtune.common.user_code import is_users, parsed
from speedtune.loading.build import has_state, is_stream
from speedtune.state.reachable import Reachable
from speedtune.state.walk import Found

_METHODS = ("state_dict", "load_state_dict")
# For a name that has no value yet, such as a parameter of the function that saves.
_NO_DATA = re.compile(r"model|module|net$|optim|(^|_)opt($|_)|sched|scaler|(^|_)ema|^self$|^super$")
_WATCHED: dict[int, Callable[[], None]] = {}


def unfollowed_part(loader: Loader) -> Found | None:
    """The part of a stream whose `state_dict` would stand still once it had workers."""
    if loader.num_workers or not is_stream(loader) or torchdata.is_stateful(loader):
        return None
    parts = Reachable({"dataset": loader.dataset}).objects
    return next((each for each in parts if has_state(each.thing)), None)


def _owners(tree: ast.AST) -> Iterator[ast.expr]:
    """Each expression whose state the code takes or sets, or hands to a library that will."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr in _METHODS:
            yield node.value
        elif isinstance(node, ast.Call):
            if getattr(node.func, "attr", "") == "register_for_checkpointing":
                yield from node.args
            elif any(getattr(each, "value", "") in _METHODS for each in node.args[1:2]):
                yield from node.args[: getattr(node.func, "id", "") in ("getattr", "hasattr")]


def _may_be_data(owner: ast.expr, scopes: list[Any]) -> bool:
    owner = owner.func if isinstance(owner, ast.Call) else owner
    name = getattr(owner, "id", None) or getattr(owner, "attr", None) or ast.unparse(owner)
    values = [scope[name] for scope in scopes if isinstance(owner, ast.Name) and name in scope]
    if any(map(has_state, values)):
        return True
    is_known = any(hasattr(type(each), "state_dict") for each in values)
    is_wrapper = any(
        hasattr(type(v), "__iter__") and not isinstance(v, torch.nn.Module) for v in values
    )
    return is_wrapper or not (is_known or _NO_DATA.search(name.lower()))


def line_that_may_use_it() -> str | None:
    """The first line of the user's own code that may. What can't be ruled out counts."""
    frames = [frame for frame, _ in walk_stack(sys._getframe(1))]
    own = [f for f in frames if is_users(str(f.f_globals.get("__name__")), f.f_code.co_filename)]
    modules = {frame.f_code.co_filename: frame.f_globals for frame in own}
    for name, module in list(sys.modules.items()):
        names = object.__getattribute__(module, "__dict__") if type(module) is type(sys) else {}
        if isinstance(file := names.get("__file__"), str) and is_users(name, file):
            modules.setdefault(file, names)
    for file, names in modules.items():
        if any(
            "state_dict" in line or "checkpointing" in line for line in linecache.getlines(file)
        ):
            scopes = [names, *(each.f_locals for each in own if each.f_code.co_filename == file)]
            for owner in _owners(parsed(file)):
                if _may_be_data(owner, scopes):
                    return f"{file}:{owner.lineno}"
    return None


def watch(stream: Any, used: Callable[[], None]) -> None:
    """Calls `used()` if this process takes the stream's state after all."""
    kind, pid = type(stream), os.getpid()
    if id(stream) not in _WATCHED:
        weakref.finalize(stream, _WATCHED.pop, id(stream))
    _WATCHED[id(stream)] = used
    if not hasattr(stock := kind.state_dict, "watched"):

        @functools.wraps(stock)
        def state_dict(own: Any, *args: Any, **kwargs: Any) -> Any:
            if id(own) in _WATCHED and os.getpid() == pid:
                _WATCHED[id(own)]()
            return stock(own, *args, **kwargs)

        vars(state_dict)["watched"] = True
        kind.state_dict = state_dict
