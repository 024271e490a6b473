"""The step's share of the probes, and of the trials without workers."""

import math
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from speedtune.machine.neighbours import Neighbours
from speedtune.machine.nvml import AVERAGING_SECONDS
from speedtune.measure.bench.timed_steps import Pinning, Stepped, time_steps
from speedtune.measure.step.compiling import TimeLimit
from speedtune.measure.step.runner import StepRunner
from speedtune.measure.step.warm_up import warm_up
from speedtune.measure.survey.survey import Survey
from speedtune.records.budget import Share
from speedtune.records.measurements import Run, TrialFailed


@dataclass(frozen=True)
class StepCosts:
    """What a probe finds out about the step."""

    ceiling: Stepped  # With no wait between batches.
    in_loop: Stepped  # What it adds to loading without workers.
    pinned: Stepped | None = None  # The ceiling on pinned batches.
    warmed: bool = True


NO_STEP = StepCosts(Stepped(np.zeros(1), 0.0), Stepped(np.zeros(1), 0.0))


class StepBench:
    """In each method, `run` has loaded the `kept` batches and has no step in it yet."""

    def __init__(
        self, runner: StepRunner, survey: Survey, epoch_samples: int | None, neighbours: Neighbours
    ) -> None:
        self._neighbours = neighbours
        self._runner = runner
        self._survey = survey
        self.epoch_samples = epoch_samples
        self._slow_seconds = Share.SLOW_BATCH * survey.budget.seconds
        self.has_stepped = False  # From then on, a batching only compares if it is stepped on too.
        self.unpinnable: str | None = None  # Why not.

    def window(self, seconds: float) -> float:
        """Longer where NVML has to see it."""
        monitor = self._runner.card.read().utilization_percent is not None
        return max(seconds, min(1.2 * AVERAGING_SECONDS, 3 * seconds)) if monitor else seconds

    def _most_steps(self, run: Run) -> float:
        samples = self.epoch_samples
        return math.ceil(samples / run.samples_per_batch) if samples else math.inf

    def _timed(self, *arguments: Any, **named: Any) -> Stepped:
        """Without the waits for a core that other jobs caused. A device may have hidden them."""
        with self._neighbours.watch() as crowding:
            stepped = time_steps(self._runner, *arguments, **named)
        if not crowding.taken or self._runner.device.active:
            return stepped
        return replace(stepped, seconds=stepped.seconds * (1 - crowding.waiting))

    def in_loop(self, run: Run, kept: list[bytes], seconds: float, limit: TimeLimit) -> Stepped:
        """What the step adds to a loop without workers, in which it may overlap with loading."""
        runner = self._runner
        load = float(run.fetch_seconds.mean())
        wait = min(load, self._slow_seconds) if runner.step else 0.0
        pinning: Pinning = "in the loop" if run.settings.pin_memory else "none"
        stepped = self._timed(kept, seconds, limit, self._most_steps(run), wait, pinning)
        return stepped.less_overlap(load - wait)

    def _pinned(
        self, run: Run, kept: list[bytes], seconds: float, limit: TimeLimit
    ) -> Stepped | None:
        try:
            self._runner.pinned(pickle.loads(kept[0]))  # Its first use of pinned memory is slow.
            most = self._most_steps(run)
            return self._timed(kept, seconds, limit, most, pinning="ahead")
        except TrialFailed as failure:
            if failure.fault != "pinning":
                raise
            self.unpinnable = str(failure)
            return None

    def probe(
        self,
        run: Run,
        kept: list[bytes],
        longest: list[bytes],
        for_warm_up: Iterator[bytes],
        seconds: float,
        limit: TimeLimit,
        may_pin: bool,
    ) -> StepCosts:
        runner = self._runner
        most = self._most_steps(run)
        usual = 3 * seconds if self.has_stepped else Share.WARM_UP * self._survey.budget.seconds
        self.has_stepped = runner.step is not None
        warm = warm_up(runner, longest, for_warm_up, usual, limit, most)
        last = warm.step
        is_slow = warm.step.seconds > self._slow_seconds
        ceiling = Stepped(np.array([last.seconds]), last.cpu_seconds, queued_seconds=last.queued)
        is_known = is_slow and warm.is_typical and len(set(map(len, kept))) == 1
        if last.seconds < limit.left and not is_known:
            ceiling = self._timed(kept, seconds, limit, most)
        in_loop = ceiling.less_overlap(float(run.fetch_seconds.mean()))
        pinned = None
        if runner.device.active and 8 * last.seconds < limit.left:
            if may_pin and runner.device.pins and not self.unpinnable:
                pinned = self._pinned(run, kept, seconds, limit)
            if runner.step and not is_slow:
                in_loop = self.in_loop(run, kept, self.window(seconds), limit)
        if runner.observed:  # The script's step had its own copy to the device in it.
            own = pinned if pinned and self._survey.own.pin_memory else ceiling
            runner.given_seconds = max(0.0, runner.observed.seconds - float(own.seconds.mean()))
        return StepCosts(ceiling, in_loop, pinned, warm.is_confirmed)

    def with_given(self, stepped: Stepped, load_seconds: float = 0.0) -> Stepped:
        """Adds a step that is known by its time alone."""
        runner = self._runner
        queued = min(runner.observed.queued_seconds, runner.given_seconds) if runner.observed else 0
        seconds = stepped.seconds + runner.given_seconds - min(queued, load_seconds)
        cpu = stepped.cpu_seconds + runner.given_cpu_seconds
        return Stepped(seconds, cpu, stepped.gpu, stepped.queued_seconds + queued)
