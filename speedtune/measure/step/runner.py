"""The training side of a trial: the user's step, or a stand-in for it, on the device."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from speedtune.errors import WorkloadError, user_traceback
from speedtune.machine.device import Device
from speedtune.machine.nvml import Card
from speedtune.measure.step.loader_writes import LoaderWrites
from speedtune.measure.step.snapshot import Snapshot
from speedtune.records.measurements import TrialFailed


@dataclass(frozen=True)
class ObservedStep:
    """A step that was timed in a running script, and can't be run again."""

    seconds: float
    cpu_seconds: float


Step = Callable[[Any], object] | float | ObservedStep | None
_LONGEST_SLEEP = 0.04  # A step given in seconds is slept this far, and the rest is added.


class StepRunner:
    """Takes batches as training would."""

    def __init__(self, step: Step, snapshot: Snapshot, device: Device, card: Card) -> None:
        self.step = step if callable(step) else None
        self.given_cpu_seconds = 0.0
        if isinstance(step, ObservedStep):
            self.given_cpu_seconds, step = step.cpu_seconds, step.seconds
        self.given_seconds = 0.0 if callable(step) else step or 0.0
        self.sleep_seconds = min(self.given_seconds, _LONGEST_SLEEP)
        self.snapshot, self.device, self.card = snapshot, device, card
        self.loader_writes: LoaderWrites | None = None

    @property
    def needs_batches(self) -> bool:
        return self.device.accelerated or self.step is not None

    def stand_in(self, batch: Any) -> float:
        self.device.move(batch)
        if self.sleep_seconds:
            time.sleep(self.sleep_seconds)
        return 0.0

    def take(self, batch: Any) -> float:
        """Runs the real step, or only moves the batch where there is none.

        Returns the seconds spent waiting for other ranks, which are no part of the step.
        """
        try:
            (self.step or self.device.move)(batch)
            return 0.0
        except Exception as error:
            if not self.device.is_out_of_memory(error):
                shown = user_traceback(error)
                raise WorkloadError(f"The step raised an error:\n{shown}") from error
        # Out here the traceback is gone, and with it the tensors that its frames held.
        self.device.release_memory()
        raise TrialFailed("batch", "the device ran out of memory")

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Afterwards everything in `restore` is as it was, and so is the loader's data."""
        watched = self.loader_writes.stepping() if self.loader_writes else nullcontext()
        with self.snapshot.stepping() if self.step else nullcontext(), watched:
            yield
