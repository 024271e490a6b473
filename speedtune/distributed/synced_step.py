"""Keeps the ranks' step counts equal, since a step's collectives deadlock when they differ.

The ranks vote before each step. One whose trial is over goes on stepping, on a spare batch, until
the others are done too. One whose trial failed stops them all.
"""

import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from speedtune.distributed.messaging import RankChannel
from speedtune.errors import WorkloadError
from speedtune.measure.isolation.reader_process import dumps
from speedtune.measure.step.runner import StepRunner
from speedtune.records.measurements import TrialFailed

_DONE, _STEPPING, _FAILED = range(3)


class SyncedStep(StepRunner):
    """Runs the step on one of several ranks. Every trial has to end with `finish`."""

    channel: RankChannel
    _spare: bytes | None = None  # The first batch that the step took.
    _slowest = 0.0
    _stopped = _cut_off = False

    def take(self, batch: Any) -> float:
        if not self.step:
            return super().take(batch)
        began = time.perf_counter()
        spare = self._spare or dumps(batch)
        if self.channel.highest(_STEPPING) == _FAILED:
            self._stopped = True
            raise TrialFailed("peer", "another rank failed")
        start, self._cut_off = time.perf_counter(), True
        super().take(batch)
        self._spare, self._cut_off = spare, False
        self._slowest = max(self._slowest, time.perf_counter() - start)
        return start - began

    @contextmanager
    def trial(self) -> Iterator[None]:
        with super().trial():
            # So that a step which fails in its forward pass has begun no collective. The
            # snapshot puts this back.
            for model in self.snapshot.holds(DistributedDataParallel):
                model.broadcast_buffers = False
            yield

    def _step_on_spare(self) -> None:
        if self._spare:
            super().take(pickle.loads(self._spare))

    def _release_others(self, waited: float) -> None:
        """After a step that failed here alone, the others wait inside theirs for its gradients."""
        if self._cut_off and waited > 1 + 3 * self._slowest:
            self._cut_off = False
            if not self._spare:  # Only the end of this process can free them.
                raise WorkloadError("The first step failed on this rank alone.")
            with self.trial():
                self._step_on_spare()

    def finish(self, failed: bool) -> None:
        if self.step and not self._stopped:
            if failed:
                self.channel.highest(_FAILED, self._release_others)
            elif self.channel.highest(_DONE) == _STEPPING:
                with self.trial():
                    self._step_on_spare()
                    while self.channel.highest(_DONE) == _STEPPING:
                        self._step_on_spare()
        self._stopped = self._cut_off = False
