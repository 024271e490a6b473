"""Turns `fuse_transforms` on and off in a process. It imports the rest only when that is needed."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from speedtune.loading.pipelines import V1, V2, Stage, imported, in_turn
from speedtune.state.held import datasets_in

if TYPE_CHECKING:
    from speedtune.loading.images.machine_code import Build

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 0.5  # Between two looks for kernels that another process is compiling.


def images_made() -> int:
    """By Pillow in this process, so far."""
    pillow = imported("PIL.Image", "core")
    return int(pillow.get_stats()["new_count"]) if pillow else 0


def holds_chain(dataset: Any) -> bool:
    """Whether it has a `Compose` of torchvision's, whose images may be tensors from the start."""
    kinds = imported(V1, "Compose"), imported(V2, "Compose")
    if not any(kinds):
        return False
    tables = (getattr(each, "__dict__", {}) for each in datasets_in(dataset).values())
    return any(type(value) in kinds for table in tables for value in list(table.values()))


class _Kernels:
    """Whether this process has them, and the build that it has started if not."""

    def __init__(self) -> None:
        self.problem: str | None = None  # Why it will never have them.
        self._are_loaded = False
        self._build: Build | None = None
        self._next_look = 0.0

    def load(self) -> bool:
        """If they have been compiled."""
        if not (self._are_loaded or self.problem) and time.monotonic() >= self._next_look:
            try:
                from speedtune.loading.images import machine_code, replacements  # noqa: F401

                self._are_loaded = machine_code.load()
            except (ImportError, OSError, RuntimeError) as error:  # As where no code may be mapped.
                logger.debug("The kernels can't be loaded", exc_info=error)
                self.problem = f"{type(error).__name__}: {error}"
            self._next_look = time.monotonic() + _LOOK_SECONDS
        return self._are_loaded

    def prepare(self, *, wait: bool = False) -> bool:
        """Loads them, or else has them compiled. Gives whether they are ready now."""
        if not (self._build or self.load() or self.problem):
            from speedtune.loading.images.machine_code import Build

            try:
                self._build = Build()
            except OSError as error:
                self.problem = f"no process could be started for them ({error})"
        if self._build and (wait or not self._build.is_running):
            self.problem = self._build.problem()
            self._build, self._next_look = None, 0.0
        return self.load()

    def prepare_at_exit(self) -> None:
        """For the next job, where compiling beside this one would not pay."""
        atexit.unregister(self.prepare)
        atexit.register(self.prepare)


class _Switch:
    """Loaders in several threads may each want the replacements for a while."""

    def __init__(self) -> None:
        self.users = 0
        self._lock = threading.RLock()

    def enter(self) -> bool:
        """Gives whether it has turned fusing on, so that `leave` has to follow."""
        if not kernels.load():
            return False
        from speedtune.loading.images import replacements

        with self._lock:
            self.users += 1
            if self.users == 1:
                replacements.install()
        return True

    def leave(self) -> None:
        from speedtune.loading.images import replacements

        with self._lock:
            self.users = max(0, self.users - 1)
            if not self.users:
                replacements.remove()

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        kernels._build = None
        while self.users:
            self.leave()


kernels = _Kernels()
_switch = _Switch()


@contextmanager
def fused(on: bool = True) -> Iterator[None]:
    """For loading in the training process, whose own code sees the libraries as they were."""
    has_entered = on and _switch.enter()
    try:
        yield
    finally:
        if has_entered:
            _switch.leave()


def fuse_in_worker(on: bool) -> None:
    """For all of this process, until the next call."""
    if on and not _switch.users:
        _switch.enter()
    elif _switch.users and not on:
        _switch.leave()


def run_stages(stages: Sequence[Stage], value: Any) -> Any:
    """For a part of a chain."""
    if not _switch.users:
        return in_turn(stages, value)
    from speedtune.loading.images.chains import run_chain

    return run_chain(stages, value)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_switch.after_fork)
