"""Watches and ends the workers of a running epoch, and lets a process pose as a worker."""

import functools
import itertools
import multiprocessing.util
import os
import queue
import selectors
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from traceback import walk_tb
from types import TracebackType
from typing import Any, NamedTuple

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import IterDataPipe, MapDataPipe, dataloader

from speedtune._compat.contracts import guarded, parameters_of
from speedtune.common.patching import replaced

_torch: Any = dataloader


class WatchedWorkerInfo(_torch._utils.worker.WorkerInfo):  # type: ignore[misc]
    """torch's own record, which also notes whether anyone asks for the worker count."""

    asked = False

    def __getattribute__(self, name: str) -> Any:
        if name == "num_workers":
            object.__setattr__(self, "asked", True)
        return super().__getattribute__(name)


def watch_worker_seed(asked: Callable[[], None]) -> None:
    """For the rest of this worker, `asked()` runs whenever its seed is read from its record."""
    module = _torch._utils.worker
    if type(module._worker_info) is not module.WorkerInfo:
        return

    class Info(module.WorkerInfo):  # type: ignore[misc, name-defined]
        __slots__ = ()

        def __getattribute__(self, name: str) -> Any:
            if name in ("seed", "rng"):
                asked()
            return super().__getattribute__(name)

    object.__setattr__(module._worker_info, "__class__", Info)


class LoopArguments:
    """What torch's and torchdata's worker loops start with. `check_contracts` checks the order."""

    @guarded()
    def __init__(self, args: tuple[Any, ...]) -> None:
        # Later versions of torch put the dataset in a list, which the loop empties.
        names = parameters_of(_torch._utils.worker._worker_loop)
        self._is_held = "dataset_holder" in names and len(args) == len(names)  # Not torchdata's.
        self.dataset = args[1][0] if self._is_held else args[1]
        self._args = [None if place in (1, 6, 9) else each for place, each in enumerate(args)]
        self.task_queue = args[2]
        self.result_queue = args[3]
        self.collate_fn = args[6]
        self.epoch_seed: int = args[8]
        self.worker_init_fn = args[9]
        self.worker_id: int = args[10]

    def replace_data(self, dataset: Any, collate_fn: Any, worker_init_fn: Any) -> None:
        self.dataset, self.collate_fn, self.worker_init_fn = dataset, collate_fn, worker_init_fn

    def as_tuple(self) -> tuple[Any, ...]:
        """With any changes to `dataset`, `collate_fn`, `epoch_seed` and `worker_init_fn`."""
        args = list(self._args)
        args[1] = [self.dataset] if self._is_held else self.dataset
        args[6], args[8], args[9] = self.collate_fn, self.epoch_seed, self.worker_init_fn
        return tuple(args)


@guarded()
def parent_watch() -> Callable[[], bool]:
    """For a worker: a function that tells whether its parent is alive, as torch's loop does."""
    is_alive: Callable[[], bool] = _torch._utils.worker.ManagerWatchdog().is_alive
    return is_alive


def is_task(message: Any) -> bool:
    """Whether a message to a worker is `(task_id, index)`."""
    return type(message) is tuple and len(message) == 2 and type(message[0]) is int


def is_batch(message: Any) -> bool:
    """Whether a message from a worker is `(task_id, batch)`, and no error or end of a stream."""
    signals = (ExceptionWrapper, _torch._utils.worker._IterableDatasetStopIteration)
    return is_task(message) and not issubclass(type(message[1]), signals)


def is_error(message: Any) -> bool:
    """Whether a message from a worker is `(task_id, error)`."""
    return is_task(message) and issubclass(type(message[1]), ExceptionWrapper)


def starts_another_epoch(message: Any) -> bool:
    """Whether a message to a persistent worker says so."""
    return isinstance(message, _torch._utils.worker._ResumeIteration)


def confirms_another_epoch(message: Any) -> bool:
    """Whether a persistent worker's `message` does. It gets no task before that has arrived."""
    return type(message) is tuple and bool(message) and starts_another_epoch(message[0])


