"""Runs on any accelerator. `make gpu-check` runs it, and so does CI, on the emulated one."""

import copy
import os
import pickle
import time

import pytest
import torch
from helpers import codes, tune
from simulation import STEP_BOUND, rehearse
from torch.utils.data import DataLoader, Dataset, TensorDataset

import speedtune
from speedtune.machine.nvml import card_names

pytestmark = pytest.mark.gpu


@pytest.fixture
def device():
    return torch.empty(1, device=torch.accelerator.current_accelerator()).device


@pytest.fixture
def backend(device):
    if device.type == "mps":
        pytest.skip("MPS has no pinning, NVML or fixed memory")
    return torch.get_device_module(device)


class Images(Dataset):
    def __len__(self):
        return 2000

    def __getitem__(self, index):
        time.sleep(0.002)
        return torch.rand(3, 32, 32)


def test_a_real_step_is_watched_and_undone(device, backend):
    model = torch.nn.Linear(32, 32).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    before, rng = copy.deepcopy(model.state_dict()), backend.get_rng_state()

    def step(batch):
        output = model(batch.to(device, non_blocking=True))
        (output * torch.rand_like(output)).square().mean().backward()
        optimizer.step()

    result = rehearse(Images(), 16, step=step, restore=[model, optimizer])
    assert result.config.num_workers > 0 and not optimizer.state
    has_nvml = bool(card_names())
    assert all(bool(t.gpu_memory_bytes) == has_nvml for t in result.trials if not t.failure)
    assert all(torch.equal(before[k].cpu(), v.cpu()) for k, v in model.state_dict().items())
    assert torch.equal(backend.get_rng_state(), rng)


@pytest.mark.timed
def test_the_rate_is_that_of_a_real_epoch(device):
    square = torch.ones(256, 256, device=device)

    def step(batch):
        batch.to(device, non_blocking=True)
        square @ square

    result = tune(Images(), 16, num_workers=0, step=step, restore=[], budget=8)
    start = time.perf_counter()
    for batch in result.loader():
        step(batch)
    torch.accelerator.synchronize()
    assert result.samples_per_second == pytest.approx(2000 / (time.perf_counter() - start), rel=0.2)


def test_pinned_trials_run(backend):
    result = rehearse(Images(), 16, num_workers=2, pin_memory=True)
    assert any(t.pin_memory and t.samples_per_second for t in result.trials)
    assert any(note.startswith("Pinning:") for note in result.notes)
    assert next(iter(result.loader())).is_pinned()


def test_batches_in_reused_buffers_are_pinned_and_can_be_kept(backend):
    rows = [torch.full((2**17,), float(at)) for at in range(96)]
    kept = list(speedtune.Config(2, pin_memory=True, batch_size=4, reuse_buffers=True).loader(rows))
    assert all(batch.is_pinned() for batch in kept) and torch.cat(kept).equal(torch.stack(rows))


def test_a_batch_too_large_for_the_device_is_ruled_out(device, backend):
    total = backend.get_device_properties(device).total_memory

    def step(batch):
        torch.empty(len(batch) * total // 48, dtype=torch.uint8, device=device)

    result = rehearse(range(9999), [4, 64], num_workers=0, step=step, restore=[], world=STEP_BOUND)
    assert result.config.batch_size == 4 and "trial-failed" in codes(result)


def test_a_dataset_on_the_device_is_left_alone(device):
    loader = DataLoader(TensorDataset(torch.ones(64, 2, device=device)), 8)
    assert rehearse(loader).loader() is loader


def test_a_collate_function_that_uses_the_device_is_left_alone(device):
    mean = torch.ones(1, device=device)
    loader = DataLoader(Images(), 8, collate_fn=lambda rows: torch.stack(rows).to(device) - mean)
    result = rehearse(loader)
    assert result.loader() is loader and f"mean ({device}) is on a device" in result.warnings[0]


def test_a_collate_function_that_can_reach_an_optimizer_gets_workers(device):
    class Module:
        def __init__(self):
            self.model = torch.nn.Linear(2, 2).to(device)
            self.optimizer = torch.optim.Adam(self.model.parameters())

        def collate(self, rows):
            return torch.stack(rows)

    module = Module()
    module.model(torch.ones(2, device=device)).sum().backward()
    module.optimizer.step()
    result = rehearse(Images(), 8, collate_fn=module.collate)
    assert result.config.num_workers and not result.warnings


def test_a_pinned_buffer_that_loading_fills_is_left_alone(backend):
    buffer = torch.zeros(8, 3, 32, 32).pin_memory()
    loader = DataLoader(Images(), 8, collate_fn=lambda rows: torch.stack(rows, out=buffer) * 1)
    result = rehearse(loader)
    assert result.loader() is loader and "buffer is in pinned memory" in result.warnings[0]
    assert not buffer.any()


def test_pinned_tensors_that_are_only_read_are_tuned(backend):
    rows = torch.rand(640, 4).pin_memory()
    result = rehearse(DataLoader(TensorDataset(rows), 8))
    assert result.config.batch_indexing and not result.warnings
    assert torch.cat([batch for (batch,) in result.loader()]).equal(rows)


def test_a_dataset_that_only_reads_pinned_memory_gets_workers(backend):
    class Labelled(Images):
        labels = torch.arange(2000).pin_memory()

        def __len__(self):
            return 160

        def __getitem__(self, index):
            return super().__getitem__(index), self.labels[index]

    result = rehearse(DataLoader(Labelled(), 8))
    assert result.config.num_workers and not result.warnings
    assert torch.cat([labels for _, labels in result.loader()]).tolist() == list(range(160))


def works_in_a_fork(action):
    if not (pid := os.fork()):
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def test_what_a_fork_can_do(device, backend):
    """This holds the emulator to what a real card does."""
    tensor, pinned = torch.ones(4, device=device), torch.ones(4).pin_memory()
    actions = {
        "shape": lambda: tensor.shape,
        "view": lambda: tensor.detach().view(2, 2),
        "seed": lambda: torch.manual_seed(0),
        "write to pinned memory": lambda: pinned.add_(1),
        "print": lambda: repr(tensor),
        "pickle": lambda: pickle.dumps(tensor),
        "index": lambda: tensor[0],
        "compute": lambda: tensor + 1,
        "allocate": lambda: torch.empty(1, device=device),
        "pin": lambda: torch.ones(1).pin_memory(),
        "ask whether pinned": lambda: pinned.is_pinned(),
        "read the generator": backend.get_rng_state,
        "read its seed": backend.initial_seed,
    }
    working = [name for name, action in actions.items() if works_in_a_fork(action)]
    assert working == ["shape", "view", "seed", "write to pinned memory"]
    assert pinned.eq(2).all()
