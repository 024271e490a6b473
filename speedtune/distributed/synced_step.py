"""Keeps the ranks' collectives paired, since a step deadlocks when they are not.

The ranks vote before each step. One whose trial is over goes on stepping, on a spare batch, until
the others are done too. One whose trial failed stops them all. If it failed inside a step, it first
starts the collectives that it still owes, whether the others wait for them there or have only
queued them.
"""

import pickle
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

from speedtune._compat.ddp import collectives_started
from speedtune.distributed.messaging import RankChannel
from speedtune.errors import WorkloadError
from speedtune.measure.isolation.reader_process import dumps
from speedtune.measure.step.reducers import Reducers
from speedtune.measure.step.runner import StepRunner
from speedtune.records.measurements import TrialFailed

_DONE, _STEPPING, _FAILED = range(3)
_STEADY_AFTER = 3  # DistributedDataParallel's first two steps have collectives of their own.
_STUCK_SECONDS = 30


class SyncedStep(StepRunner):
    """Runs the step on one of several ranks. Every trial has to end with `finish`."""

    channel: RankChannel
    _spare: bytes | None = None  # The smallest of the batches that a trial has begun with.
    _steps = _collectives_before = _collectives_each = 0
    _slowest = 0.0
    _stopped = _cut_off = _has_stepped = False

    def take(self, batch: Any) -> float:
        if not self.step:
            return super().take(batch)
        began = time.perf_counter()
        packed = None if self._has_stepped else dumps(batch)
        if self.channel.highest(_STEPPING) == _FAILED:
            self._stopped = True
            raise TrialFailed("peer", "another rank failed")
        start = time.perf_counter()
        self._step(batch)
        self._spare = min(filter(None, (self._spare, packed)), key=len)
        self._has_stepped = True
        return start - began

    def _step(self, batch: Any) -> None:
        start, self._collectives_before = time.perf_counter(), collectives_started()
        super().take(batch)
        self._steps += 1
        self._collectives_each = collectives_started() - self._collectives_before
        self._slowest = max(self._slowest, time.perf_counter() - start)

    def _recover(self, reducers: Reducers) -> None:
        self._cut_off, reduced = True, reducers.finish_begun()
        started = collectives_started() - self._collectives_before
        if self._steps >= _STEADY_AFTER and started >= self._collectives_each > 0:
            return
        if self._spare:
            with suppress(TrialFailed, WorkloadError), ExitStack() as stack:
                for model in reduced:
                    stack.enter_context(model.no_sync())
                return self._attempt(self.step, pickle.loads(self._spare))
        reducers.stand_in_for_step(reducers.finish_begun())

    @contextmanager
    def trial(self) -> Iterator[None]:
        quiet = self._reducers.without_buffer_broadcasts() if self._reducers else nullcontext()
        with quiet, super().trial():
            yield

    def _refuse_to_wait(self, waited: float) -> None:
        """Only the end of this process can free ranks whose collectives it could not pair."""
        if self._cut_off and waited > _STUCK_SECONDS + 3 * self._slowest:
            raise WorkloadError(
                "The step failed on this rank alone, and the others still wait for it. If it ran "
                "out of memory, put the smallest batch_size first."
            )

    def _keep_company(self) -> None:
        """Steps for as long as another rank does."""
        if self.channel.highest(_DONE) == _STEPPING:
            with self.trial():
                while True:
                    if self._spare:
                        self._step(pickle.loads(self._spare))
                    if self.channel.highest(_DONE) != _STEPPING:
                        break

    def finish(self, failed: bool) -> None:
        """Raises if the step fails on its spare batch."""
        if not self.step:
            return
        try:
            if not (self._stopped or failed):
                failed = True
                self._keep_company()
                failed = False
        except (TrialFailed, WorkloadError):
            self._close(failed)
            raise
        self._close(failed)

    def _close(self, failed: bool) -> None:
        if failed and not self._stopped:
            self.channel.highest(_FAILED, self._refuse_to_wait)
        # The others get here only once their devices have worked off what is queued.
        self.channel.highest(_DONE, self._refuse_to_wait)
        self._stopped = self._cut_off = self._has_stepped = False
