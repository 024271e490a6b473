"""Runs a DataLoader's workers under watch, and ends them whatever state they are in."""

import math
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from traceback import walk_tb
from typing import Any

import torch

from speedtune.loading.build import CONTEXT, Loader
from speedtune.measure.bench.batch_timer import BatchLog
from speedtune.measure.isolation.processes import ChildProcesses
from speedtune.measure.isolation.signals import shielded
from speedtune.records.measurements import TrialFailed

_SHARED_MEMORY = r"shared memory|No space left on device|[Bb]us error|SIGBUS|unable to mmap"
_DESCRIPTORS = r"Too many open files|received 0 items of ancdata"
_MEMORY = r"Cannot allocate memory|Resource temporarily unavailable|MemoryError"


def _stop_torch_watching(iterator: Any) -> None:
    """Its watch is a signal handler, which could raise in the middle of the user's step."""
    if iterator._worker_pids_set:
        torch._C._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False


@dataclass
class WatchedWorkers:
    """`patience` is how long one batch may take before the workers count as hung."""

    loader: Loader
    processes: ChildProcesses
    log: BatchLog
    deadline: float
    patience: float
    launched: float = 0.0
    arrived: int = 0  # Batches received so far, those that came before their turn too.
    shutdown_seconds: float = 0.0
    _iterator: Any = None
    _death: str | None = None
    _hung_at: float = math.inf
    _stuck_at: float = math.inf  # When the watchdog steps in.
    _cut_off: bool = False  # Whether it did. The deaths after that are its own work.

    @contextmanager
    def running(self) -> Iterator[Iterator[Any]]:
        vars(self.loader).update({"_get_iterator": self._start, CONTEXT: self.processes})
        clean, over = False, threading.Event()
        self._watchdog = threading.Thread(target=self._watch, args=(over,), daemon=True)
        try:
            yield self._watched(iter(self.loader))
            clean = True
        except Exception:
            time.sleep(0.05)  # A broken pipe is often noticed before the death that broke it.
            if not self._cut_off:
                self._death = self.processes.death()
            raise
        finally:
            with shielded():
                try:
                    self._stop(clean)
                finally:
                    over.set()
                    if self._watchdog.ident:
                        self._watchdog.join()
                    self._iterator = None

    def fault(self, error: str) -> TrialFailed | None:
        """What the setting did wrong, if that is what lies behind an error from the loader."""
        error += f" {self._death}"
        if re.search(_SHARED_MEMORY, error):
            return TrialFailed("queue", "shared memory ran out")
        if re.search(_DESCRIPTORS, error):
            return TrialFailed("queue", "file descriptors ran out")
        if self._death:
            return TrialFailed("workers", f"a worker {self._death}")
        if re.search(_MEMORY, error):
            return TrialFailed("workers", "the system refused more memory or processes")
        return self._overdue() if self._cut_off else None

    def _overdue(self) -> TrialFailed | None:
        if time.perf_counter() > self._hung_at:
            return TrialFailed("workers", f"a worker hung for {self.patience:.0f} s")
        if time.perf_counter() > self.deadline:
            return TrialFailed("time", "it was too slow to finish in its time")
        return None

    def _watched(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            now = time.perf_counter()
            self._hung_at = now + self.patience
            self._stuck_at = min(self._hung_at, max(now, self.deadline)) + 0.5
            try:
                batch = [next(batches)]
            except StopIteration:
                return
            finally:
                self._stuck_at = math.inf
            yield batch.pop()  # Holds no reference, so the caller decides when it is freed.

    def _start(self) -> Any:
        try:
            iterator = self._iterator = type(self.loader)._get_iterator(self.loader)
        except BaseException as error:  # A half-made iterator has workers and pipes too.
            owners = (frame.f_locals.get("self") for frame, _ in walk_tb(error.__traceback__))
            self._iterator = next((o for o in owners if hasattr(o, "_index_queues")), None)
            raise
        _stop_torch_watching(iterator)
        self.launched = time.perf_counter()
        # A subclass may start its workers only when it is asked for a batch.
        self._hung_at, self._stuck_at = self.launched + self.patience, math.inf
        self._watchdog.start()
        try_get = iterator._try_get_data  # type: ignore[attr-defined]

        def watchful(timeout: float = 0.0) -> Any:
            arrived, data = try_get(0.05)
            self.arrived += arrived
            if not arrived and (failure := self._overdue()):
                raise failure
            return arrived, data

        vars(iterator)["_try_get_data"] = watchful
        return iterator

    def _watch(self, over: threading.Event) -> None:
        """Frees the caller from a read or a join that has no timeout, as on a worker that died
        halfway through a message."""
        while not over.wait(0.25):
            if time.perf_counter() > self._stuck_at:
                self._death, self._cut_off = self.processes.death(), True
                for child in self.processes.children:
                    child.kill()
                self._iterator._worker_result_queue._writer.close()
                return

    def _stop(self, clean: bool) -> None:
        """Lets each worker finish the sample that it is on, then times an idle shutdown."""
        iterator, self._stuck_at = self._iterator, math.inf
        del vars(self.loader)["_get_iterator"]
        workers = self.log.workers
        workers["stop"] = 1
        give_up = time.perf_counter() + (2.0 if clean else 0.2)
        give_up = min(give_up, max(self.deadline, time.perf_counter() + 0.05))
        while workers["busy"].any() and time.perf_counter() < give_up:
            time.sleep(0.002)
        if iterator is None:
            return
        vars(iterator).pop("_try_get_data", None)
        _stop_torch_watching(iterator)
        start = time.perf_counter()
        if clean and not workers["busy"].any() and not self.processes.death():
            self._stuck_at = start + 1 + 0.1 * len(workers)
            iterator._shutdown_workers()
        elif not iterator._shutdown:
            # A dead worker may hold a lock that torch's shutdown would wait on for good.
            iterator._shutdown = True
            if hasattr(iterator, "_pin_memory_thread"):
                iterator._pin_memory_thread_done_event.set()
                iterator._pin_memory_thread.join(0.1)
            self.processes.kill()
            iterator._worker_result_queue._writer.close()  # Ends a read that was cut off.
            for queue in iterator._index_queues:
                # Its feeder thread can't end while it is blocked on a full pipe.
                queue._buffer.clear()
                while os.name == "posix" and queue._reader.poll(0.002):
                    os.read(queue._reader.fileno(), 2**20)
                queue.close()
        self.shutdown_seconds = time.perf_counter() - start
        # Frees its pipes and batches now, even if a traceback still holds the iterator.
        vars(iterator).update(_index_queues=[], _task_info={}, _data_queue=None)
