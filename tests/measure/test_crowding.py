"""Tuning beside other jobs."""

import math
import os
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import LIMITS, FakeClock, codes, tune, using
from workloads import Waits, busy_neighbours

from speedtune.machine import cgroups, neighbours
from speedtune.machine.limits import read_limits
from speedtune.machine.neighbours import Neighbours
from speedtune.measure.bench.idle_cores import without_queueing
from speedtune.records.measurements import Run
from speedtune.settings import Settings


@pytest.mark.parametrize(("workers", "wait", "idle"), [(0, 0, 0.1), (12, 0, 0.6), (2, 0.5, 0.6)])
def test_waiting_for_others_is_taken_out_and_sharing_with_our_own_is_not(workers, wait, idle):
    cpu, queued = np.array([0.1]), np.array([0.8])
    run = Run(Settings(workers), 1, cpu + queued + wait, np.zeros(1), 0.1)
    assert without_queueing(run, queued, cpu, 2).fetch_seconds == pytest.approx([idle])


def test_a_run_in_which_no_cpu_tick_fell_keeps_its_start_up():
    run = Run(Settings(4), 1, np.array([0.05]), np.zeros(1), 0.0, overhead_seconds=0.3)
    assert without_queueing(run, np.array([0.01]), np.zeros(1), 2).overhead_seconds == 0.3


def test_a_group_s_cpu_time_is_read_from_either_version(tmp_path):
    (tmp_path / "cpuacct.usage").write_text("3000000000\n")
    assert cgroups.cpu_seconds(tmp_path) == 3
    (tmp_path / "cpu.stat").write_text("usage_usec 2000000\nuser_usec 1\n")
    assert cgroups.cpu_seconds(tmp_path) == 2


class Bursts(Neighbours):
    """Others use every core during each (start, end) of a clock that only `sleep` moves."""

    def __init__(self, monkeypatch, *busy):
        super().__init__(LIMITS)
        self.busy, self.clock = busy, FakeClock()
        fake_time = SimpleNamespace(perf_counter=self.clock, sleep=self.clock.sleep)
        monkeypatch.setattr(neighbours, "time", fake_time)

    def _clocks(self, pid):
        used = sum(max(0, min(end, self.clock.now) - start) for start, end in self.busy)
        return np.array([self.clock.now, used * max(len(self._cores), LIMITS.cpus), 0])

    def trial(self, seconds, deadline=math.inf):
        """The share that others took, and the time that went to looking for them."""
        with self.watch(deadline=deadline) as crowding:
            self.clock.sleep(seconds)
            end = self.clock.now
        return crowding.taken, self.clock.now - end


def test_a_job_that_pauses_as_the_trial_ends_is_noticed(monkeypatch):
    taken, looked = Bursts(monkeypatch, (0, 0.9), (1.5, 2.4)).trial(1)
    assert taken > 0.8 and looked == pytest.approx(0.6)


@pytest.mark.parametrize(("deadline", "looked"), [(0.5, 0.15), (1.5, 0.45)])
def test_a_longer_look_ends_before_the_deadline(monkeypatch, deadline, looked):
    assert Bursts(monkeypatch, (0, 1)).trial(1, deadline) == pytest.approx((0, looked))


def test_longer_looks_end_when_only_a_server_works_for_the_trials(monkeypatch):
    others, seen = Bursts(monkeypatch, (0, 0.2), (10, 15), (20, 25)), []
    for start, end in others.busy:
        others.clock.now = start
        seen.append(others.trial(end - start))
    taken, looked = zip(*seen, strict=True)
    assert not any(taken) and looked == pytest.approx((0.3, 1.05, 0.15))


@pytest.mark.alone
@pytest.mark.timed
@pytest.mark.parametrize("period", [None, 1.5])
def test_cpu_time_taken_from_others_is_no_gain_and_is_not_cached(period, own_cache):
    cpus, cores = read_limits().cpus, len(os.sched_getaffinity(0))
    dataset = Waits([0] * 20_000, (1,), cpu=0.002)
    with using(neighbours=Neighbours), busy_neighbours(3 * cores, period):
        result = tune(dataset, 16, shuffle=True, budget=12, limits=read_limits)
    assert "cpu-busy" in codes(result) and result.diagnosis.verdict == "cpu"
    assert result.config.num_workers <= 1.5 * math.ceil(cpus)
    assert result.speedup_interval[0] <= cpus and not list(own_cache.iterdir())


@pytest.mark.usefixtures("virtual_time")
def test_our_own_work_is_no_neighbour(monkeypatch):
    cores = os.sched_getaffinity(0)
    cpus = len(cores)

    def cores_that_only_we_use(percpu):
        each = SimpleNamespace(user=time.process_time() / cpus, system=0)
        return [each] * (1 + max(cores))

    monkeypatch.setattr(time, "process_time", lambda: cpus * time.perf_counter())  # All are busy.
    monkeypatch.setattr("psutil.cpu_times", cores_that_only_we_use)
    monkeypatch.setattr(cgroups, "cpu_seconds", lambda group: time.process_time())
    others = Neighbours(replace(read_limits(), cpus=cpus))
    others._stay_while_idle = lambda seconds: True
    with others.watch() as crowding:
        time.sleep(10)
    assert not crowding.taken