@guarded()
def send_task(epoch: Any, worker_id: int, task_id: int, task: Any) -> None:
    """To a worker of an epoch whose own sampler is empty."""
    epoch._index_queues[worker_id].put((task_id, task))


@guarded()
def receive_answer(epoch: Any) -> tuple[int, Any]:
    """The next task's id and answer, from any worker. Raises as that epoch would while it waits."""
    task_id, answer = epoch._get_data()
    return task_id, answer


def raise_if_error(answer: Any) -> None:
    if issubclass(type(answer), ExceptionWrapper):
        answer.reraise()


def is_from_worker(error: BaseException) -> bool:
    """Whether torch has raised it in place of a worker's."""
    *_, (innermost, _) = walk_tb(error.__traceback__)
    return innermost.f_code is ExceptionWrapper.reraise.__code__


def is_timeout(error: BaseException) -> bool:
    """Whether `receive_answer` has waited as long as the loader's `timeout` allows."""
    return type(error) is RuntimeError and str(error).startswith("DataLoader timed out")


def is_datapipe(dataset: Any) -> bool:
    return isinstance(dataset, IterDataPipe)


def is_any_datapipe(dataset: Any) -> bool:
    """torch wraps the worker_init_fn of either kind."""
    return isinstance(dataset, IterDataPipe | MapDataPipe)


@contextmanager
def posing_as(info: Any) -> Iterator[None]:
    """`get_worker_info()` gives `info` inside."""
    with replaced(_torch._utils.worker, "_worker_info", info):
        yield


def act_as_worker(loader: Any, info: Any) -> object:
    """`get_worker_info()` gives `info` from now on, and the loader's worker_init_fn runs."""
    init = loader.worker_init_fn
    with guarded():
        _torch._utils.worker._worker_info = info
        if is_datapipe(loader.dataset):
            return _torch._sharding_worker_init_fn(init, 1, 0, info.id)
    return init and init(info.id)


def half_started_epoch(error: BaseException) -> Any:
    """The epoch whose start `error` cut off, if it got as far as having workers and pipes."""
    owners = (frame.f_locals.get("self") for frame, _ in walk_tb(error.__traceback__))
    return next((owner for owner in owners if hasattr(owner, "_index_queues")), None)


@guarded()
def stop_torch_watching(epoch: Any) -> None:
    """Its watch is a signal handler, which could raise in the middle of the user's step."""
    if epoch._worker_pids_set:
        _torch._utils.signal_handling._remove_worker_pids(id(epoch))
        epoch._worker_pids_set = False


class Parts(NamedTuple):
    """Those of an epoch with workers."""

    processes: list[Any]
    answers: Any  # The queue that they all write to.
    done: Any  # The event that tells them to end.


@guarded()
def supervise(epoch: Any, receive: Callable[[Any, float], Any]) -> Parts:
    """From now on the epoch waits by `receive(epoch, seconds)`, which gives None for nothing."""
    stop_torch_watching(epoch)
    reference = weakref.ref(epoch)  # A script ends an epoch by dropping it.

    def try_get(timeout: float = 5.0) -> tuple[bool, Any]:
        message = receive(reference(), timeout)
        return message is not None, message

    def end(*queues: Any) -> None:
        for process in parts.processes if reference() is not None else ():  # Or torch is at it.
            process.kill()
        for closed in (each for each in queues if each._closed and each._thread):
            # Its thread must not be left to remove the semaphores, since an exit can cut that off.
            with suppress(RuntimeError):  # This is that thread.
                closed._thread.join(0.1)

    vars(epoch)["_try_get_data"] = try_get
    parts = Parts(list(epoch._workers), epoch._worker_result_queue, epoch._workers_done_event)
    # At exit, multiprocessing removes its semaphores before it ends its processes, and a worker
    # that was still starting would print a traceback. Until then this holds the queues. If they
    # were collected in one cycle with the epoch, they would close before the workers are told.
    multiprocessing.util.Finalize(epoch, end, (*epoch._index_queues, parts.answers), exitpriority=1)
    return parts


