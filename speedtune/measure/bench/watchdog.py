"""Runs a DataLoader's workers under watch, and ends them whatever state they are in."""

import math
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from speedtune._compat import workers
from speedtune._compat.dataloader import Loader, copied, replace_start
from speedtune.engine.trial import TrialEpoch
from speedtune.engine.workers.pool import UnsendableBatch
from speedtune.engine.workers.worker import WorkerSetup
from speedtune.errors import last_line
from speedtune.isolation.deadlocks import AFTER_FORK, DeadlockWatch
from speedtune.isolation.processes import ChildProcesses
from speedtune.isolation.signals import shielded
from speedtune.measure.bench.batch_timer import BatchLog
from speedtune.measure.step.runner import unpinnable
from speedtune.records.measurements import Fault, TrialFailed

_SHARED_MEMORY = r"shared memory|No space left on device|[Bb]us error|SIGBUS|unable to mmap"
_DESCRIPTORS = r"Too many open files|received 0 items of ancdata"
_GRADIENTS = r"non-leaf tensor which requires_grad|support automatic differentiation"
_MEMORY = r"Cannot allocate memory|Resource temporarily unavailable|MemoryError"


@dataclass
class WatchedWorkers:
    """`patience` is how long one batch may take before the workers count as hung."""

    loader: Loader
    setup: WorkerSetup
    processes: ChildProcesses
    log: BatchLog
    deadline: float
    patience: float
    launched: float = 0.0
    arrived: int = 0  # Batches received so far, those that came before their turn too.
    shutdown_seconds: float = 0.0
    _epoch: TrialEpoch | None = None
    _iterator: Any = None  # torch's own.
    _death: str | None = None
    _pin_thread_error: str = ""
    _hung_at: float = math.inf
    _stuck_at: float = math.inf  # When the watchdog steps in.
    _cut_off: bool = False  # Whether it did. The deaths after that are its own work.
    _deadlocks: dict[int, DeadlockWatch] = field(default_factory=dict)  # By process.

    @contextmanager
    def running(self) -> Iterator[Iterator[Any]]:
        self.loader = copied(self.loader, multiprocessing_context=self.processes)
        undo = replace_start(self.loader, self._start)
        clean, over = False, threading.Event()
        self._watchdog = threading.Thread(target=self._watch, args=(over,), daemon=True)
        self._stock_hook, threading.excepthook = threading.excepthook, self._thread_raised
        try:
            yield self._watched(iter(self.loader))
            self._death = self.processes.death()  # The queue may have hidden it until now.
            if self._death and (failure := self.fault("")):
                raise failure
            clean = True
        except Exception:
            time.sleep(0.05)  # A broken pipe is often noticed before the death that broke it.
            if not self._cut_off:
                self._death = self.processes.death()
            raise
        finally:
            with shielded():
                try:
                    undo()
                    self._stop(clean)
                finally:
                    over.set()
                    if self._watchdog.ident:
                        self._watchdog.join()
                    threading.excepthook = self._stock_hook
                    self._epoch = self._iterator = None

    def _thread_raised(self, raised: threading.ExceptHookArgs) -> None:
        """The pin thread receives the batches, so it is the first to meet a worker's failure."""
        if workers.is_pin_thread(raised.exc_traceback):
            self._pin_thread_error = repr(raised.exc_value)
        else:
            self._stock_hook(raised)

    def fault(self, error: str) -> TrialFailed | None:
        """What the setting did wrong, if that is what lies behind an error from the loader."""
        if "in pin memory thread" in error:
            return unpinnable(last_line(error))
        error += f" {self._death} {self._pin_thread_error} {self._unsent}"
        if re.search(_SHARED_MEMORY, error):
            return TrialFailed("queue", "shared memory ran out")
        if re.search(_DESCRIPTORS, error):
            return TrialFailed("queue", "file descriptors ran out")
        if self._death:
            return TrialFailed("workers", f"a worker {self._death}")
        if re.search(_MEMORY, error):
            return TrialFailed("workers", "the system refused more memory or processes")
        if re.search(_GRADIENTS, error):
            reason = "samples carry gradients, which can't leave a worker. Call detach() on them"
            return TrialFailed("any workers", reason)
        if self._unsent:
            reason = f"workers hang, since a batch can't be sent to the caller ({self._unsent})"
            return TrialFailed("any workers", reason)
        return self._overdue() if self._cut_off else None

    @property
    def _unsent(self) -> str:
        return bytes(self.log.workers["unsent"][0]).decode(errors="replace")

    def _is_deadlocked(self) -> bool:
        """Whether the busy worker that is furthest behind can never finish its batch."""
        if not len(busy := np.flatnonzero(self.log.workers["busy"])):
            return False
        pid = self.processes.children[busy[self.log.counts[busy].argmin()]].pid
        return self._deadlocks.setdefault(pid, DeadlockWatch(pid)).found()

    def _overdue(self) -> TrialFailed | None:
        if self._unsent and not self._cut_off:
            return self.fault("")
        if self._is_deadlocked():
            is_from_fork = self.processes.get_start_method() == "fork"
            cause = AFTER_FORK if is_from_fork else "all its threads wait for each other"
            fault: Fault = "workers" if self.arrived else "any workers"
            return TrialFailed(fault, f"a worker hangs: {cause}")
        if time.perf_counter() > self._hung_at:
            hint = "" if self.arrived else ", perhaps on a lock that was held when it was forked"
            return TrialFailed("workers", f"a worker hung for {self.patience:.0f} s{hint}")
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
            except UnsendableBatch as error:
                self.log.note_unsent(error.cause)
                raise
            finally:
                self._stuck_at = math.inf
            yield batch.pop()  # Holds no reference, so the caller decides when it is freed.

    def _start(self) -> Any:
        try:
            self._epoch = TrialEpoch(self.loader, self.setup)
        except BaseException as error:
            self._iterator = workers.half_started_epoch(error)
            raise
        self._iterator = self._epoch.torch_iterator
        workers.watch_workers(self._iterator, self._polled)
        self.launched = time.perf_counter()
        # A subclass may start its workers only when it is asked for a batch.
        self._hung_at, self._stuck_at = self.launched + self.patience, math.inf
        self._watchdog.start()
        return self._epoch

    def _polled(self, arrived: bool) -> None:
        self.arrived += arrived
        if not arrived and (failure := self._overdue()):
            raise failure

    def _watch(self, over: threading.Event) -> None:
        """Frees the caller from a read or a join that has no timeout, as on a worker that died
        halfway through a message."""
        while not over.wait(0.25):
            if time.perf_counter() > self._stuck_at:
                self._death, self._cut_off = self.processes.death(), True
                for child in self.processes.children:
                    child.kill()
                workers.end_blocked_read(self._iterator)
                return

    def _stop(self, clean: bool) -> None:
        """Lets each worker finish the sample that it is on, then times an idle shutdown."""
        iterator, self._stuck_at = self._iterator, math.inf
        states = self.log.workers
        states["stop"] = 1
        give_up = time.perf_counter() + (2.0 if clean else 0.2)
        give_up = min(give_up, max(self.deadline, time.perf_counter() + 0.05))
        while states["busy"].any() and time.perf_counter() < give_up:
            time.sleep(0.002)
        if iterator is None:
            return
        start = time.perf_counter()
        if idle := clean and not states["busy"].any() and not self.processes.death():
            self._stuck_at = start + 1 + 0.1 * len(states)
        workers.stop_workers(iterator, None if idle else self.processes.kill)
        self.shutdown_seconds = time.perf_counter() - start
        if self._epoch is not None:
            self._epoch.drop_batches()
