"""Predicts any running sampler, by letting a forked copy of it run ahead.

Only a fork can copy a generator in the middle of its work, along with the random state it uses.
"""

import logging
import multiprocessing
import os
import pickle
import random
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from speedtune._compat.dataloader import Loader
from speedtune.isolation import descriptors
from speedtune.isolation.processes import ChildProcesses
from speedtune.isolation.reader_process import dumps
from speedtune.loading.build import order_name
from speedtune.state.reachable import Reachable

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 1.0  # A copy that is silent for longer is given up.
# The copy sends what it has once it has so many batches, or after so long.
_MESSAGE_ITEMS = 32
_MESSAGE_SECONDS = 0.002
_ANY_DESCRIPTOR = range(2**31)
_CHANGES = {f"os.{name}" for name in ("rename", "remove", "rmdir", "mkdir", "truncate", "system")}


def shared_with_forks(loader: Loader) -> str | None:
    """The path of something in the sampler that a fork would share, and so could change."""
    name = order_name(loader)
    for found in Reachable({name: getattr(loader, name)}, skip=[loader.dataset]).objects:
        kind = type(found.thing)
        in_shared_memory = kind is torch.Tensor and found.thing.is_cpu and found.thing.is_shared()
        in_file = isinstance(found.thing, np.memmap) and found.thing.mode in ("r+", "w+")
        if in_shared_memory or in_file or kind.__module__.startswith("multiprocessing"):
            return found.path
    return None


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


def _received(indices: Iterator[Any]) -> Generator[Any, None, None]:
    """Forks, yields None, and then yields what the copy sends. Closing it ends the copy."""
    with ChildProcesses("fork", descriptors.inherited(_ANY_DESCRIPTOR)) as processes:
        pipe, far_end = processes.Pipe(duplex=False)
        with pipe:
            with far_end:
                child = processes.Process(_run_ahead, (far_end, indices, random.getstate()))
                child.daemon = True
                child.start()
            yield None
            with suppress(EOFError, OSError):  # The copy has ended.
                while pipe.poll(_PATIENCE_SECONDS):
                    yield from map(pickle.loads, pipe.recv())


def forked_prediction(indices: Iterator[Any]) -> Generator[Any, None, None]:
    """What `indices` would give from here on if nothing disturbed it. It may end early."""
    prediction = _received(indices)
    try:
        next(prediction)  # The fork has to happen now, before the real sampler moves on.
    except OSError as error:
        logger.debug("no process could be had to predict the sampler: %s", error)
    return prediction
