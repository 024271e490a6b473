"""When `tune` adds `keep_workers` to its winner, and what it then reports."""

import os
import random
from dataclasses import replace

import pytest
from simulation import WORLD, rehearse
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import speedtune
from speedtune.report import formatting

SHORT = replace(WORLD, samples=160, fork_seconds=0.05)
OWN_QUEUE = {"num_workers": 2, "prefetch_factor": 2, "reuse_buffers": False}


class Pids:
    def __init__(self, size=160):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index, os.getpid()


class Filling(Pids):
    table = None

    def __getitem__(self, index):
        self.table = self.table or list(range(self.size))
        return self.table[index]


class Stream(IterableDataset):
    def __len__(self):
        return 160

    def __iter__(self):
        return iter(range(160))


def tuned(dataset, **arguments):
    loader = DataLoader(dataset, 16, num_workers=2)
    return rehearse(loader, world=SHORT, **OWN_QUEUE | arguments)


@pytest.mark.slow
def test_a_loader_that_needs_only_kept_workers_gets_them(tmp_path):
    result = tuned(Pids(), epochs=4)
    assert result.config.keep_workers and not result.baseline.keep_workers and result.estimated
    first, later = result.first_epoch_samples_per_second, result.later_epoch_samples_per_second
    assert first == pytest.approx(result.baseline_samples_per_second) and later > first / 0.95
    assert result.samples_per_second == pytest.approx(4 / (1 / first + 3 / later))
    low, high = result.speedup_interval
    assert 1 < low < result.speedup == pytest.approx(result.samples_per_second / first)
    assert result.speedup <= high
    assert formatting.roles(result.baseline, result) == ["baseline", "winner"]

    result.save(tmp_path / "config.yaml")
    for loader in (result.loader(), speedtune.load(tmp_path / "config.yaml").loader(Pids())):
        assert len({pid for _ in range(3) for _, pids in loader for pid in pids.tolist()}) == 2


class Drawing:
    def __init__(self):
        self.generator = random.Random(0)

    def __len__(self):
        return 160

    def __getitem__(self, index):
        return self.generator.random()


@pytest.mark.slow
def test_draws_from_the_datasets_own_generator_are_no_obstacle():
    def reseed(_):
        info = get_worker_info()
        info.dataset.generator.seed(info.seed)

    loader = DataLoader(Drawing(), 16, num_workers=2, worker_init_fn=reseed)
    assert rehearse(loader, world=SHORT, **OWN_QUEUE).config.keep_workers


@pytest.mark.slow
def test_tuning_again_starts_from_kept_workers():
    first = tuned(Pids())
    loader = first.loader()
    again = rehearse(loader, world=SHORT, **OWN_QUEUE)
    assert again.loader() is loader and again.config.keep_workers and again.speedup == 1
    assert again.samples_per_second == pytest.approx(first.samples_per_second, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dataset", "arguments"),
    [
        (Pids(100_000), {}),
        (Pids(), {"epochs": 1}),
        (Pids(), {"persistent_workers": True}),
        (Filling(), {}),
        (Stream(), {}),
    ],
    ids=["long epochs", "one epoch", "persistent", "changed by reading", "stream"],
)
def test_workers_are_not_kept_where_that_gains_nothing(dataset, arguments):
    result = tuned(dataset, **arguments)
    assert not result.config.keep_workers and result.first_epoch_samples_per_second is None
