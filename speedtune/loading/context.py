"""The multiprocessing context that sets up a tuned loader's workers.

Trainers that build a loader again pass its context on. The dataset, `collate_fn` and
`worker_init_fn` can therefore stay the user's own objects.
"""

import ctypes
import gc
import itertools
import multiprocessing
import os
import socket
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.context import BaseContext
from multiprocessing.queues import Queue
from typing import Any

import torch
from torch.utils.data import get_worker_info

from speedtune._compat.dataloader import worker_arguments
from speedtune._compat.workers import replace_shared_storage, starts_another_epoch
from speedtune.common.stand_in import innermost
from speedtune.loading import pipelines
from speedtune.loading.buffers import packing
from speedtune.loading.buffers.pool import Borrower, Pool, can_reuse_buffers
from speedtune.loading.sample_cache.cache import Ticket, cache_in
from speedtune.state.generators import TransformGenerators

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_RUNNING: "weakref.WeakValueDictionary[int, _Worker]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


def _keep_heap() -> None:
    """Otherwise glibc returns each batch's memory to the system, and faults it in again."""
    with suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)  # The most that it allows.
        mallopt(_M_TRIM_THRESHOLD, 2**30)


def _collate_into(pool: Pool) -> None:
    def storage(size: int) -> torch.UntypedStorage:
        with suppress(OSError):
            if size >= packing.LENT_BYTES:
                return pool.storage(size)
        return torch.UntypedStorage(size)

    replace_shared_storage(storage)


def _arrived(number: int, packed: Any, item: Any, news: list[Any], resumes: bool) -> Any:
    worker = _RUNNING[number]
    if news:
        worker.cache.learn(news)
    if resumes:
        worker.cache.resume()
    return packing.unpack(worker.borrower, *packed) if packed else item


@dataclass
class _Delivery:
    parts: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, self.parts


@dataclass
class _Start:
    """Runs in a new worker, in place of DataLoader's own `target`."""

    target: Callable[..., object]
    number: int
    parent: int
    channel: socket.socket | None
    ticket: Ticket | None
    reseeds: bool

    def __call__(self, *args: Any) -> None:
        if os.getpid() != self.parent:  # Some libraries' contexts start threads.
            gc.freeze()  # A full collection would write to every inherited object, and so copy it.
            self._set_up(args)
            if self.reseeds:
                seed, data = worker_arguments(self.target, args)
                TransformGenerators({k: innermost(v) for k, v in data.items()}).seed(seed)
        self.target(*args)

    def _set_up(self, args: tuple[Any, ...]) -> None:
        pool = Pool(self.channel) if self.channel else None
        if pool:
            _keep_heap()
            _collate_into(pool)
            pipelines.fuse_normalising()
        cache, results = cache_in(args), _results_queue(args)
        if cache and self.ticket:
            cache.join(self.ticket)
        if not (pool or cache):
            return
        put = results.put

        def send(item: Any, *rest: Any, **named: Any) -> None:
            packed, news = None, cache.news() if cache else []
            with suppress(Exception):  # What can't be packed travels, or fails, as it would have.
                packed = pool and packing.pack(item, pool)
            resumes = bool(cache) and starts_another_epoch(item) and _is_first_worker()
            if packed or news or resumes:
                item = _Delivery((self.number, packed, None if packed else item, news, resumes))
            put(item, *rest, **named)

        results.put = send


def _is_first_worker() -> bool:
    return getattr(get_worker_info(), "id", 0) == 0


def _results_queue(args: tuple[Any, ...]) -> Any:
    return next((each for each in reversed(args) if issubclass(type(each), Queue)), None)


class _Worker:
    """A process, and the receiver's end of what it sends."""

    def __init__(
        self, context: "WorkerContext", target: Callable[..., object], args: tuple[Any, ...]
    ) -> None:
        number, cache = next(_NUMBERS), cache_in(args)
        ticket = cache.ticket(_results_queue(args)) if cache else None
        near = far = None
        if context.reuse_buffers and can_reuse_buffers():
            near, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
        start = _Start(target, number, os.getpid(), far, ticket, context.reseeds)
        process = (context.base or multiprocessing).Process(target=start, args=args)
        borrower = near and Borrower(near)
        close = weakref.finalize(self, borrower.close if borrower else lambda: None)
        close.atexit = False
        vars(self).update(process=process, far=far, cache=cache, borrower=borrower, _close=close)
        _RUNNING[number] = self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.process, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.process, name, value)

    def start(self) -> None:
        try:
            self.process.start()
        finally:
            if self.far:
                self.far.close()

    def join(self, timeout: float | None = None) -> None:
        self.process.join(timeout)
        self._close()


def _forget_others() -> None:
    """A new process would keep the buffers of its parent's workers alive."""
    for worker in list(_RUNNING.values()):
        worker._close()


@dataclass(frozen=True)
class WorkerContext(BaseContext):
    """Starts workers as `base` does, or as multiprocessing does by default."""

    base: Any = None
    reuse_buffers: bool = False
    reseeds: bool = False  # Whether transforms get new seeds, since the user wrote no workers.

    @property
    def _name(self) -> Any:  # type: ignore[override, unused-ignore]
        return self.get_start_method()

    def get_context(self, method: str | None = None) -> Any:
        return (self.base or multiprocessing).get_context(method)

    def get_start_method(self, allow_none: bool = False) -> Any:
        return (self.base or multiprocessing).get_start_method(allow_none)

    def Process(
        self, *, target: Callable[..., object], args: tuple[Any, ...] = (), **named: Any
    ) -> Any:
        base = self.base or multiprocessing
        if named or _results_queue(tuple(args)) is None:  # It is no DataLoader that asks.
            return base.Process(target=target, args=args, **named)
        return _Worker(self, target, args)


def own_context(context: Any) -> Any:
    """The context that the user gave, if any."""
    return context.base if isinstance(context, WorkerContext) else context


def started_by(context: Any, base: BaseContext) -> BaseContext:
    """`context`'s set-up, for the processes of `base`."""
    return replace(context, base=base) if isinstance(context, WorkerContext) else base


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_others)
