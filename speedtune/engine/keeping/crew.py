"""The script's side of one set of workers that may be kept."""

import os
import sys
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

from speedtune._compat import kept_iterator, kept_processes, workers
from speedtune._compat.dataloader import Loader
from speedtune.engine.workers.context import pipes_to_workers, start_iterator
from speedtune.engine.workers.resting.fingerprints import (
    fork_fingerprint,
    loading_roots,
    script_sources,
)
from speedtune.engine.workers.resting.messages import (
    Begin,
    NextEpoch,
    Ready,
    Refusal,
    Rest,
    Resting,
)
from speedtune.engine.workers.supervisor import DoneFlag, Patience
from speedtune.engine.workers.worker import WorkerSetup
from speedtune.isolation.dead_ends import pipes_to_others
from speedtune.isolation.processes import forks, start_method
from speedtune.isolation.unforked.parcel import ByValue
from speedtune.loading.sample_cache.cache import cache_of
from speedtune.settings import Settings

_ANSWER_SECONDS = 5.0  # As long as torch waits for a worker to end.
_LOOK_SECONDS = 0.05
LEAST_COMPARING_SECONDS = 0.025  # Starting and ending forks of even a small script takes that.

Answer = TypeVar("Answer", Resting, Ready)


class NotKept(Exception):
    """The text continues "..., as"."""


class _Turn:
    """Stands for one epoch of a crew, towards the sample cache."""


def _fixed_at_start(loader: Loader, setup: WorkerSetup, settings: Settings) -> list[object]:
    """What running workers can't be told anew. Unless they are forked, that includes what a new
    process is started with."""
    is_forked = forks(loader.multiprocessing_context)
    return [
        (settings.num_workers, settings.fetch_threads, settings.batch_indexing),
        (start_method(loader.multiprocessing_context), loader.pin_memory),
        (loader.batch_sampler is None, loader.drop_last, cache_of(loader.dataset)),
        (setup.board, setup.board is None and setup.reuse_buffers),
        (setup.are_added, setup.runs_script, setup.watches_writes),
        (setup.rows and setup.rows.paths) if is_forked else None,
        None if is_forked else (os.getcwd(), dict(os.environ), sys.path[:], sys.argv[:]),
    ]


