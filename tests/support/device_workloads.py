"""Workloads for the emulated accelerator. Each function sets the emulator up for its own."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import emulator
import torch
import torch.distributed as dist
from emulator import hardware, kernel
from torch.utils.data import Dataset

import speedtune


@dataclass
class Rows(Dataset):
    """Each takes `seconds` to read. With `longest`, their lengths vary from `width` up to that."""

    count: int
    seconds: float
    width: int = 8
    longest: int = 0

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        time.sleep(self.seconds)
        extra = index * 7919 % (self.longest - self.width) if self.longest else 0
        return torch.ones(self.width + extra), index


@dataclass
class DeviceWorkload:
    rows: Rows
    step: Callable[[Any], object]
    workers: tuple[int, ...]  # Those of the grid.
    batch_sizes: tuple[int, ...] = (8,)
    arguments: dict[str, Any] = field(default_factory=dict)


def to_device(batch: Any) -> torch.Tensor:
    return batch[0].to(emulator.NAME, non_blocking=True)


def device_bound() -> DeviceWorkload:
    """The device already hides all of the loading."""
    hardware.run_ahead = 4
    return DeviceWorkload(Rows(480, 0.07 / 8), lambda batch: kernel(0.1), (0, 1, 2))


def starved() -> DeviceWorkload:
    """The host never waits for the device, and loading takes five times as long as the step."""
    hardware.run_ahead = math.inf
    return DeviceWorkload(Rows(1600, 0.018), lambda batch: kernel(0.03), (4, 5, 6, 8, 12))


def logging_loss() -> DeviceWorkload:
    """Every step reads its loss, so nothing overlaps without workers. Steps vary in length."""

    def step(batch: Any) -> None:
        rows = to_device(batch)
        kernel(2e-4 * rows.shape[1])
        rows.sum().item()

    pad = {"collate_fn": speedtune.PadCollate()}
    return DeviceWorkload(Rows(1600, 0.01, longest=200), step, (2, 3, 4, 6), arguments=pad)


def compiled() -> DeviceWorkload:
    """torch.compile takes 2 s for the first shape, and again for the second."""

    def slow_backend(graph: Any, inputs: Any) -> Any:
        time.sleep(2)
        return graph

    double = torch.compile(lambda rows: (2 * rows).sum(), backend=slow_backend)

    def step(batch: Any) -> None:
        double(batch[0])
        kernel(0.02)

    pad = {"collate_fn": speedtune.PadCollate()}
    return DeviceWorkload(Rows(2400, 0.015, longest=200), step, (5, 6, 8, 12), arguments=pad)


def copy_bound() -> DeviceWorkload:
    """A batch takes 32 ms to copy, or 8 ms if it is pinned."""
    hardware.paged_bytes_per_second, hardware.pinned_bytes_per_second = 2**20 / 0.032, 2**20 / 0.008

    def step(batch: Any) -> None:
        to_device(batch)
        kernel(0.02)

    return DeviceWorkload(Rows(1600, 0.008, 2**15), step, (2, 3, 4, 6))


def memory_bound() -> DeviceWorkload:
    """Larger batches are faster, and the largest does not fit."""
    hardware.memory_bytes = 48 * 2**20

    def step(batch: Any) -> None:
        rows = to_device(batch)
        torch.empty(len(rows) * 2**20, dtype=torch.uint8, device=rows.device)
        kernel(0.02 + 0.001 * len(rows))

    return DeviceWorkload(Rows(3200, 0.004), step, (2, 3, 4), (8, 16, 32, 64))


def two_ranks() -> DeviceWorkload:
    """The all-reduce is only queued, and the second rank reads half as fast as the first."""

    def step(batch: Any) -> None:
        to_device(batch)
        kernel(0.04)
        emulator.all_reduce(torch.ones(4))

    return DeviceWorkload(Rows(1280, 0.008 * (1 + dist.get_rank())), step, (2, 3, 4, 6))


WORKLOADS = {
    make.__name__: make
    for make in (device_bound, starved, logging_loss, compiled, copy_bound, memory_bound, two_ranks)
}
