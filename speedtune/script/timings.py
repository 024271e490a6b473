"""How a script's time divides between one loader and its steps."""

import statistics
from collections import deque
from dataclasses import dataclass

from speedtune.measure.step.runner import ObservedStep


def _mean(values: list[float]) -> float:
    """Without the largest of many, which may be a checkpoint or an evaluation."""
    return statistics.fmean(sorted(values)[: -1 if len(values) >= 8 else None] or [0.0])


@dataclass(frozen=True)
class Window:
    """The means of the latest batches."""

    batches: int
    wait_seconds: float
    step: ObservedStep

    @property
    def seconds(self) -> float:
        return self.wait_seconds + self.step.seconds


class BatchTimings:
    def __init__(self) -> None:
        self.batches, self.waited_seconds, self.seconds = 0, 0.0, 0.0
        self._waits, self._steps, self._cpu = (deque[float](maxlen=4096) for _ in range(3))

    def fetched(self, seconds: float) -> None:
        self.batches += 1
        self.waited_seconds += seconds
        self.seconds += seconds
        self._waits.append(seconds)

    def stepped(self, seconds: float, cpu_seconds: float) -> None:
        self.seconds += seconds
        self._steps.append(seconds)
        self._cpu.append(cpu_seconds)

    def window(self, batches: int, steps: int) -> Window:
        waits = list(self._waits)[-batches:]
        step = ObservedStep(*(_mean(list(each)[-steps:]) for each in (self._steps, self._cpu)))
        return Window(len(waits), statistics.fmean(waits), step)
