"""Shared memory that loading writes: a scratch buffer rules workers out, a counter does not."""

import multiprocessing

import numpy as np
import pytest
import torch
from added import Stream
from simulation import simulate
from torch.utils.data import DataLoader

from speedtune.checks.shared_buffers import shared_arrays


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


class Records(Rows):
    def __getitem__(self, index):
        return [super().__getitem__(index)]


@pytest.mark.parametrize("data", [Records(), Stream(lambda at: torch.full((2,), float(at)), 400)])
def test_a_scratch_buffer_is_found_behind_a_stream_and_a_collate_that_pops(data):
    stage = Stages(1)

    def collate(rows):
        return stage([row.pop() if type(row) is list else row[0] for row in rows])

    result = simulate(DataLoader(data, 4, collate_fn=collate))
    assert result.config.num_workers == 0 and "loading overwrites" in " ".join(result.warnings)


def test_mapped_shards_are_not_read_whole(tmp_path):
    rows = Rows("cache")
    rows.memory = np.memmap(tmp_path / "shard", np.float64, "w+", shape=2**22)
    assert shared_arrays(DataLoader(rows)) == []
