"""Predicts a running sampler, by letting a forked copy of it run ahead.

Only a fork can copy a generator in the middle of its work, along with the random state it uses.
"""

import collections
import logging
import multiprocessing
import os
import pickle
import random
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch

from speedtune._compat.dataloader import Loader
from speedtune.isolation import descriptors
from speedtune.isolation.processes import ChildProcesses
from speedtune.isolation.read_samples import digest
from speedtune.isolation.reader_process import dumps
from speedtune.loading.build import order_name
from speedtune.state.reachable import Reachable

_PATIENCE_SECONDS = 1.0
_MESSAGE_SECONDS, _MESSAGE_ITEMS = 0.002, 32
_ANY_DESCRIPTOR = range(2**31)
_CHANGES = {f"os.{name}" for name in ("rename", "remove", "rmdir", "mkdir", "truncate", "system")}


def why_no_copy(loader: Loader) -> str | None:
    """Why its sampler can't be predicted, if that is known beforehand."""
    if "fork" not in multiprocessing.get_all_start_methods():
        return "this system can't fork, so the sampler can't be predicted. Use speedtune.auto()"
    path = shared_with_copies(loader)
    return path and f"{path} is shared between processes, so the sampler can't be predicted"


def shared_with_copies(loader: Loader) -> str | None:
    """The path of something in the sampler that a fork would share, and so could change."""
    name = order_name(loader)
    for found in Reachable({name: getattr(loader, name)}, skip=[loader.dataset]).objects:
        kind = type(found.thing)
        in_shared_memory = kind is torch.Tensor and found.thing.is_cpu and found.thing.is_shared()
        in_file = isinstance(found.thing, np.memmap) and found.thing.mode in ("r+", "w+")
        if in_shared_memory or in_file or kind.__module__.startswith("multiprocessing"):
            return found.path
    return None


def is_same_index(one: Any, other: Any) -> bool:
    if type(one) is type(other) is list and one and type(one[0]) is type(one[-1]) is int:
        with suppress(Exception):
            return bool(one == other)
    if type(one) is not type(other):
        return False
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(is_same_index, one, other))
    if isinstance(one, dict):
        return is_same_index(list(one.items()), list(other.items()))
    return getattr(one, "shape", 0) == getattr(other, "shape", 0) and digest(one) == digest(other)


def _refuse_changes(event: str, _: Any) -> None:
    if event in _CHANGES:
        raise PermissionError(event)


def _leave_files_alone(pipe: Any) -> None:
    """What the sampler prints or saves, the real one will too. If it needs to, prediction ends."""
    import resource

    caller: Any = multiprocessing.parent_process()
    descriptors.silence(pipe.fileno(), caller.sentinel)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))  # The standard streams, and no new one.
    sys.addaudithook(_refuse_changes)


def _run_ahead(pipe: Any, indices: Iterator[Any], random_state: Any) -> None:
    random.setstate(random_state)  # Python seeds it anew in a fork.
    torch.set_num_threads(1)
    logging.disable()
    _leave_files_alone(pipe)
    items, due = list[bytes](), 0.0
    with suppress(Exception):  # The real one will raise it too, or else this was a wrong guess.
        for index in indices:
            items.append(dumps(index))
            if len(items) == _MESSAGE_ITEMS or time.perf_counter() > due:
                pipe.send(items)
                items, due = [], time.perf_counter() + _MESSAGE_SECONDS
    with suppress(OSError):
        pipe.send(items)
    os._exit(0)  # Without flushing the script's files.


class SamplerCopy:
    """Gives what `indices` would give if nothing disturbed it. It may end early."""

    def __init__(self, indices: Iterator[Any]) -> None:
        self._items, self._stack = collections.deque[bytes](), ExitStack()
        self._ended = False
        inherited = descriptors.inherited(_ANY_DESCRIPTOR)
        with ExitStack() as stack:
            processes = stack.enter_context(ChildProcesses("fork", inherited))
            self._pipe, far = processes.Pipe(duplex=False)
            stack.callback(self._pipe.close)
            with far:
                child = processes.Process(_run_ahead, (far, indices, random.getstate()))
                child.daemon = True
                child.start()
            self._stack = stack.pop_all()

    def __iter__(self) -> "SamplerCopy":
        return self

    def __next__(self) -> Any:
        if not self._items and not self._ended:
            with suppress(EOFError, OSError):
                self._items.extend(self._pipe.recv() if self._pipe.poll(_PATIENCE_SECONDS) else ())
            self._ended = not self._items
        if not self._items:
            raise StopIteration
        return pickle.loads(self._items.popleft())

    def close(self) -> None:
        self._ended = True
        self._stack.close()
