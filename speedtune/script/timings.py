"""How a script's time divides between one loader and its steps."""

import itertools
import statistics
from collections import deque
from dataclasses import dataclass

from speedtune.measure.step.device_time import hidden_seconds
from speedtune.measure.step.runner import ObservedStep

_KEPT = 4096


def _mean(values: list[float]) -> float:
    """Without the largest of many, which may be a checkpoint or an evaluation."""
    return statistics.fmean(sorted(values)[: -1 if len(values) >= 8 else None] or [0.0])


@dataclass(frozen=True)
class Window:
    """The means of the latest batches."""

    batches: int
    wait_seconds: float  # With nothing to do, on the device either.
    step: ObservedStep

    @property
    def seconds(self) -> float:
        return self.wait_seconds + self.step.seconds


class BatchTimings:
    def __init__(self) -> None:
        self.batches, self.waited_seconds, self.seconds = 0, 0.0, 0.0
        self._queued_seconds = 0.0
        self._waits, self._starts = deque[float](maxlen=_KEPT), deque[float](maxlen=_KEPT)
        self._steps = deque[tuple[float, float] | None](maxlen=_KEPT)
        self._device_steps = list[float]()  # Each from one wait for the device.

    def fetched(self, seconds: float) -> None:
        self.batches += 1
        self.waited_seconds += seconds
        self.seconds += seconds
        self._waits.append(seconds)

    def stepped(self, seconds: float, cpu_seconds: float, compiled: bool = False) -> None:
        """A step that `compiled` says nothing of the others."""
        self._steps.append(None if compiled else (seconds, cpu_seconds))
        if compiled:
            return self.interrupted()
        self._starts.append(self.seconds)
        self.seconds += seconds

    def interrupted(self) -> None:
        """The device has had time that these timings leave out."""
        self._starts.clear()

    def forget_device(self) -> None:
        self._device_steps.clear()

    def synchronized(self, queued: float, batches: int) -> None:
        """The device took `queued` seconds to catch up after the latest step."""
        if self._starts:
            host = self._host_step(batches).seconds
            self._device_steps.append(
                host + hidden_seconds(self._starts, self.seconds, queued, host)
            )
        self._starts.clear()
        self.seconds += queued
        self._queued_seconds += queued

    def usual_seconds(self) -> float:
        """`seconds`, as if no step had held an evaluation or a checkpoint."""
        steps = sorted(step[0] for step in self._steps if step) or [0.0]
        return self.waited_seconds + self._queued_seconds + self.batches * steps[len(steps) // 4]

    def _host_step(self, batches: int) -> ObservedStep:
        steps = list(filter(None, itertools.islice(reversed(self._steps), batches)))
        return ObservedStep(*(_mean([step[column] for step in steps]) for column in (0, 1)))

    def window(self, batches: int) -> Window:
        """The part of a wait in which the device still works is the step's."""
        waits, host = list(self._waits)[-batches:], self._host_step(batches)
        hidden = max(0.0, statistics.fmean(self._device_steps or [0.0]) - host.seconds)
        step = ObservedStep(host.seconds + hidden, host.cpu_seconds, hidden)
        return Window(len(waits), max(0.0, statistics.fmean(waits) - hidden), step)
