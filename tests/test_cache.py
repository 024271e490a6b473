import threading
import time

import numpy as np
import pytest
from hazards import Healthy
from helpers import tune

from speedtune.common.files import write_atomically
from speedtune.machine.limits import Limits
from speedtune.records.measurements import Probe, Run
from speedtune.settings import Settings
from speedtune.tuning.result_cache import Cache

COST = {"transform": 0.0, "step": 0.0}


class Transformed(Healthy):
    def __getitem__(self, index):
        time.sleep(0.003 + COST["transform"])
        return super().__getitem__(index)


def step(batch):
    time.sleep(0.02 + COST["step"])


def call(dataset=None, **changes):
    arguments = {"num_workers": [0, 2], "prefetch_factor": 2, "step": step, "restore": []}
    return tune(dataset or Transformed(), 8, budget=3, **arguments | changes)


def probe(wait=0.0, cpu=0.0, step=0.005):
    """Of batches of 20, from the costs of one sample."""
    steps = np.array([step])
    run = Run(Settings(batch_size=20), 20, np.array([20 * (wait + cpu)]), steps, 20 * cpu)
    return Probe(run, 20 * cpu, steps, 0.0, 0, 0, 0, 0.1)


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
        Cache("key").write(saved, [], {"winner": 1})
        assert Cache("key").read(fresh, Limits(2, 2**30)) == ({"winner": 1} if hit else None)


def test_a_second_call_is_answered_from_the_cache(monkeypatch):
    monkeypatch.setattr("speedtune.tuning.result_cache._agree", lambda *_: True)  # Tested above.
    first, second = call(), call()
    assert second.cached
    assert not first.cached and second.study is None
    assert (second.config, second.trials) == (first.config, first.trials)
    assert second.speedup_interval == first.speedup_interval
    assert second.loader().num_workers == first.config.num_workers
    assert not call(cache=False).cached


def test_real_probes_of_an_unchanged_workload_agree():
    calls = (call(num_workers=0, prefetch_factor=None) for _ in range(8))  # A stall is a miss.
    assert any(result.cached for result in calls)


def test_a_result_with_a_large_gain_unconfirmed_is_not_kept(monkeypatch, own_cache):
    monkeypatch.setattr(
        "speedtune.search.select_winner._unconfirmed", lambda *_: "left a gain open"
    )
    assert "left a gain open" in " ".join(call(num_workers=0, prefetch_factor=None).warnings)
    assert not list(own_cache.iterdir())


def test_whatever_changes_the_answer_retunes(monkeypatch, own_cache):
    def cached(**changes):
        return call(num_workers=0, prefetch_factor=None, **changes).cached

    cached()
    (entry,) = own_cache.iterdir()
    saved = entry.read_bytes()
    assert not cached(dataset=Transformed(1999))
    assert not cached(step=lambda batch: step(batch))
    for part in COST:
        with monkeypatch.context() as patch:
            patch.setitem(COST, part, 0.04)
            assert not cached()
        entry.write_bytes(saved)
    with monkeypatch.context() as patch:
        patch.setattr("speedtune.tuning.session.fingerprint", lambda: {"cpus": 96})
        assert not cached()
    entry.write_bytes(saved[:50])
    assert not cached()


@pytest.mark.filterwarnings("error")
def test_writers_at_once_never_leave_a_mixed_entry(tmp_path):
    path, entries = tmp_path / "entry", [bytes([n]) * 200_000 for n in range(4)]
    write_atomically(path, entries[0])
    writers = [
        threading.Thread(target=lambda data=data: [write_atomically(path, data) for _ in range(10)])
        for data in entries
    ]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert path.read_bytes() in entries
    assert list(tmp_path.iterdir()) == [path]
