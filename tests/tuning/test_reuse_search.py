"""How a study judges `reuse_buffers` and `sample_cache`."""

import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import LIMITS, codes, tune
from simulation import rehearse
from simulator import SimulatedBench, World
from torch.utils.data import DataLoader

import speedtune
from speedtune.measure.bench.cache_bench import CacheBench
from speedtune.records.measurements import CacheUse
from speedtune.search.model.pipeline import Pipeline
from speedtune.search.model.resources import SHARED_MEMORY, needs
from speedtune.settings import Settings


class Slow:
    """Reading waits for 4 ms, and the transform is random and quick."""

    def __init__(self, read=float):
        self.read, self.transform = [read], torch.rand_like

    def __len__(self):
        return 1500

    def __getitem__(self, index):
        time.sleep(0.004)
        return self.transform(torch.full((64,), self.read[0](index))), index


class ManyTensors:
    def __len__(self):
        return 4000

    def __getitem__(self, index):
        time.sleep(0.001)
        return [torch.full((3,), index) for _ in range(5)]


@pytest.mark.parametrize(
    "epochs, room, rate", [(1, 8, 100), (10, 8, 10 / (1 / 100 + 9 / 1000)), (2, 4, 2 / 0.0155)]
)
def test_the_rate_weighs_the_first_epoch_and_the_part_that_fits(epochs, room, rate):
    bench, cached = SimulatedBench(World(2, 1000, wait=0.01), 0), Settings(sample_cache=True)
    probe = bench.probe(cached, 0.1, 9)
    first = replace(probe.run, fetch_seconds=np.array([0.01]))
    run = replace(first, fetch_seconds=np.array([0.001]), first_epoch=first)
    probes = {cached: replace(probe, run=run, cache=CacheUse(1.0, 8, room))}
    pipeline = Pipeline(probes, [], replace(bench.traits, epochs=epochs), LIMITS)
    assert pipeline.rate(run) == pytest.approx(rate, rel=1e-3)
    assert pipeline.rate(pipeline.predict_run(cached)) == pytest.approx(rate, rel=1e-3)


def test_shared_memory_is_left_out_only_where_reuse_was_asked_for():
    bench = SimulatedBench(World(2, 1000, wait=0.01, sample_bytes=1e7), 0)
    arguments = Settings(2, reuse_buffers=True), bench.probe(Settings(), 0.1, 9), bench.traits, 0
    searched, asked = (dict(needs(*arguments, always))[SHARED_MEMORY] for always in (False, True))
    assert asked < 1e6 and searched > 6e7


def test_a_shared_gpu_stays_known_through_probes_and_runs():
    bench = CacheBench(SimulatedBench(World(2, 1000, wait=0.01), 0), True)
    bench.traits = replace(bench.traits, gpu_shared=True)
    bench.probe(Settings(), 0.1, 9)
    bench.run(Settings(2), 0.1, 100, 9)
    assert bench.traits.gpu_shared


def test_epochs_is_checked():
    with pytest.raises(speedtune.SpeedtuneError, match="epochs"):
        speedtune.tune(Slow(), 8, epochs=0)


@pytest.mark.timed
def test_reused_buffers_beat_the_users_own_workers_on_many_small_tensors(tmp_path):
    own = DataLoader(ManyTensors(), 16, num_workers=2, collate_fn=list)
    result = tune(own, num_workers=2, budget=12)
    assert result.config.reuse_buffers and result.speedup > 1.5
    result.save(tmp_path / "c.yaml")
    for loader in (result.loader(), speedtune.load(tmp_path / "c.yaml").loader(own)):
        tensor = next(iter(loader))[3][0]
        assert tensor.tolist() == [3] * 3 and not tensor.is_shared()


@pytest.mark.slow
@pytest.mark.usefixtures("virtual_time")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_cache_that_pays_is_chosen_and_both_rates_are_given(workers, capsys):
    given = {"num_workers": workers, "step": 0.008, "budget": 15}
    result = tune(Slow(), 32, sample_cache="auto", verbose=True, **given)
    first, later = result.first_epoch_samples_per_second, result.later_epoch_samples_per_second
    assert result.config.sample_cache and 3 * first < later and first < 250 * max(1, workers)
    assert result.samples_per_second == pytest.approx(10 / (1 / first + 9 / later))
    assert "in the first, then" in capsys.readouterr().err
    again = tune(result.loader(), **given)
    assert again.baseline.sample_cache and again.first_epoch_samples_per_second < later / 3


@pytest.mark.usefixtures("virtual_time")
def test_one_epoch_does_not_repay_a_cache():
    result = tune(Slow(), 8, num_workers=0, sample_cache="auto", epochs=1, budget=10)
    assert not result.config.sample_cache and result.first_epoch_samples_per_second is None
    assert any(trial.sample_cache for trial in result.trials)


@pytest.mark.usefixtures("virtual_time")
def test_a_cache_that_is_off_is_advised_with_its_size():
    result = tune(Slow(), 8, num_workers=0, budget=15)
    tip = next(tip for tip in result.diagnosis.advice if tip.kind == "sample_cache")
    assert 2 < tip.gain < 9 and "KiB" in tip.text
    assert not any(trial.sample_cache for trial in result.trials)


def test_data_that_changes_gets_no_cache():
    changing = Slow(lambda index: time.time() % 1)
    result = rehearse(changing, 8, num_workers=0, sample_cache="auto")
    assert "sample-cache-off" in codes(result) and not result.config.sample_cache


def test_fixed_threads_leave_the_cache_out_and_say_so():
    result = rehearse(Slow(), 8, num_workers=0, sample_cache="auto", fetch_threads=4)
    assert not any(trial.sample_cache for trial in result.trials)
    assert any("can't be used with fetch_threads" in note for note in result.notes)
