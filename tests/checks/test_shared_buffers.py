"""Shared memory that loading writes: a scratch buffer rules workers out, a counter does not."""

import multiprocessing

import numpy as np
import pytest
import torch
from simulation import simulate
from torch.utils.data import DataLoader


class Stages:
    def __init__(self, count):
        self.buffers = [torch.zeros(4, 2).share_memory_() for _ in range(count)]
        self.turn = torch.zeros((), dtype=torch.long).share_memory_()

    def __call__(self, rows):
        buffer = self.buffers[self.turn.add_(1) % len(self.buffers)]
        return torch.stack(rows, out=buffer).clone()


class Rows:
    def __init__(self, use=None):
        self.use = use
        self.memory = np.frombuffer(multiprocessing.RawArray("d", 400))

    def __len__(self):
        return 400

    def __getitem__(self, index):
        if self.use == "scratch":
            self.memory[:2] = index + torch.rand(2).numpy()
            return torch.tensor(self.memory[:2])
        if self.use == "cache":
            self.memory[index] = index
        if self.use == "counter":
            self.memory[0] += 1
        return torch.full((2,), float(index))


@pytest.mark.parametrize(
    ("use", "stages", "path"),
    [("scratch", 0, "dataset.memory"), (None, 1, "collate_fn.buffers"), (None, 2, "collate_fn.")],
)
def test_a_shared_scratch_buffer_keeps_the_workers_as_they_are(use, stages, path):
    result = simulate(DataLoader(Rows(use), 4, collate_fn=Stages(stages) if stages else None))
    assert result.config.num_workers == 0 and f"loading overwrites {path}" in result.warnings[0]


@pytest.mark.parametrize("use", ["cache", "counter"])
def test_other_writes_to_shared_memory_cost_no_workers(use):
    result = simulate(DataLoader(Rows(use), 4))
    assert result.config.num_workers and not result.warnings
