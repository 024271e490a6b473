"""Pinning that speedtune adds, or takes away, must not show in the training."""

import textwrap

import pytest
import torch

from speedtune.machine.graph_capture import file_that_captures
from speedtune.measure.bench.no_workers import retyped_kind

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
    [("labels[0] = -100", 0), ("labels.numpy()[0] = -100", 0), ("number < 5 or labels.neg_()", 6)],
)
def test_a_tensor_that_the_loop_writes_to_is_not_pinned(emulated, write, first_unpinned):
    emulated(f"""
        result = rehearse(DataLoader(Rows(6400, 0), 8), step=0.01, world=COPY_BOUND)
        assert result.config.pin_memory
        for loader in (result.loader(), result.config.loader(Rows(6400, 0))):
            for number, (rows, labels) in zip(range(9), loader):
                assert labels.tolist() == list(range(8 * number, 8 * number + 8))
                assert rows.is_pinned() == (number >= 2)
                assert labels.is_pinned() == (2 <= number < {first_unpinned})
                {write}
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


def test_a_batch_whose_types_pinning_changes_is_noticed():
    assert retyped_kind([torch.ones(2), {"names": ["a"]}]) is None
    assert retyped_kind({"rows": torch.ones(2), "positions": range(3)}) == "range"
    pinned = torch.utils.data._utils.pin_memory.pin_memory(("a",))
    assert retyped_kind((torch.ones(2), "a")) == (None if type(pinned) is tuple else "tuple")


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
