"""Runs wherever CUDA exists."""

import copy

import pytest
import torch
from helpers import codes, tune
from torch.utils.data import DataLoader, Dataset, TensorDataset

pytestmark = [pytest.mark.gpu, pytest.mark.timed]


class Images(Dataset):
    def __len__(self):
        return 20_000

    def __getitem__(self, index):
        return torch.rand(3, 224, 224)


def test_a_real_step_is_watched_and_undone():
    model = torch.nn.Conv2d(3, 64, 7).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    before, rng = copy.deepcopy(model.state_dict()), torch.cuda.get_rng_state()

    def step(batch):
        output = model(batch.cuda(non_blocking=True))
        torch.nn.functional.dropout(output).square().mean().backward()
        optimizer.step()

    result = tune(Images(), 32, step=step, restore=[model, optimizer], budget=30)
    assert result.config.num_workers > 0
    assert all(trial.gpu_memory_bytes for trial in result.trials if not trial.failure)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.cuda.get_rng_state(), rng)


def test_pinned_trials_run():
    result = tune(Images(), 32, num_workers=2, pin_memory=True, budget=15)
    assert any(t.pin_memory and t.samples_per_second for t in result.trials)
    assert next(iter(result.loader())).is_pinned()


def test_a_batch_too_large_for_the_device_is_ruled_out():
    total = torch.cuda.get_device_properties(0).total_memory

    def step(batch):
        torch.empty(len(batch) * total // 48, dtype=torch.uint8, device="cuda")

    result = tune(range(9999), [4, 64], step=step, restore=[], budget=15)
    assert result.config.batch_size == 4 and "trial-failed" in codes(result)


def test_a_dataset_on_the_device_is_left_alone():
    loader = DataLoader(TensorDataset(torch.ones(64, 2, device="cuda")), 8)
    assert tune(loader).loader() is loader
