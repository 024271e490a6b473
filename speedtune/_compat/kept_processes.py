"""What multiprocessing has no public way to do with a process that is running already."""

import multiprocessing.context
import multiprocessing.process
import sys
import types
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from multiprocessing import resource_sharer
from typing import Any


def _children() -> set[Any]:
    children: set[Any] = vars(multiprocessing.process)["_children"]
    return children


def _unwrapped(process: Any) -> Any:
    return vars(process).get("process", process)


def hide(processes: Iterable[Any]) -> None:
    """From `active_children`. multiprocessing then does not end them at exit either."""
    _children().difference_update(map(_unwrapped, processes))


def show(processes: Iterable[Any]) -> None:
    _children().update(map(_unwrapped, processes))


@contextmanager
def as_if_starting() -> Iterator[None]:
    """Inside, this thread can pickle locks and shared arrays, which multiprocessing allows only
    while it starts a process. Windows would need that process's handle, so there it can't."""
    earlier = multiprocessing.context.get_spawning_popen()
    if sys.platform != "win32":
        popen: Any = types.SimpleNamespace(duplicate_for_child=int, DupFd=resource_sharer.DupFd)
        multiprocessing.context.set_spawning_popen(popen)
    try:
        yield
    finally:
        multiprocessing.context.set_spawning_popen(earlier)
