"""The device that batches go to. All that depends on the kind of accelerator is here."""

import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from speedtune._compat.dataloader import pin_batch
from speedtune.common.nested import leaves
from speedtune.errors import UsageError
from speedtune.machine.nvml import Card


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


def device_in_use() -> torch.device:
    """The device of a running script. Asking starts no accelerator."""
    return torch.device("cuda" if torch.cuda.is_initialized() else "cpu")


@dataclass(frozen=True)
class Device:
    place: torch.device

    @property
    def accelerated(self) -> bool:
        return self.place.type != "cpu"

    @property
    def can_pin(self) -> bool:
        return self.place.type not in ("cpu", "mps")

    def pin(self, batch: Any) -> Any:
        return pin_batch(batch) if self.can_pin else batch

    def move(self, batch: Any) -> None:
        for leaf in leaves(batch) if self.accelerated else ():
            if isinstance(leaf, torch.Tensor):
                leaf.to(self.place, non_blocking=True)

    def synchronize(self) -> None:
        if self.accelerated:
            torch.accelerator.synchronize(self.place)

    def is_out_of_memory(self, error: Exception) -> bool:
        is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
        return is_typed or bool(re.search("out of memory|ALLOC_FAILED", str(error)))

    def release_memory(self) -> None:
        if self.place.type == "cuda":
            torch.cuda.empty_cache()

    def save_random_state(self) -> Callable[[], object]:
        """Returns the undo."""
        if not self.accelerated:
            return lambda: None
        module = torch.get_device_module(self.place)
        return partial(module.set_rng_state, module.get_rng_state(self.place), self.place)

    def open_card(self) -> AbstractContextManager[Card]:
        """NVML's view of this device, for its utilization and memory."""
        is_cuda = self.place.type == "cuda"
        return Card.open(
            str(torch.cuda.get_device_properties(self.place).uuid) if is_cuda else None
        )
