"""Each hazard's right outcome. The docstrings in hazards.py state them."""

import faulthandler
import multiprocessing
import os
import re
import signal
import socket
import time

import hazards
import numpy as np
import psutil
import pytest
import torch
from helpers import assert_whole_epoch, codes, tune
from simulation import STEP_BOUND, rehearse
from torch.utils.data import DataLoader, TensorDataset, get_worker_info

import speedtune
from speedtune.machine.limits import Limits


def test_own_generator_keeps_its_worker_count():
    dataset = hazards.OwnGenerator()
    result = rehearse(dataset, 16)
    assert result.config.num_workers == 0 and codes(result) == {"own-generator"}
    assert "dataset.rng" in result.warnings[0]
    assert dataset.rng.random() == np.random.default_rng(0).random()


def reseed(worker):
    info = get_worker_info()
    info.dataset.rng = np.random.default_rng(info.seed)


def test_a_generator_that_each_worker_reseeds_is_fine():
    result = rehearse(hazards.OwnGenerator(), 16, worker_init_fn=reseed)
    assert result.config.num_workers > 1 and codes(result) == set()


def test_a_loader_with_worker_init_fn_keeps_a_worker():
    loader = DataLoader(range(4000), 16, num_workers=2, worker_init_fn=lambda _: None)
    result = rehearse(loader)
    assert result.config.num_workers >= 1
    assert all(trial.num_workers for trial in result.trials if trial.phase != "probe")


def test_a_dataset_that_only_works_in_workers_keeps_them():
    class NeedsWorker(hazards.Healthy):
        def __getitem__(self, index):
            return get_worker_info().id

    assert rehearse(DataLoader(NeedsWorker(), 16, num_workers=1)).config.num_workers >= 1


def test_persistence_is_suggested_but_only_used_when_allowed():
    dataset = hazards.ChangedBetweenEpochs(400)
    result = rehearse(dataset, 8)
    loader = result.loader()
    assert loader.num_workers > 0 and not loader.persistent_workers
    assert result.config.keep_workers  # It has the same gain, and so takes the advice's place.
    assert "persistent_workers" not in [advice.kind for advice in result.diagnosis.advice]
    for stage in (0, 1):
        dataset.stage = stage
        assert {int(batch[2][0]) for batch in loader} == {stage}
    dataset.unseen = (each for each in ())  # It can't be compared, so no worker can be kept.
    assert "persistent_workers" in [advice.kind for advice in rehearse(dataset, 8).diagnosis.advice]
    assert rehearse(dataset, 8, persistent_workers=[False, True]).config.persistent_workers


def test_a_lock_held_at_fork_times_out():
    loader = DataLoader(hazards.LockedAtFork(20), 4)
    result = rehearse(loader, budget=1.5)
    assert result.loader() is loader and codes(result) == {"not-measured"}
    assert_whole_epoch(loader, 20)


class FailsWhenCrowded(hazards.Healthy):
    def __init__(self, fail):
        super().__init__(20_000)
        self.fail = fail

    def __getitem__(self, index):
        if (info := get_worker_info()) and info.id == 2:
            self.fail()
        return super().__getitem__(index)


def segfault():
    faulthandler.disable()
    os.kill(os.getpid(), signal.SIGSEGV)


def refuse():
    raise ConnectionError("too many clients")


@pytest.mark.parametrize(
    ("dataset", "workers", "reason"),
    [
        (hazards.KilledWhenCrowded(), "auto", "killed by SIGKILL"),
        (FailsWhenCrowded(segfault), [0, 2, 3], "killed by SIGSEGV"),
        (FailsWhenCrowded(refuse), [0, 2, 3], "too many clients"),
        (FailsWhenCrowded(lambda: time.sleep(1000)), [0, 2, 3], "hung"),
    ],
)
def test_a_faulty_worker_costs_one_trial(dataset, workers, reason):
    result = rehearse(dataset, 16, num_workers=workers)
    assert result.config.num_workers == 2
    assert codes(result) == {"trial-failed"} and reason in result.warnings[0]
    failed = [trial for trial in result.study.trials if trial.user_attrs["failure"]]
    assert failed and all(t.state.name == "PRUNED" and t.constraints["failed"] > 0 for t in failed)


