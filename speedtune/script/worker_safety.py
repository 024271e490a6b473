"""What a script can count on without workers, and would lose with them."""

import ast
import collections
import sys
import types
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset, Sampler

from speedtune._compat.dataloader import Loader
from speedtune.common.identity import LIBRARIES
from speedtune.measure.isolation.processes import start_method
from speedtune.measure.survey.shared_state import parts_of

Footprint = dict[str, Any]
_CONTAINERS = (dict, list, set, collections.deque)
_MOST_PARTS = 1000


def _inside(path: str, thing: Any) -> Iterable[tuple[str, Any]]:
    """Libraries' own objects are left shut, since they hold harmless caches."""
    kind = type(thing)
    if issubclass(kind, (*_CONTAINERS, tuple)):
        return parts_of(path, thing) if len(thing) <= 16 else ()
    home = getattr(sys.modules.get(kind.__module__), "__file__", None)
    is_own = kind.__module__ == "__main__" or (home and not home.startswith(LIBRARIES))
    if is_own or issubclass(kind, types.FunctionType | types.MethodType | partial):
        return parts_of(path, thing)
    if issubclass(kind, Dataset | Sampler) or kind.__name__ == "Compose":
        return ((f"{path}.{name}", part) for name, part in vars(thing).items())
    return ()


def footprint(loader: Loader, *names: str) -> Footprint:
    """The numbers, strings and container sizes under these attributes of `loader`."""
    found, seen = Footprint(), set[int]()
    queue = collections.deque((name, getattr(loader, name)) for name in names)
    while queue and len(seen) < _MOST_PARTS:
        path, thing = queue.popleft()
        if type(thing) in (bool, int, float, str):
            found.setdefault(path, repr(thing)[:200])  # An object comes before its class.
        elif id(thing) not in seen:
            seen.add(id(thing))
            with suppress(Exception):
                if issubclass(type(thing), _CONTAINERS):
                    found.setdefault(path, len(thing))
                queue.extend(_inside(path, thing))
    return found


def moved(before: Footprint, after: Footprint) -> str | None:
    """The first path whose value has changed."""
    return next((path for path, value in before.items() if after.get(path, value) != value), None)


def would_run_again(loader: Loader) -> bool:
    """Whether a worker that is not forked would get to this point by importing the script."""
    if loader.num_workers or start_method(loader.multiprocessing_context) == "fork":
        return False
    frame: Any = sys._getframe()
    while frame:
        code = frame.f_code
        is_top = code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"
        if (
            is_top
            and code.co_filename.endswith(".py")
            and not code.co_filename.endswith("__main__.py")
        ):
            return not any(
                isinstance(node, ast.If)
                and "__name__" in ast.unparse(node.test)
                and node.lineno <= frame.f_lineno <= (node.end_lineno or 0)
                for node in ast.parse(Path(code.co_filename).read_bytes()).body
            )
        frame = frame.f_back
    return False