class Crew:
    """The workers of one torch iterator, which it does not keep alive.

    After `start`, each `rest` may be followed by a `wake`. If either raises, only `end` is left.
    """

    def __init__(self, loader: Loader, setup: WorkerSetup, settings: Settings) -> None:
        self.worker_count = settings.num_workers
        self.is_forked = forks(loader.multiprocessing_context)
        self._fixed = _fixed_at_start(loader, setup, settings)
        self._parent_pid = os.getpid()
        self._are_added = setup.are_added
        self._epoch_is_over = DoneFlag()
        self._comparing_seconds = LEAST_COMPARING_SECONDS
        self._answers: list[Resting] | None = None  # To the latest `Rest`, once they are read.
        self._start_seconds = 0.0
        self._may_be_stuck = False  # Whether a wait for their answers was cut off.
        # Added workers let go of the script's pipes when they start.
        has_pipes = self.is_forked and not setup.are_added
        self._pipes = pipes_to_others() - pipes_to_workers() if has_pipes else set()

    @property
    def is_ours(self) -> bool:
        """A fork of the script has a copy of this object, and must leave the workers alone."""
        return os.getpid() == self._parent_pid

    def start(self, loader: Loader, setup: WorkerSetup, patience: Patience | None) -> Any:
        began = time.perf_counter()
        iterator = start_iterator(loader, setup, patience, epoch_is_over=self._epoch_is_over)
        # Ending forks takes about as long again, and the data is hashed on both sides.
        self._comparing_seconds = max(LEAST_COMPARING_SECONDS, time.perf_counter() - began)
        return iterator

    def suits(self, loader: Loader, setup: WorkerSetup, settings: Settings) -> bool:
        return self._fixed == _fixed_at_start(loader, setup, settings)

    def holds_closed_pipe(self) -> bool:
        """The program at its other end may be waiting for the last copy to be closed."""
        return bool(self._pipes) and not self._pipes <= pipes_to_others()

    def rest(self, iterator: Any, *, is_busy: bool) -> None:
        """If they are busy, it waits until they load no more, as torch's shutdown does."""
        self._epoch_is_over.set()
        self._answers = None
        kept_iterator.set_aside(iterator)
        rest = Rest(self._comparing_seconds, script_sources() if self.is_forked else [])
        for worker_id in range(self.worker_count):
            kept_iterator.send(iterator, worker_id, rest)
        if is_busy:
            self._answers = self._collect(iterator, Resting)

    def wake(self, iterator: Any, loader: Loader, setup: WorkerSetup) -> None:
        """Returns once each is as a new worker would be that `setup` had started."""
        data = loader.dataset, loader.collate_fn, loader.worker_init_fn
        own = None
        if self.is_forked:
            own = fork_fingerprint(loading_roots(*data), script_sources(), self._comparing_seconds)
        answers = self._answers or self._collect(iterator, Resting)
        if any(answer.fingerprint != own for answer in answers):
            raise NotKept("the script or loading itself changes the data")
        self._start_seconds = max(answer.start_seconds for answer in answers)
        cache = cache_of(loader.dataset)
        next_epoch = NextEpoch(
            replace(setup, board=None, rows=None if self.is_forked else setup.rows),
            cache.ticket(_Turn()) if cache else None,
            None if self.is_forked else data,
        )
        self._epoch_is_over.clear()
        parcel = next_epoch if self.is_forked or setup.runs_script else ByValue(next_epoch)
        for worker_id in range(self.worker_count):
            with kept_processes.as_if_starting():  # Each descriptor in a pickle serves one worker.
                begin = Begin(bytes(ForkingPickler.dumps(parcel)))
            kept_iterator.send(iterator, worker_id, begin)
        self._collect(iterator, Ready)
        if not self._are_added:
            kept_iterator.resume_torch_watching(iterator)

    def _collect(self, iterator: Any, kind: type[Answer]) -> list[Answer]:
        """One answer from each worker. Any batches that come before are dropped."""
        answers: list[Answer] = []
        refusals: list[Refusal] = []  # Each of those workers ends.
        deadline = time.monotonic() + _ANSWER_SECONDS + 2 * self._start_seconds
        ended = 0
        self._may_be_stuck = True
        while len(answers) + len(refusals) < self.worker_count:
            message = workers.next_message(iterator, _LOOK_SECONDS)
            if message is None:
                if ended > len(refusals):  # Its last words would have come by now.
                    raise NotKept("one has ended")
                if time.monotonic() > deadline:
                    raise NotKept("one gave no answer")
                ended = len(_exit_codes(iterator))
            elif isinstance(message[0], Refusal):
                refusals.append(message[0])
            elif isinstance(message[0], kind):
                answers.append(message[0])
        self._may_be_stuck = False
        if refusals:
            raise NotKept(refusals[0].reason)
        return answers

    def end(self, iterator: Any) -> None:
        """torch's own shutdown could wait for good on a lock that a killed worker holds."""
        if self._may_be_stuck or any(_exit_codes(iterator)):
            workers.stop_workers(iterator, partial(_kill, kept_iterator.processes_of(iterator)))
        else:
            workers.stop_workers(iterator)


def _exit_codes(iterator: Any) -> list[int]:
    """Of the workers that have ended."""
    try:
        codes = [process.exitcode for process in kept_iterator.processes_of(iterator)]
    except ValueError:  # The script has closed one.
        return [1]
    return [code for code in codes if code is not None]


def _kill(processes: list[Any]) -> None:
    for process in processes:
        with suppress(ValueError):  # The script has closed it.
            process.kill()
            process.join(_ANSWER_SECONDS)
