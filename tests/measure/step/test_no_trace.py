"""After tuning, however it ends, everything is as it was."""

import copy
import gc
import multiprocessing
import os
import random
import signal
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import optuna
import psutil
import pytest
import torch
from hazards import Healthy
from helpers import codes, tune
from simulation import rehearse
from torch import nn
from torch.utils.data import DataLoader

import speedtune
from speedtune.common.nested import instances_of
from speedtune.machine.limits import Limits
from speedtune.measure.step.snapshot import Snapshot


class Training:
    def __init__(self):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        self.model = nn.Sequential(
            nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1)
        )
        self.model.eval()
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.1, total_steps=25)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        self.losses = []
        self.loader = DataLoader(Healthy(400), 16, shuffle=True)
        self.restore = [self.model, self.optimizer, self.scheduler, self.scaler, self.losses]

    def step(self, batch):
        loss = self.model.train()(batch[0][:, None] / 400).square().mean()
        self.scaler.scale(loss * (random.random() + np.random.rand())).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()
        self.optimizer.zero_grad(set_to_none=False)
        self.losses.append(loss.item())

    def history(self, loader):
        assert not self.model.training and self.model[0].weight.grad is None
        for batch in loader:
            self.step(batch)
        return self.losses, self.model[1].running_mean.tolist(), self.scaler.get_scale()


@pytest.fixture(scope="module")
def untuned():
    training = Training()
    return training.history(training.loader)


def test_training_is_identical_to_the_last_bit(untuned):
    training = Training()
    result = rehearse(training.loader, step=training.step, restore=training.restore)
    assert result.config.num_workers > 0 and codes(result) == set()
    assert training.history(result.loader()) == untuned


def test_an_error_in_the_step_is_shown_and_undone(untuned):
    training = Training()

    def step(batch):
        training.step(batch)
        if len(training.losses) == 3:
            raise KeyError("label")

    with pytest.raises(speedtune.SpeedtuneError, match=r"(?s)step raised.*in step.*KeyError"):
        rehearse(training.loader, step=step, restore=training.restore)
    assert training.history(training.loader) == untuned


@pytest.mark.timed
@pytest.mark.parametrize("seconds", [0.01, 0.1, 0.3, 0.45, 0.6, 0.8])
def test_ctrl_c_at_any_moment(untuned, seconds, monkeypatch):
    # An interrupt inside logging can leave its lock held, which would hang later tests' threads.
    monkeypatch.setattr("logging._lock", threading.RLock())
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    training, shared = Training(), set(Path("/dev/shm").glob("*"))
    timer = threading.Timer(seconds, os.kill, [os.getpid(), signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        tune(training.loader, step=training.step, restore=training.restore, budget=10)
    assert multiprocessing.active_children() == []
    # Tests may run side by side, and then a running process's file is not ours.
    new = set(Path("/dev/shm").glob("torch_*")) - shared
    assert all(psutil.pid_exists(int(path.name.split("_")[1])) for path in new)
    assert training.history(training.loader) == untuned


def test_a_sigterm_handler_sees_restored_state():
    model, saved = nn.Linear(1, 1), []
    weight = model.weight.item()

    def step(batch):
        model.weight.data += 1
        os.kill(os.getpid(), signal.SIGTERM)

    previous = signal.signal(signal.SIGTERM, lambda *_: saved.append(model.weight.item()))
    try:
        result = rehearse(Healthy(), 4, step=step, restore=[model])
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert saved == [weight] and "SIGTERM" in result.warnings[0]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_children_end_with_the_caller_and_finished_trials_are_kept(script, tmp_path, number):
    journal = str(tmp_path / "journal.log")
    source = f"""
        import multiprocessing, time, hazards, simulation
        def step(batch):
            if len(multiprocessing.active_children()) > 2:
                print("in a trial", flush=True)
                time.sleep(60)
        simulation.rehearse(hazards.Healthy(), 16, step=step, restore=[], storage={journal!r})
    """
    with subprocess.Popen(script(source), stdout=subprocess.PIPE, text=True) as caller:
        assert caller.stdout.readline() == "in a trial\n"
        children = psutil.Process(caller.pid).children(recursive=True)
        caller.send_signal(number)
        assert caller.wait(20) == -number
        caller.stdout.read()  # Ends when the last child has closed it.
    _, alive = psutil.wait_procs(children, timeout=2)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(journal))
    assert optuna.load_study(study_name=None, storage=storage).trials[0].state.name == "COMPLETE"


def test_an_unlisted_optimizer_is_put_back_and_named():
    model = nn.Linear(1, 1)
    optimizer, before = torch.optim.Adam(model.parameters()), copy.deepcopy(model.state_dict())

    def step(batch):
        model(batch[:, None].float()).sum().backward()
        optimizer.step()

    result = rehearse(range(64), 4, step=step, restore=[])
    assert codes(result) == {"unlisted-state"} and "Adam" in result.warnings[0]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state and model.weight.grad is None


@pytest.mark.slow
def test_twenty_tunes_leak_nothing():
    def usage():
        gc.collect()
        time.sleep(0.2)  # Queues close their pipes from their own threads.
        process = psutil.Process()
        return np.array([process.num_fds(), threading.active_count(), process.memory_info().rss])

    def once():
        result = rehearse(range(2000), 4, num_workers=[0, 2], prefetch_factor=2, cache=False)
        return any(trial.num_workers for trial in result.trials)

    once()
    before = usage()
    assert all(once() for _ in range(20))
    assert (usage() - before <= [2, 0, 30 * 2**20]).all()


def test_the_copy_of_restore_counts_as_host_memory():
    weights, steps = torch.zeros(2**24), []  # 64 MiB.

    def tuned(free_mib):
        limits = Limits(cpus=2, memory_bytes=free_mib * 2**20)
        given = {"step": steps.append, "restore": [weights], "limits": lambda: limits}
        return rehearse(Healthy(), 16, num_workers=[0, 8], **given)

    refused = tuned(60)
    assert "a copy of restore needs 64 MiB" in refused.warnings[0] and not steps
    assert tuned(81).config.num_workers == 0 and tuned(4000).config.num_workers == 8


def test_the_copy_of_restore_is_freed_without_a_collection():
    gc.collect()
    gc.disable()
    try:
        result = rehearse(Healthy(), 16, num_workers=[0, 2], step=len, restore=[torch.ones(4)])
        assert result.samples_per_second and not instances_of(Snapshot)
    finally:
        gc.enable()
