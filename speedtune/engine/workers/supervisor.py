"""Gives every wait for an added worker an end, whatever has become of that worker.

torch would wait for good on one that hangs, or that dies halfway through a message. Here such a
wait raises `WorkersLost`, and the epoch goes on in another way.
"""

import itertools
import logging
import math
import multiprocessing.connection
import multiprocessing.queues
import queue
import threading
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

import psutil

from speedtune._compat import workers
from speedtune.engine.events import WorkersLost
from speedtune.errors import described
from speedtune.isolation.deadlocks import DeadlockWatch
from speedtune.isolation.signals import is_from_signal_handler

logger = logging.getLogger(__name__)

# Time is counted in ticks, and not by the clock, which goes on while the whole job is suspended.
_TICK_SECONDS = 0.2
_STOPPED_TICKS = 5  # A profiler stops a process too, but for a moment only.
_GRACE_TICKS = 8  # For the other workers to finish their batches, and release any shared lock.
_SLOWEST_BATCH = 10  # In times as long as any batch has taken before.


@dataclass
class Patience:
    """How long all workers may be silent before they are taken to hang."""

    seconds: float

    def allow_for(self, batch_seconds: float) -> None:
        self.seconds = max(self.seconds, _SLOWEST_BATCH * batch_seconds)


class DoneFlag:
    """In place of torch's Event, whose lock a killed worker could take with it."""

    def __init__(self) -> None:
        self._value = multiprocessing.RawValue("b", 0)

    def set(self) -> None:
        self._value.value = 1

    def clear(self) -> None:
        self._value.value = 0

    def is_set(self) -> bool:
        return bool(self._value.value)


class AnswerQueue(multiprocessing.queues.Queue):  # type: ignore[type-arg]
    """It notes an error instead of raising it, since the reader may be torch's pin thread."""

    failure: str | None = None
    blocked_after = math.inf  # A read that lasts until then is stuck inside a message.

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        self.blocked_after = time.monotonic() + 2 * _TICK_SECONDS
        try:
            if self.failure:
                time.sleep(_TICK_SECONDS / 10)
                raise queue.Empty
            return super().get(block, _TICK_SECONDS)
        except queue.Empty:
            raise
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            self.failure = described(error)
            raise queue.Empty from None
        finally:
            self.blocked_after = math.inf


def _ending(process: Any) -> str:
    code = process.exitcode
    return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"


def _has_ended(process: Any) -> bool:
    """Asking for its exit code could take that from another thread which is waiting for it."""
    try:
        return bool(multiprocessing.connection.wait([process.sentinel], 0))
    except ValueError:  # The script has closed it.
        return True


def _is_stopped(process: Any) -> bool:
    with suppress(psutil.Error):
        return bool(psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
    return False


class Supervisor:
    """For the workers of one torch iterator, which it does not keep alive.

    A thread looks for hangs only while the workers hold the script up.
    """

    def __init__(self, iterator: Any, patience: Patience, start_seconds: float) -> None:
        """The first answer may take `start_seconds` longer."""
        parts = workers.supervise(iterator, self._receive)
        self._processes = parts.processes
        # Weakly. If the script ended while this thread was removing the queue's semaphores,
        # multiprocessing would report them as leaked.
        self._answers = cast(AnswerQueue, weakref.proxy(parts.answers))
        self._done: DoneFlag = parts.done
        self._patience = patience
        self._start_seconds = start_seconds
        self._is_waiting = False
        self._arrivals = 0
        self._lost: tuple[str, bool] | None = None  # Why, and whether they hang.
        self._stopped_ticks = 0
        self._deadlocks = [DeadlockWatch(process.pid) for process in self._processes]
        threading.Thread(target=self._watch, name="speedtune-supervisor", daemon=True).start()

    def _receive(self, iterator: Any, seconds: float) -> Any:
        """In the script's thread: a worker's next message, or None if none comes in that time."""
        self._is_waiting = True
        try:
            for _ in range(math.ceil(seconds / _TICK_SECONDS)):
                message = workers.next_message(iterator, _TICK_SECONDS)
                if message is None:
                    self._look_for_deaths(iterator)
                if self._lost:
                    text, hangs = self._lost
                    raise WorkersLost(text, hangs=hangs)
                if message is not None:
                    self._arrivals += 1
                    self._is_waiting = False
                    return message
            return None  # torch asks again at once.
        except BaseException:
            self._is_waiting = False
            raise

    def _look_for_deaths(self, iterator: Any) -> None:
        for process in workers.active_processes(iterator):
            if process.exitcode is not None:
                self._give_up(_ending(process))
        if self._answers.failure:
            self._give_up(f"sent a batch that can't be received ({self._answers.failure})")

    def _give_up(self, text: str, *, hangs: bool = False) -> None:
        if not self._lost:
            logger.debug("A worker %s", text)
            self._lost = text, hangs
            self._answers.failure = text  # It reads no more.

    def _is_blocked(self) -> bool:
        return time.monotonic() > self._answers.blocked_after

    def _running(self) -> list[Any]:
        return [process for process in self._processes if not _has_ended(process)]

    def _tick(self) -> None:
        """The step itself may be waiting for a lock that a killed worker held."""
        threading.Event().wait(_TICK_SECONDS)  # A script may have replaced `time.sleep`.
        with suppress(ValueError, OSError):  # The script has closed one.
            by_sentinel = {process.sentinel: process for process in self._processes}
            for sentinel in multiprocessing.connection.wait(by_sentinel, 0):
                by_sentinel[sentinel].release_locks_if_killed()

    def _watch(self) -> None:
        with suppress(ReferenceError):  # The iterator is gone, and has ended its workers.
            self._watch_until_lost()
            if self._lost:
                self._end_workers()

    def _watch_until_lost(self) -> None:
        arrivals = self._arrivals
        silent_ticks = 0
        while not self._lost:
            self._tick()
            if self._done.is_set() and not self._running():
                return
            if self._arrivals != arrivals:
                if arrivals:
                    self._patience.allow_for(silent_ticks * _TICK_SECONDS)
                arrivals = self._arrivals
                silent_ticks = 0
            elif self._is_waiting or self._is_blocked() or self._done.is_set():
                silent_ticks += 1
                self._look_for_hangs(silent_ticks * _TICK_SECONDS)

    def _end_workers(self) -> None:
        for ticks in itertools.count():
            if ticks >= _GRACE_TICKS:
                for process in self._running():
                    process.kill()
            while self._is_blocked():
                workers.complete_message(self._answers)
            if not self._running() and self._answers.blocked_after == math.inf:
                return
            self._tick()

    def _look_for_hangs(self, silent_seconds: float) -> None:
        for process in self._processes:
            if _has_ended(process) and process.exitcode:
                return self._give_up(_ending(process))
        stopped = list(filter(_is_stopped, self._running()))
        self._stopped_ticks = self._stopped_ticks + 1 if stopped else 0
        pairs = zip(self._processes, self._deadlocks, strict=True)
        stuck = [process for process, deadlock in pairs if deadlock.found()]
        allowed = self._patience.seconds + (0 if self._arrivals else self._start_seconds)
        if self._stopped_ticks >= _STOPPED_TICKS:
            self._give_up("was stopped")
            stuck += stopped
        elif stuck:
            self._give_up("waited for a lock or a thread that only the script has", hangs=True)
        elif silent_seconds > allowed:
            self._give_up(f"gave no batch for {allowed:.0f} s", hangs=True)
            self._patience.seconds *= 2
        for process in stuck:
            process.kill()