class DamagedWhereAWorkerReads(hazards.OneCorruptSample):
    """The first sample that any worker reads is the corrupt one, from then on for every reader."""

    def __init__(self):
        super().__init__()
        self.damaged = multiprocessing.RawValue("i", -1)

    def __getitem__(self, index):
        if self.damaged.value < 0 and (info := get_worker_info()) and info.id == 0:
            self.damaged.value = index
        self.corrupt = self.damaged.value
        return super().__getitem__(index)


def assert_passed_over(result, index):
    assert result.config.num_workers > 1 and codes(result) == {"bad-sample"}
    assert re.search(rf"index ({index}) \(ValueError: record \1 is damaged\)", result.warnings[0])


@pytest.mark.parametrize("size", [4, None])
def test_a_corrupt_sample_that_one_reader_meets_is_passed_over(size):
    assert_passed_over(rehearse(DataLoader(hazards.OneCorruptSample(40, corrupt=33), size)), 33)


def test_a_corrupt_sample_that_a_worker_meets_is_passed_over():
    assert_passed_over(rehearse(DamagedWhereAWorkerReads(), 8, shuffle=True), r"\d+")


class Quick(list):
    def __getitem__(self, index):
        return 1 // super().__getitem__(index)


class ReadInBatches(Quick):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@pytest.mark.parametrize(
    "dataset",
    [
        Quick([0] * 50 + [1] * 950),
        ReadInBatches([0, *[1] * 19] * 50),
        [None, *[1] * 199] * 5,  # Only collating fails.
    ],
)
def test_many_bad_samples_are_passed_over_too(dataset):
    result = rehearse(dataset, 8, num_workers=[0, 2])
    assert result.config.num_workers == 2 and codes(result) == {"bad-sample"}


def test_a_dataset_whose_reads_mostly_fail_is_blamed():
    with pytest.raises(speedtune.SpeedtuneError, match=r"(?s)at index \d+.*__getitem__.*ZeroDiv"):
        rehearse(Quick([1, *[0] * 9] * 100), 8)


def test_ragged_samples_point_at_padding():
    with pytest.raises(speedtune.SpeedtuneError, match=r"(?s)Collating.*PadCollate"):
        rehearse(hazards.Ragged(), 8)


def test_growing_memory_is_projected():
    limits = Limits(cpus=8, memory_bytes=160 * 2**20)  # So that memory is what limits.
    result = rehearse(hazards.GrowingMemory(20_000, cap_mib=24), 16, limits=lambda: limits)
    most = max(result.trials, key=lambda trial: trial.num_workers)
    assert 1 <= most.num_workers <= 160 // 24
    assert most.memory_bytes >= most.num_workers * 20 * 2**20


def test_growth_without_end_is_reported_and_gets_no_more_workers():
    result = rehearse(hazards.GrowingMemory(10**7, cap_mib=10**6), 16)
    assert result.config.num_workers == 0 and "growing-memory" in codes(result)


def test_a_batch_that_pinning_skips():
    result = rehearse(hazards.Healthy(64), 16, collate_fn=hazards.OpaqueBatch.collate)
    assert not result.config.pin_memory and codes(result) == {"unpinned-batch"}
    assert "OpaqueBatch" in result.warnings[0] and "pin_memory()" in result.warnings[0]


@pytest.mark.usefixtures("virtual_time")
def test_cold_and_warm_runs_are_not_compared(tmp_path):
    result = tune(hazards.ColdFirstRead(tmp_path, 120), 8, num_workers=2, prefetch_factor=[2, 3])
    assert result.speedup == 1 and result.config.prefetch_factor == 2
    assert result.trials[0].cold and not result.trials[-1].cold
    assert codes(result) == set()


def test_threads_are_suggested_but_never_added_unasked():
    result = rehearse(hazards.SharedScratch(600), 16)
    assert result.config.num_workers > 0
    assert {trial.fetch_threads for trial in result.trials} == {1}
    assert "fetch_threads" in [advice.kind for advice in result.diagnosis.advice]
    assert_whole_epoch(result.loader(), 600)


