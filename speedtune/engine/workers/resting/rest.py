"""A worker's side of `keep_workers`: what it does between two runs of torch's loop."""

import gc
import pickle
import queue
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from speedtune._compat.kept_processes import closing_shared_arrays
from speedtune._compat.workers import LoopArguments, parent_watch
from speedtune.engine.workers.recorded_keys import stop_recording
from speedtune.engine.workers.resting.fingerprints import (
    fork_fingerprint,
    loading_roots,
    surroundings_fingerprint,
)
from speedtune.engine.workers.resting.messages import (
    Begin,
    NextEpoch,
    Ready,
    Refusal,
    Rest,
    Resting,
)
from speedtune.engine.workers.resting.traces import Traces
from speedtune.engine.workers.supervisor import DoneFlag
from speedtune.errors import described
from speedtune.state.fingerprint.surroundings import Surroundings
from speedtune.state.fingerprint.whole_hasher import Incomparable
from speedtune.state.reachable import Reachable
from speedtune.state.rewind import Rewind

_LOOK_SECONDS = 1.0  # Between two looks at whether the script is still there.
_UNFORKED_COMPARING_SECONDS = 0.25  # Starting such a worker takes seconds.
_OWN_IDENTITY = {"getpid", "current_process"}


@dataclass(frozen=True, kw_only=True)
class Keeping:
    """What a worker that may be kept is started with."""

    is_forked: bool
    rewinds: bool  # That takes a walk through the data at its start.
    epoch_is_over: DoneFlag  # While it is set, tasks are dropped.
    started_at: float  # By `time.time()`, which all processes share.


class LeaveLoop(BaseException):
    """Ends torch's loop from inside its wait for a task. That loop catches every `Exception`."""

    def __init__(self, rest: Rest | None) -> None:
        self.rest = rest  # None if the worker is to end.


class Rests:
    """For each epoch, call `before_epoch`, `check_in` for as long as torch's loop asks for
    messages, and then `rest`."""

    def __init__(self, keeping: Keeping, arguments: LoopArguments) -> None:
        self._keeping = keeping
        self._arguments = arguments
        self._get = arguments.task_queue.get
        self._put = arguments.result_queue.put
        self._parent_is_alive: Callable[[], bool] = parent_watch()
        self._traces = Traces()
        self._start_seconds: float | None = None
        self._owes_ready = False
        self._before: tuple[Surroundings, bytes] | str = ""  # Or why there is no fingerprint.
        self._rewind: Rewind | None = None
        if keeping.rewinds:
            with suppress(Exception):  # A generator of the user's may refuse to give its state.
                self._rewind = Rewind(self._roots())

    def _roots(self) -> dict[str, object]:
        arguments = self._arguments
        return loading_roots(arguments.dataset, arguments.collate_fn, arguments.worker_init_fn)

    def before_epoch(self) -> None:
        if self._keeping.is_forked:
            return
        try:
            around = Surroundings(self._roots())
            self._before = around, surroundings_fingerprint(around, _UNFORKED_COMPARING_SECONDS)
        except Exception as error:
            self._before = _reason_for(error)

    def check_in(self, is_set_up: bool) -> None:
        """Before each wait for a message. `is_set_up` is whether worker_init_fn has returned."""
        if self._start_seconds is None:
            self._start_seconds = time.time() - self._keeping.started_at
        if self._owes_ready:
            self._owes_ready = False
            self._answer(Ready() if is_set_up else Refusal("worker_init_fn failed in a kept one"))
            if not is_set_up:
                raise LeaveLoop(None)

    def screen(self, message: Any) -> None:
        """Raises unless the message is for torch's loop."""
        if type(message) is Rest:
            raise LeaveLoop(message)
        if message is not None and self._keeping.epoch_is_over.is_set():
            raise queue.Empty

    def rest(self, rest: Rest, *, init_has_seeded: bool) -> NextEpoch | None:
        """Waits for the next epoch, and puts its data into the arguments. None if there is none."""
        for stream in (sys.stdout, sys.stderr):  # As at a worker's end.
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
        try:
            fingerprint = self._look_back(rest, init_has_seeded)
            self._answer(Resting(fingerprint, self._start_seconds or 0.0))
            begin = self._wait()
            return self._take_up(begin) if begin else None
        except Exception as error:
            self._answer(Refusal(_reason_for(error)))
        except KeyboardInterrupt:  # torch's loop ends in silence too.
            self._arguments.result_queue.cancel_join_thread()
        return None

    def _answer(self, message: object) -> None:
        self._put((message, None))  # A pin thread expects a pair.

    def _look_back(self, rest: Rest, init_has_seeded: bool) -> bytes | None:
        """Raises if this worker knows by itself that a new one would load otherwise."""
        init = {"worker_init_fn": self._arguments.worker_init_fn}
        if init_has_seeded and Reachable(init, extra_objects=0).names & _OWN_IDENTITY:
            raise Incomparable("worker_init_fn may take its seed from the process's id")
        fingerprint = None
        if self._keeping.is_forked:
            if self._rewind and self._rewind.apply() and self._rewind.names & _OWN_IDENTITY:
                raise Incomparable("the data's generators may be seeded from the process's id")
            fingerprint = fork_fingerprint(self._roots(), rest.sources, rest.comparing_seconds)
        else:
            self._compare_surroundings()
            self._drop_data()
        if trace := self._traces.found():
            raise Incomparable(trace)
        return fingerprint

    def _compare_surroundings(self) -> None:
        before, self._before = self._before, ""
        if isinstance(before, str):
            raise Incomparable(before)
        if surroundings_fingerprint(before[0], _UNFORKED_COMPARING_SECONDS) != before[1]:
            raise Incomparable("loading changes a global variable or a setting of its process")

    def _drop_data(self) -> None:
        """That closes the files which it has opened."""
        self._arguments.replace_data(None, None, None)
        stop_recording()
        gc.collect()
        if self._traces.has_opened_file():  # The first epoch's data was frozen at the start.
            gc.unfreeze()
            gc.collect()
            gc.freeze()

    def _wait(self) -> Begin | None:
        while self._parent_is_alive():
            with suppress(queue.Empty):
                message = self._get(timeout=_LOOK_SECONDS)
                if type(message) is Begin:
                    return message
                break
        self._arguments.result_queue.cancel_join_thread()  # Nobody reads it any more.
        return None

    def _take_up(self, begin: Begin) -> NextEpoch:
        with closing_shared_arrays():
            next_epoch: NextEpoch = pickle.loads(begin.next_epoch)
        if next_epoch.data:
            self._arguments.replace_data(*next_epoch.data)
        self._traces.expect_open_files()
        self._owes_ready = True
        return next_epoch._replace(data=None)


def _reason_for(error: Exception) -> str:
    if isinstance(error, Incomparable):
        return str(error)
    return f"a kept one failed ({described(error)})"
