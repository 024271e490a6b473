"""Pinning that speedtune adds, or takes away, must not show in the training."""

import textwrap

import pytest
import torch

from speedtune._compat.workers import preparing_pin_threads
from speedtune.machine.graph_capture import file_that_captures
from speedtune.measure.bench.pinning import how_pinning_shows

SETUP = """
import emulator, torch, speedtune
from device_workloads import Rows
from simulation import World, rehearse
from torch.utils.data import DataLoader, default_collate
COPY_BOUND = World(2, 64_000, wait=0.01, step=0.001, sample_bytes=5e6, accelerator=True)
model = torch.nn.Linear(1, 1).to(emulator.NAME)
"""


@pytest.fixture
def emulated(run_script):
    return lambda source: run_script(SETUP + textwrap.dedent(source))[1]


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("write", "first_unpinned"),
    [("labels[0] = -100", 0), ("labels.numpy()[0] = -100", 0), ("number < 7 or labels.neg_()", 8)],
)
def test_a_tensor_that_the_loop_writes_to_is_not_pinned(emulated, write, first_unpinned):
    emulated(f"""
        result = rehearse(DataLoader(Rows(6400, 0), 8), step=0.01, world=COPY_BOUND)
        assert result.config.pin_memory
        for loader in (result.loader(), result.config.loader(Rows(6400, 0))):
            for number, (rows, labels) in zip(range(11), loader):
                assert labels.tolist() == list(range(8 * number, 8 * number + 8))
                assert rows.is_pinned() == (number >= 4)
                assert labels.is_pinned() == (4 <= number < {first_unpinned})
                {write}
    """)


@pytest.mark.emulated
def test_writes_are_seen_after_peeks_and_by_a_loop_that_fetches_ahead(emulated):
    emulated("""
        import collections, weakref
        config = speedtune.Config(2, pin_memory=True, batch_size=8, baseline={"num_workers": 0})
        loader = config.loader(Rows(160, 0))
        for _ in range(5):
            next(iter(loader))
        fetched = collections.deque()
        for number, (rows, labels) in enumerate(loader):
            assert not labels.is_pinned() and rows.is_pinned() == (number >= 4)
            fetched.append(labels)
            if len(fetched) > 2:
                fetched.popleft().numpy()[0] = -100
        memory = weakref.ref(rows.untyped_storage())
        del rows
        assert memory() is None
    """)


@pytest.mark.emulated
@pytest.mark.parametrize("workers", [0, 2])
def test_added_pinning_in_inference_mode(emulated, workers):
    emulated(f"""
        given = dict(pin_memory=True, batch_size=8, baseline={{"num_workers": 0}})
        loader = speedtune.Config({workers}, **given).loader(Rows(80, 0))
        with torch.inference_mode():
            for number, (rows, labels) in enumerate(loader):
                assert not labels.neg_().is_pinned() and rows.is_pinned() == (number >= 4)
    """)


@pytest.mark.emulated
def test_pinning_that_the_user_asked_for_is_left_as_it_is(emulated):
    emulated("""
        for source, asked in ({"pin_memory": True}, {}), ({}, {"pin_memory": True}):
            loader = DataLoader(Rows(6400, 0), 8, **source)
            tuned = rehearse(loader, step=0.01, world=COPY_BOUND, **asked).loader()
            for _, (_, labels) in zip(range(4), tuned):
                assert labels.neg_().is_pinned()
    """)


@pytest.mark.emulated
def test_the_user_s_pinning_stays_unless_the_real_step_is_faster_without(emulated):
    emulated("""
        loader = DataLoader(Rows(6400, 0), 8, pin_memory=True)
        world = World(2, 64_000, cpu=0.002, sample_bytes=2e6)  # Pinning only costs CPU time.
        guessed = rehearse(loader, world=world, step=0.001).config
        timed = rehearse(loader, world=world, step=lambda batch: None, restore=[]).config
        assert guessed.num_workers and guessed.pin_memory
        assert timed.num_workers and not timed.pin_memory
    """)


@pytest.mark.emulated
@pytest.mark.parametrize("captures", [False, True])
def test_a_script_that_captures_a_graph_gets_no_pin_thread(emulated, captures):
    emulated(f"""
        capture = lambda: {"torch.cuda.graph" if captures else "print"}
        result = rehearse(Rows(6400, 0), 8, step=0.01, world=COPY_BOUND)
        assert result.config.num_workers and result.config.pin_memory != {captures}
        assert any("graph capture in" in note for note in result.notes) == {captures}
    """)


@pytest.mark.parametrize(
    ("source", "captures"),
    [
        ("from torch.cuda import CUDAGraph as Graph", True),
        ("import torch\nstep = torch.cuda.make_graphed_callables", True),
        ("from torch import cuda\nwith cuda.graph(1): pass", True),
        ("# torch.cuda.graph\nbatch.graph.cuda('torch.cuda.graph')", False),
    ],
)
def test_ways_to_name_a_capture(tmp_path, source, captures):
    (path := tmp_path / "helper.py").write_text(source)
    assert file_that_captures([str(path)]) == (str(path) if captures else None)


class Slotted:
    __slots__ = ("rows",)

    def __init__(self):
        self.rows = torch.ones(2)

    def pin_memory(self):
        self.rows = self.rows.pin_memory()
        return self


def test_the_ways_in_which_pinning_would_show():
    rows = torch.ones(4)
    assert how_pinning_shows([rows, {"names": ["a"], "labels": rows + 1}]) is None
    assert "a batch's range into a list" in how_pinning_shows({"rows": rows, "at": range(3)})
    assert "share their memory" in how_pinning_shows({"inputs": rows[:-1], "labels": rows[1:]})
    assert "in Slotted that can't be watched" in how_pinning_shows(Slotted())
    keeps_tuples = type(torch.utils.data._utils.pin_memory.pin_memory(("a",))) is tuple
    assert (how_pinning_shows((rows, "a")) is None) == keeps_tuples


def test_a_pin_thread_is_prepared_before_it_pins(monkeypatch):
    module, calls = torch.utils.data._utils.pin_memory, []
    monkeypatch.setattr(module, "_pin_memory_loop", stock := lambda queue: calls.append(queue))
    with preparing_pin_threads(lambda: calls.append("prepared")):
        loop = module._pin_memory_loop
    loop("queue")
    assert calls == ["prepared", "queue"] and module._pin_memory_loop is stock


@pytest.mark.emulated
@pytest.mark.parametrize("own", [False, True])
def test_pinning_stays_as_it_is_where_it_changes_a_type(emulated, own):
    emulated(f"""
        collate = lambda samples: [*default_collate(samples), range(len(samples))]
        loader = DataLoader(Rows(6400, 0), 8, collate_fn=collate, pin_memory={own})
        result = rehearse(loader, step=0.01, world=COPY_BOUND)
        assert {{trial.pin_memory for trial in result.trials if trial.num_workers}} == {{{own}}}
        assert type(next(iter(result.loader()))[2]) is type(next(iter(loader))[2])
    """)
