"""Every test that expects a miss also shows a hit, so that a cache that never answers fails it."""

import os
import time
from dataclasses import replace

import numpy as np
import pytest
from hazards import Healthy
from helpers import LIMITS, codes, tune
from simulation import ROWS, WORLD, Stalls, simulate
from simulator import SimulatedBench

from speedtune.notices import Notice
from speedtune.records.measurements import Probe, Run
from speedtune.records.results import Conclusion, Outcome
from speedtune.settings import TABLE, Settings
from speedtune.tuning.result_cache import ResultCache

FEW = {"num_workers": [0, 2], "prefetch_factor": 2}
SAVED = Conclusion(Outcome(config=Settings(2), baseline=Settings()), [Notice("code", "text")], [1])


def probe(wait=0.0, cpu=0.0, step=0.005):
    """Of batches of 20, from the costs of one sample."""
    steps = np.array([step])
    run = Run(Settings(batch_size=20), 20, np.array([20 * (wait + cpu)]), steps, 20 * cpu)
    return Probe(
        run=run,
        load_cpu_seconds=20 * cpu,
        step_seconds=steps,
        step_cpu_seconds=0.0,
        batch_bytes=0,
        shared_bytes=0,
        tensors=0,
        seconds=0.1,
    )


@pytest.mark.parametrize(
    ("old", "new", "hit"),
    [
        (probe(0.002, 5e-5), probe(0.0025, 2e-4), True),  # A busy host wakes sleepers late.
        (probe(0.002), probe(0.003), False),
        (probe(0.05), probe(0.055), True),
        (probe(0.05), probe(0.062), False),
        (probe(cpu=0.002), probe(cpu=0.003), True),
        (probe(cpu=0.002), probe(cpu=0.004), False),
        (probe(0.002, step=0.04), probe(0.002, step=0.044), True),
        (probe(0.002, step=0.04), probe(0.002, step=0.052), False),
    ],
)
def test_drift_is_a_hit_and_a_changed_cost_a_miss(old, new, hit):
    for saved, fresh in ((old, new), (new, old)):
        ResultCache("key", LIMITS, saved).write(SAVED)
        assert ResultCache("key", LIMITS, saved).read() == SAVED
        assert ResultCache("key", LIMITS, fresh).read() == (SAVED if hit else None)


def test_a_second_call_is_answered_from_the_cache():
    first, second = simulate(**FEW), simulate(**FEW)
    assert second.cached
    assert not first.cached and second.study is None
    assert (second.config, second.trials) == (first.config, first.trials)
    assert (second.diagnosis, second.notes) == (first.diagnosis, first.notes)
    assert second.speedup_interval == first.speedup_interval
    assert second.loader().num_workers == first.config.num_workers == 2
    assert not simulate(**FEW, cache=False).cached


def test_without_the_cache_nothing_is_written(own_cache):
    simulate(**FEW, cache=False)
    assert not simulate(**FEW).cached and simulate(**FEW).cached


def test_warnings_come_back_with_a_cached_result():
    first, second = (simulate(**FEW, batch_size=[1, 64]) for _ in range(2))
    assert second.cached and "[batch-size-changed]" in first.warnings[0]
    assert second.warnings == first.warnings


@pytest.mark.usefixtures("virtual_time")
def test_real_probes_of_an_unchanged_workload_agree_and_changed_ones_do_not(monkeypatch):
    delays = {"LOAD_SECONDS": (0.003, 0.013), "STEP_SECONDS": (0.02, 0.06)}
    for name, (delay, _) in delays.items():
        monkeypatch.setenv(name, str(delay))  # Where the key can't see it, and only a probe can.

    class Transformed(Healthy):
        def __getitem__(self, index):
            return time.sleep(float(os.getenv("LOAD_SECONDS"))) or super().__getitem__(index)

    def cached():
        def step(batch):
            time.sleep(float(os.getenv("STEP_SECONDS")))

        return tune(Transformed(), 8, budget=3, num_workers=0, step=step, restore=[]).cached

    assert not cached()
    for name, (_, longer) in delays.items():
        assert cached()
        monkeypatch.setenv(name, str(longer))
        assert not cached()


def test_a_result_with_a_large_gain_unconfirmed_is_not_kept(own_cache):
    arguments = {name: TABLE[name].default for name in TABLE if TABLE[name].searched_by_default}
    arguments["num_workers"] = [0, 4]
    stalled = simulate(bench=Stalls(WORLD, 30), **arguments)
    assert "unconfirmed" in stalled.warnings[0] and not list(own_cache.iterdir())
    assert not simulate(**arguments).cached and simulate(**arguments).cached


def on(limits=LIMITS, **changes):
    return {"bench": SimulatedBench(replace(WORLD, **changes), 0, limits)}


def step(batch):
    pass


@pytest.mark.parametrize(
    "change",
    [
        {"dataset": ROWS[1:]},
        {"collate_fn": list},
        {"step": lambda batch: step(batch)},
        {"num_workers": [0, 3]},
        {"budget": 20},
        {"machine": {"cpus": 96}},
        on(wait=0.008),
        on(step=0.004),
        on(replace(LIMITS, memory_bytes=2**26)),  # The winner no longer fits.
        on(replace(LIMITS, shared_memory_bytes=2**26)),
        on(replace(LIMITS, local_ranks=2)),
    ],
)
def test_whatever_changes_the_answer_retunes(change):
    usual = {**FEW, "step": step, "restore": []}
    assert not simulate(**usual).cached and simulate(**usual).cached
    assert not simulate(**usual | change).cached


@pytest.mark.parametrize(
    "damage", [lambda data: data[:50], lambda _: b"[]", lambda _: b'{"costs": 1}']
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(own_cache, damage):
    simulate(**FEW)
    (entry,) = own_cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert not simulate(**FEW).cached and simulate(**FEW).cached


def test_a_cache_that_cannot_be_written_costs_only_the_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SPEEDTUNE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    result = simulate(**FEW)
    assert result.config.num_workers == 2 and codes(result) == {"not-cached"}