def test_a_cache_that_dies_with_workers():
    dataset = hazards.FillsOwnCache()
    result = rehearse(dataset, 16, shuffle=True)
    assert result.config.num_workers == 0 and codes(result) == {"own-cache"}
    assert dataset.cache == {}


def test_tensors_on_a_device_are_left_alone():
    loader = DataLoader(TensorDataset(torch.ones(64, 2, device="meta")), 8)
    result = rehearse(loader)
    assert result.loader() is loader and "dataset.tensors[0] (meta)" in result.warnings[0]


def test_an_open_connection_is_never_used_by_a_child():
    class Connected(hazards.Healthy):
        def __getitem__(self, index):
            self.connection.sendall(b"read")
            return self.connection.recv(1)

    dataset = Connected()
    dataset.connection, server = socket.socketpair()
    with dataset.connection, server:
        result = rehearse(dataset, 4)
        assert result.config.num_workers == 0 and "dataset.connection" in result.warnings[0]
        with pytest.raises(BlockingIOError):
            server.recv(4, socket.MSG_DONTWAIT)


def test_running_out_of_device_memory_rules_a_batch_size_out():
    def step(batch):
        if len(batch) > 16:
            raise torch.OutOfMemoryError("CUDA out of memory")

    result = rehearse(range(4000), [32, 8, 16, 64], step=step, restore=[], world=STEP_BOUND)
    assert result.config.batch_size == 16 and result.speedup is None
    assert any("device ran out of memory" in text for text in result.warnings)
    assert 64 not in {trial.batch_size for trial in result.trials}
    with pytest.raises(speedtune.SpeedtuneError, match="smaller batch_size"):
        rehearse(range(4000), 32, step=step, restore=[])


@pytest.mark.parametrize(("end", "reason"), [("kill", "SIGKILL"), ("suspend", "hung|too slow")])
def test_a_worker_that_stops_halfway_through_a_message_does_not_hang(end, reason):
    class Large(hazards.Healthy):
        def __getitem__(self, index):
            return super().__getitem__(index), b"x" * 2**18

    def step(batch):
        if workers := [p for p in psutil.Process().children() if p.name() == "pt_data_worker"]:
            time.sleep(0.2)  # Their next batches now fill the pipe.
            for worker in workers:
                getattr(worker, end)()

    result = rehearse(Large(), 4, num_workers=[0, 2], step=step, restore=[])
    failures = [trial.failure for trial in result.trials if trial.failure]
    assert result.config.num_workers == 0
    assert failures and all(re.search(reason, failure) for failure in failures)
    assert end == "suspend" or codes(result) == {"trial-failed"}


def test_look_alikes_of_hazards_still_get_workers():
    class SeededByIndex(hazards.Healthy):
        def __init__(self, size):
            super().__init__(size)
            self.generator, self.opened = torch.Generator(), set()

        def __getitem__(self, index):
            if index // 4 not in self.opened:  # A shard, opened once in each process.
                self.opened.add(index // 4)
                time.sleep(0.004)
            return [index, torch.rand(9, generator=self.generator.manual_seed(index)), 0]

    result = rehearse(SeededByIndex(10**5), 16, shuffle=True, num_workers=[0, 3])
    assert result.config.num_workers == 3 and codes(result) == set()


@pytest.mark.skipif(not hasattr(torch.random, "thread_safe_generator"), reason="a recent addition")
def test_the_checks_pose_with_torch_s_own_worker_info():
    class Draws(torch.utils.data.IterableDataset):
        def __iter__(self):
            info = torch.utils.data.get_worker_info()
            for index in range(info.id if info else 0, 2000, info.num_workers if info else 1):
                time.sleep(0.002)
                yield index, torch.rand(1, generator=torch.random.thread_safe_generator())

    result = rehearse(Draws(), 8, num_workers=[0, 2])
    assert result.config.num_workers == 2 and codes(result) == set()