def next_message(epoch: Any, seconds: float) -> Any:
    """From any worker, or None if none comes in that time."""
    try:
        return epoch._data_queue.get(timeout=seconds)
    except queue.Empty:
        return None


def active_processes(epoch: Any) -> list[Any]:
    """Without those that have reached the end of their streams."""
    return list(itertools.compress(epoch._workers, epoch._workers_status))


def complete_message(answers: Any) -> None:
    """Sends zeros, for a reader that waits for the rest of a dead worker's message."""
    with suppress(OSError, ValueError), selectors.DefaultSelector() as pipe:
        pipe.register(answers._writer, selectors.EVENT_WRITE)
        if pipe.select(0.01):
            os.write(answers._writer.fileno(), bytes(512))  # Any pipe takes so many at once.


@guarded()
def watch_workers(epoch: Any, polled: Callable[[bool], None]) -> None:
    """Takes over from torch's watch: `polled(arrived)` runs every 50 ms while a batch is due."""
    stop_torch_watching(epoch)
    try_get = epoch._try_get_data

    @guarded()
    def poll(*_: Any, **__: Any) -> Any:
        arrived, data = try_get(0.05)
        polled(arrived)
        return arrived, data

    vars(epoch)["_try_get_data"] = poll


@guarded()
def preparing_pin_threads(prepare: Callable[[], None]) -> AbstractContextManager[None]:
    """A pin thread that starts inside this block calls `prepare()` first."""
    module = _torch._utils.pin_memory
    stock = module._pin_memory_loop

    @functools.wraps(stock)
    def loop(*args: Any, **kwargs: Any) -> None:
        prepare()
        stock(*args, **kwargs)

    return replaced(module, "_pin_memory_loop", loop)


def is_pin_thread(traceback: TracebackType | None) -> bool:
    return any(frame.f_code.co_name == "_pin_memory_loop" for frame, _ in walk_tb(traceback))


@guarded()
def end_blocked_read(epoch: Any) -> None:
    """Frees a caller that waits for the rest of a dead worker's message."""
    epoch._worker_result_queue._writer.close()


@guarded()
def stop_workers(epoch: Any, kill: Callable[[], None] | None = None) -> None:
    """Ends an epoch by torch's own shutdown, or else by `kill`, since a dead worker may hold a
    lock that the shutdown would wait on for good."""
    vars(epoch).pop("_try_get_data", None)
    stop_torch_watching(epoch)
    if not kill:
        epoch._shutdown_workers()
    elif not epoch._shutdown:
        epoch._shutdown = True
        if pin_thread := getattr(epoch, "_pin_memory_thread", None):
            epoch._pin_memory_thread_done_event.set()
        kill()
        end_blocked_read(epoch)
        if pin_thread:
            pin_thread.join(1)
        for tasks in epoch._index_queues:
            tasks._buffer.clear()  # Its feeder thread can't end while it is blocked on a full pipe.
            while os.name == "posix" and tasks._reader.poll(0.002):
                os.read(tasks._reader.fileno(), 2**20)
            tasks.close()
    # Frees its pipes and batches now, even if a traceback still holds the epoch.
    vars(epoch).update(_index_queues=[], _task_info={}, _data_queue=None)


@guarded()
def replace_shared_storage(make: Callable[[int], torch.UntypedStorage | None]) -> None:
    """From now on `make(bytes)` gives the memory that collate functions stack into in a worker,
    or None to leave that to torch."""
    kind: Any = torch.UntypedStorage
    stock = kind._new_shared

    def new_shared(size: int, *, device: Any = "cpu") -> Any:
        storage = make(size) if torch.device(device).type == "cpu" else None
        return stock(size, device=device) if storage is None else storage

    kind._new_shared = staticmethod(new_shared)
