"""What multiprocessing has no public way to do with a process that is running already."""

import multiprocessing.context
import multiprocessing.process
import os
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import heap, resource_sharer
from typing import Any

from speedtune.common.patching import replaced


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


def sentinel_pipes(process: Any) -> set[int]:
    """The inodes of the two with which it and its parent each notice the other's end."""
    with suppress(AttributeError, OSError, TypeError):  # It has not started, or has been closed.
        return {os.fstat(fd).st_ino for fd in process._popen.finalizer._args}
    return set()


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


@contextmanager
def closing_shared_arrays() -> Iterator[None]:
    """A shared array that is unpickled inside closes its descriptor once it is freed.
    multiprocessing leaves that open, as it expects a process to be sent only one set."""
    stock = vars(heap).get("rebuild_arena")
    if stock is None:  # Windows has no descriptors for them.
        yield
        return

    def rebuild(*arguments: Any) -> Any:
        arena = stock(*arguments)
        weakref.finalize(arena, os.close, arena.fd)
        return arena

    with replaced(heap, "rebuild_arena", rebuild):
        yield
