"""Keeps the ranks' collectives paired, since a step deadlocks when they are not.

The ranks vote before each step. One whose trial is over goes on stepping, on a spare batch, until
the others are done too. One whose trial failed stops them all. If it failed inside a step, it first
starts the collectives that it still owes, whether the others wait for them there or have only
queued them.
"""

import pickle
import time
from contextlib import ExitStack, suppress
from typing import Any

from speedtune._compat.ddp import SkipCollectives, collectives_started
from speedtune.distributed.messaging import RankChannel
from speedtune.errors import WorkloadError
from speedtune.isolation.reader_process import dumps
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
    _shared = 0.0, False  # What the others know of this rank's compiling.
    _stopped = _cut_off = _has_stepped = False

    def take(self, batch: Any) -> float:
        if not self.step:
            return super().take(batch)
        began = time.perf_counter()
        packed = None if self._has_stepped else dumps(batch)
        if self.channel.highest(_STEPPING) == _FAILED:
            self._stopped = True
            raise TrialFailed("peer", "another rank failed")
        took = self._step(batch)
        self._spare = min(filter(None, (self._spare, packed)), key=len)
        self._has_stepped = True
        return time.perf_counter() - began - took

    def _step(self, batch: Any) -> float:
        """Returns the seconds that it took."""
        assert self._reducers
        start = time.perf_counter()
        self._collectives_before = collectives_started()
        try:
            with self._reducers.without_buffer_broadcasts():
                super().take(batch)
        except (TrialFailed, WorkloadError):
            self._cut_off = True
            self._share_compiling()
            raise
        took = time.perf_counter() - start
        self._steps = self._steps + 1
        self._collectives_each = collectives_started() - self._collectives_before
        self._slowest = max(self._slowest, took)
        self._share_compiling()
        return took

    def _share_compiling(self) -> None:
        """After each step. While one rank compiles, the others wait, so all get the time back."""
        compiling = self.compiling
        own = compiling.seconds - self._shared[0], compiling.unsettled
        is_news = (compiling.seconds, compiling.unsettled) != self._shared
        if self.channel.highest(is_news, self._refuse_to_wait):
            seconds, unsettled = map(max, zip(*self.channel.gather(own), strict=True))
            (compiling.refund if own[0] else compiling.note)(seconds - own[0])
            compiling.unsettled |= unsettled
            self._shared = compiling.seconds, compiling.unsettled

    def _recover(self, reducers: Reducers) -> None:
        reduced = reducers.finish_begun()
        started = collectives_started() - self._collectives_before
        if self._steps >= _STEADY_AFTER and started >= self._collectives_each > 0:
            return
        if self._spare:
            with suppress(TrialFailed, WorkloadError), ExitStack() as stack:
                for model in reduced:
                    stack.enter_context(model.no_sync())
                is_rebuilding = reducers.models and self._steps == 1  # Which happens only once.
                if started and not (reduced or is_rebuilding):
                    stack.enter_context(SkipCollectives(started))
                return self._attempt(self.step, pickle.loads(self._spare))
        reducers.stand_in_for_step(reducers.finish_begun())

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
                    else:
                        self._share_compiling()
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
