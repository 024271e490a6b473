"""The training side of a trial: the user's step, or a stand-in for it, on the device."""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from speedtune.common.nested import leaves
from speedtune.errors import UsageError, WorkloadError, user_traceback
from speedtune.machine.nvml import Card
from speedtune.measure.step.snapshot import Snapshot
from speedtune.records.measurements import TrialFailed


@dataclass(frozen=True)
class ObservedStep:
    """A step that was timed in a running script, and can't be run again."""

    seconds: float
    cpu_seconds: float


Step = Callable[[Any], object] | float | ObservedStep | None
_LONGEST_SLEEP = 0.04  # A step given in seconds is slept this far, and the rest is added.


def find_device(device: Any, restore: Iterable[Any] = ()) -> torch.device:
    """By default the accelerator that the model is on, or else the current one."""
    if device is None:
        modules = (each for each in restore if isinstance(each, torch.nn.Module))
        places = (parameter.device for module in modules for parameter in module.parameters())
        device = next((place for place in places if place.type not in ("cpu", "meta")), None)
    if device is None:
        available = torch.accelerator.is_available()
        device = torch.accelerator.current_accelerator() if available else "cpu"
    try:
        found = torch.device(device)
        if found.type != "cpu":
            torch.empty(0, device=found)
            torch.get_device_module(found)
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise UsageError(f"Can't use device {device!r}: {cause} Leave device out.") from None
    return found


def device_uuid(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


class StepRunner:
    """Takes batches as training would."""

    def __init__(self, step: Step, snapshot: Snapshot, device: torch.device, card: Card) -> None:
        self.step = step if callable(step) else None
        self.given_cpu_seconds = 0.0
        if isinstance(step, ObservedStep):
            self.given_cpu_seconds, step = step.cpu_seconds, step.seconds
        self.given_seconds = 0.0 if callable(step) else step or 0.0
        self.sleep_seconds = min(self.given_seconds, _LONGEST_SLEEP)
        self.snapshot, self.device, self.card = snapshot, device, card

    @property
    def accelerated(self) -> bool:
        return self.device.type != "cpu"

    @property
    def needs_batches(self) -> bool:
        return self.accelerated or self.step is not None

    def synchronize(self) -> None:
        if self.accelerated:
            torch.accelerator.synchronize(self.device)

    def move(self, batch: Any) -> None:
        if self.accelerated:
            for leaf in leaves(batch):
                if isinstance(leaf, torch.Tensor):
                    leaf.to(self.device, non_blocking=True)

    def stand_in(self, batch: Any) -> float:
        self.move(batch)
        if self.sleep_seconds:
            time.sleep(self.sleep_seconds)
        return 0.0

    def take(self, batch: Any) -> float:
        """Runs the real step, or only moves the batch where there is none.

        Returns the seconds spent waiting for other ranks, which are no part of the step.
        """
        try:
            (self.step or self.move)(batch)
            return 0.0
        except Exception as error:
            full = isinstance(error, torch.OutOfMemoryError | MemoryError)
            if not full and not re.search("out of memory|ALLOC_FAILED", str(error)):
                raise WorkloadError(
                    f"The step raised an error:\n{user_traceback(error)}"
                ) from error
        # Out here the traceback is gone, and with it the tensors that its frames held.
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        raise TrialFailed("batch", "the device ran out of memory")

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Afterwards everything in `restore` is as it was."""
        with self.snapshot.stepping() if self.step else nullcontext():
            yield
