"""A dataset for the other examples, and for the command line:

speedtune auto examples/dataset.py:make_dataset --step 0.01
"""

import time

import torch
from torch.utils.data import Dataset


class SlowPoints(Dataset):
    """Points on either side of a plane, each 2 ms away, as if on network storage."""

    def __init__(self, count: int) -> None:
        self.points = torch.randn(count, 16, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        time.sleep(0.002)
        return self.points[index], int(self.points[index].sum() > 0)


def make_dataset() -> Dataset:
    return SlowPoints(2000)
