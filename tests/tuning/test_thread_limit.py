"""When `tune` limits the threads of BLAS, OpenMP and OpenCV, and what it says when it can't."""

import hashlib
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from simulation import rehearse
from simulator import SimulatedBench, World
from threadpoolctl import ThreadpoolController
from torch.utils.data import DataLoader, IterableDataset, default_collate

import speedtune
from speedtune.report.summary import paste_line

WORLD = World(2, 100_000, cpu=0.01, step=0.0001)
ONES = np.ones((400, 400))


@cache
def blas():
    return ThreadpoolController().select(user_api="blas")


def blas_threads():
    return max((each["num_threads"] for each in blas().info()), default=1)


pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(blas_threads() < 2, reason="BLAS has no threads"),
]


class Products:
    def __len__(self):
        return WORLD.samples

    def __getitem__(self, index):
        return index + (ONES @ ONES)[0, 0]  # Whole numbers, which no order of sums rounds.


class Counting(Products):
    """Its samples depend on the threads, on any processor."""

    def __getitem__(self, index):
        return super().__getitem__(index), blas_threads()


class Remembering(Counting):
    __getitem__ = cache(Counting.__getitem__)


class CountingInBatches(Products):
    def __getitems__(self, indices):
        return [(self[index], blas_threads() * (len(indices) > 1)) for index in indices]


def counting_collate(samples):
    return default_collate(samples), blas_threads()


class Stream(IterableDataset):
    def __iter__(self):
        return (Products()[index] for index in range(WORLD.samples))


class Sleeping(Products):
    def __getitem__(self, index):
        time.sleep(0.002)
        return index


class InTorch(Products):
    def __getitem__(self, index):
        return (torch.ones(400, 400) @ torch.ones(400, 400))[0, 0]


class InPythonThreads(Products):
    def __getitem__(self, index):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(hashlib.sha256, bytes(2**22)).result().digest()[0]


def slow_down(monkeypatch, *, limited):
    """Simulated workers with a limit, or those without one, need far more CPU time."""
    run = SimulatedBench.run

    def run_with_threads(bench, settings, *arguments):
        is_slow = settings.num_workers and bool(settings.native_threads) == limited
        bench.world = replace(WORLD, cpu=WORLD.cpu * (4 if is_slow else 1))
        return run(bench, settings, *arguments)

    monkeypatch.setattr(SimulatedBench, "run", run_with_threads)


@pytest.fixture(autouse=True)
def threads_fight(monkeypatch, request):
    slow_down(monkeypatch, limited=getattr(request, "param", False))


def tuned(source, **arguments):
    fixed = {"prefetch_factor": 2, "reuse_buffers": False, "budget": 60}
    return rehearse(source, world=WORLD, **fixed | arguments)


def advice_on_threads(result):
    return [each.text for each in result.diagnosis.advice if each.kind == "native_threads"]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_limit_is_found_saved_and_applied(tmp_path, method):
    loader = DataLoader(Products(), 16, num_workers=2, multiprocessing_context=method)
    result = tuned(loader, num_workers=2)
    assert result.config.native_threads == 1 and result.baseline.native_threads is None
    assert not advice_on_threads(result)
    assert {trial.params["native_threads"] for trial in result.study.trials} == {None, 1}
    assert "native_threads=1" in paste_line(result.config)
    assert "native threads" in result._repr_html_()
    assert next(iter(result.loader())).tolist() == [*range(400, 416)]

    result.save(tmp_path / "config.yaml")
    loaded = speedtune.load(tmp_path / "config.yaml").loader(Counting())
    _, threads = next(iter(pickle.loads(pickle.dumps(loaded))))
    assert set(threads.tolist()) == {1} and blas_threads() > 1


def test_added_workers_get_the_limit():
    config = tuned(DataLoader(Products(), 16), num_workers=[0, 2]).config
    assert (config.num_workers, config.native_threads) == (2, 1)


def test_a_stream_gets_the_limit():
    assert tuned(DataLoader(Stream(), 16, num_workers=1), num_workers=1).config.native_threads == 1


def test_tuning_again_starts_from_the_limit():
    loader = speedtune.Config(2, batch_size=16, native_threads=1).loader(Products())
    result = tuned(loader, num_workers=2)
    assert result.loader() is loader and not advice_on_threads(result)


@pytest.mark.parametrize("threads_fight", [True], indirect=True)
def test_threads_that_help_stay():
    result = tuned(DataLoader(Products(), 16, num_workers=2), num_workers=2)
    assert result.config.native_threads is None and not advice_on_threads(result)


@pytest.mark.parametrize(
    ("dataset", "collate"),
    [
        (Counting(), None),
        (Remembering(), None),
        (CountingInBatches(), None),
        (Products(), counting_collate),
    ],
    ids=["samples", "cached samples", "__getitems__", "collate_fn"],
)
def test_data_that_depends_on_the_threads_keeps_them_and_gets_advice(dataset, collate):
    result = tuned(DataLoader(dataset, 16, True, num_workers=2, collate_fn=collate), num_workers=2)
    assert not any(trial.native_threads for trial in result.trials)
    (text,) = advice_on_threads(result)
    assert "BLAS, OpenMP or OpenCV" in text and "OPENBLAS_NUM_THREADS=1" in text


@pytest.mark.parametrize(
    "dataset", [Sleeping(), InTorch(), InPythonThreads()], ids=lambda each: type(each).__name__
)
def test_other_data_spends_no_trial_on_the_limit(dataset):
    result = tuned(DataLoader(dataset, 16, num_workers=2), num_workers=2)
    assert not any(trial.native_threads for trial in result.trials)
    assert not advice_on_threads(result)
