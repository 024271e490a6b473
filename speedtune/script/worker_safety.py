"""What a script can count on without workers, and would lose with them."""

import ast
import collections
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, Dataset, Sampler

from speedtune._compat.dataloader import Loader
from speedtune.common.identity import LIBRARIES
from speedtune.measure.isolation import descriptors
from speedtune.measure.isolation.processes import start_method
from speedtune.measure.survey.shared_state import find_shared_state, parts_of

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
        if is_top and re.search(r"(?<!__main__)\.py$", code.co_filename):
            return not any(
                isinstance(node, ast.If)
                and "__name__" in ast.unparse(node.test)
                and node.lineno <= frame.f_lineno <= (node.end_lineno or 0)
                for node in ast.parse(Path(code.co_filename).read_bytes()).body
            )
        frame = frame.f_back
    return False


def _datasets(thing: Any, depth: int = 4) -> Iterator[Any]:
    """A dataset and those inside it."""
    if hasattr(thing, "__dict__"):
        yield thing
        for part in vars(thing).values() if depth else ():
            for each in part[:64] if type(part) is list else [part]:
                if isinstance(each, Dataset):
                    yield from _datasets(each, depth - 1)


def with_own_files(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    """A worker_init_fn, for files that the script opens after its loader was checked."""
    descriptors.detach(descriptors.inherited(()))
    if worker_init_fn:
        worker_init_fn(worker)


def _put(dataset: Any, names: list[str], values: dict[str, Any]) -> None:
    for name in names:
        if name in values:
            vars(dataset)[name] = values[name]
        else:
            vars(dataset).pop(name, None)


class LazyHandles:
    """Hides what the script's first read opened from workers, which have to open their own."""

    def __init__(self, dataset: Any) -> None:
        self._before = [(each, dict(vars(each))) for each in _datasets(dataset)]
        self._opened: list[tuple[Any, list[str], dict[str, Any]]] = []

    def note_first_read(self) -> None:
        """Where it set a handle, all that it set can be taken back, flags included."""
        for dataset, before in self._before:
            new = {k: v for k, v in vars(dataset).items() if k not in before or before[k] is not v}
            found = new and find_shared_state(DataLoader(list(new.values())))  # type: ignore[arg-type]
            if found and (found.files or found.databases or found.connections):
                self._opened.append((dataset, list(new), before))
        self._before = []

    def forget(self) -> None:
        for opened in self._opened:
            _put(*opened)

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """The script's running epoch gets them back afterwards."""
        kept = [(dataset, names, dict(vars(dataset))) for dataset, names, _ in self._opened]
        self.forget()
        try:
            yield
        finally:
            for each in kept:
                _put(*each)
