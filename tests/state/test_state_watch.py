"""Writes to what a loader reads are seen, and other writes are not."""

import argparse
import array
import collections
import functools
import multiprocessing
import os
import pathlib

import numpy as np
import pytest
import torch
from kernel import needs_pages
from torch.utils.data import Subset
from torchvision import transforms

from speedtune.state.watch.state_watch import THOROUGH, StateWatch

OPTIONS = {"size": 1, "unused": 1}


class Reads:
    def __init__(self, held):
        self.held, self.log = held, []

    def __getitem__(self, index):
        return self.held


class Slotted:
    __slots__ = ("size",)

    def __init__(self):
        self.size = 1

    def __call__(self):
        return self.size


class Trainer:
    def __init__(self):
        self.model, self.width, self.steps = torch.nn.Linear(2, 2), 8, 0

    def collate(self, samples):
        return samples[: self.width]


def watching(thing, **options):
    return StateWatch({"dataset": thing}, THOROUGH, **options)


def paths(watch, everything=False):
    return {write.path for write in watch.writes(everything)}


WRITES = {
    "list": (lambda: [1, 2], lambda held: held.append(3)),
    "nested dict": (lambda: {"a": {"b": 1}}, lambda held: held["a"].update(b=2)),
    "full deque": (lambda: collections.deque([1, 2], 2), lambda held: held.append(3)),
    "array": (lambda: np.zeros(9), lambda held: held.put(4, 1)),
    "large tensor": (lambda: torch.zeros(10**6), lambda held: held[77].add_(1)),
    "weights by .data": (lambda: torch.nn.Linear(2, 2), lambda held: held.bias.data.add_(1)),
    "mode": (torch.nn.Dropout, lambda held: held.eval()),
    "slots": (Slotted, lambda held: setattr(held, "size", 2)),
    "transform": (lambda: transforms.Resize(8), lambda held: setattr(held, "size", 9)),
    "partial": (lambda: functools.partial(max, [1]), lambda held: held.args[0].append(2)),
    "global": (lambda: lambda: OPTIONS["size"], lambda _: OPTIONS.update(size=OPTIONS["size"] + 1)),
    "shared value": (lambda: multiprocessing.RawValue("i"), lambda held: setattr(held, "value", 2)),
}


@pytest.mark.parametrize("kind", WRITES)
def test_a_write_is_seen_by_the_check_before_a_batch(kind):
    make, write = WRITES[kind]
    held = make()
    watch = watching(Subset(Reads(held), [0]))
    assert not paths(watch)
    write(held)
    assert paths(watch)


def test_one_element_of_a_large_array_is_seen_by_a_full_check():
    dataset = Reads(np.zeros(10**6))
    watch = watching(dataset)
    dataset.held[12_345] = 1
    assert paths(watch, everything=True) == {"dataset.held"}


def test_what_the_loader_never_reads_may_change():
    trainer, options = Trainer(), argparse.Namespace(size=1, step=0)
    dataset = Reads(lambda: options.size)
    watch = StateWatch({"dataset": dataset, "collate_fn": trainer.collate}, THOROUGH)
    trainer.steps, options.step = 1, 1
    trainer.model.weight.data.add_(1), dataset.log.append("step")
    assert not paths(watch, everything=True)
    trainer.width, options.size = 9, 2
    assert paths(watch) == {"collate_fn.__self__.width", "options.size"}


def test_getattr_reads_only_the_name_that_it_is_given():
    options = argparse.Namespace(size=1, step=0)
    named, computed = (
        watching(Reads(read))
        for read in (lambda: getattr(options, "size", 1), lambda key: getattr(options, f"s{key}"))
    )
    options.step = 1
    assert not paths(named) and paths(computed) == {"options.step"}


def test_what_libraries_cache_or_only_hold_may_change():
    from transformers import DataCollatorForSeq2Seq

    files, model = [pathlib.Path("a") / "b"], torch.nn.Linear(2, 2)
    watch = watching(Reads([files, DataCollatorForSeq2Seq(None, model)]))
    str(files[0]), model.bias.data.add_(1)
    assert not paths(watch, everything=True)


def test_a_long_list_of_records_is_covered_evenly():
    records = [{"label": 0} for _ in range(100_000)]
    watch = watching(Reads(records))
    for record in records[70_000:]:
        record["label"] = 1
    assert paths(watch)


def test_a_tensor_that_moves_is_read_at_its_new_place():
    watch = watching(Reads(weights := torch.zeros(10**6)))
    weights.data = torch.ones(8)
    assert paths(watch)
    weights.data.add_(1)
    assert paths(watch)


def test_an_equal_value_is_no_write():
    dataset = Reads((224, 1e3))
    watch = watching(dataset)
    dataset.held = tuple([224, float("1000")])  # noqa: C409
    assert not paths(watch)


def test_looking_runs_none_of_the_users_code():
    ran = []

    class Lazy:
        def __getattr__(self, name):
            ran.append(name)

        @property
        def table(self):
            ran.append("table")

        def __getitem__(self, index):
            return self.table, self.other

    assert not paths(watching(Lazy()), everything=True) and not ran


def test_writes_are_undone_in_the_same_objects():
    buffer, weights = [1, 2], torch.zeros(10**6)
    dataset = Reads(held := {"buffer": buffer, "weights": weights})
    watch = watching(dataset, copies=True)
    buffer.append(3), weights.add_(1)
    dataset.held = None
    assert watch.undo() and dataset.held is held and buffer == [1, 2] and not weights.any()


@pytest.mark.parametrize(("folder", "is_read"), [("site-packages", False), ("project", True)])
def test_installed_code_is_not_the_user_s_wherever_it_lies(run_script, tmp_path, folder, is_read):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "library.py").write_text("TABLE = {}\ndef read(): return TABLE")
    source = """
        import library
        from speedtune.state.reachable import Reachable
        found = Reachable({"collate_fn": library.read}).objects
        print(any(each.thing is library.TABLE for each in found))
    """
    printed, _ = run_script(source, prefix=["env", f"PYTHONPATH={tmp_path / folder}"])
    assert printed == f"{is_read}\n"


def array_in(holder):
    return lambda size: holder(np.zeros(size))


def ragged(inner):
    rows = np.empty(1, object)
    rows[0] = inner
    return rows


RESIZES = {
    "attribute": (array_in(Reads), lambda held, size: held.held.resize(size)),
    "list": (array_in(lambda inner: [inner]), lambda held, size: held[0].resize(size)),
    "dict": (array_in(lambda inner: {0: inner}), lambda held, size: held[0].resize(size)),
    "object array": (array_in(ragged), lambda held, size: held[0].resize(size)),
    "tensor": (torch.zeros, lambda held, size: held.resize_(size)),
    "storage": (torch.zeros, lambda held, size: held.untyped_storage().resize_(size % 7)),
    "bytearray": (bytearray, lambda held, size: held.extend(bytes(size))),
    "array.array": (lambda size: array.array("b", bytes(size)), lambda held, _: held.append(1)),
}


@pytest.mark.parametrize("options", [{}, {"pages": True}, {"copies": True}], ids=str)
@pytest.mark.parametrize("size", [9, 200_000])
@pytest.mark.parametrize("kind", RESIZES)
def test_resizing_works_and_is_a_write(kind, size, options):
    make, resize = RESIZES[kind]
    held = make(size)
    watch = watching(Reads(held), **options)
    resize(held, size * 3)
    assert paths(watch, everything=True)
    assert not paths(watch, everything=True)
    resize(held, 7)
    assert paths(watch, everything=True)


def test_arrays_that_were_resized_or_replaced_are_put_back():
    alias = np.ones(4)
    held = {"resized": np.ones(4), "replaced": np.ones(4), "aliased": alias}
    watch = watching(Reads(held), copies=True)
    held["resized"].resize(9), held.update(replaced=np.zeros(2), aliased=None)
    assert watch.undo() and held["aliased"] is alias
    assert [each.tolist() for each in held.values()] == [[1] * 4] * 3


@needs_pages
@pytest.mark.parametrize("index", [0, 1_234_567, -1])
def test_the_kernel_finds_one_write_for_every_watch_whatever_forks(index):
    dataset = Reads(np.zeros(10**7))
    first = watching(dataset, pages=True)
    assert not dataset.held[::1000].any() and not paths(first)
    dataset.held[index] = 1
    second = watching(dataset, pages=True)
    if not (child := os.fork()):
        del first, second
        os._exit(0)
    os.waitpid(child, 0)
    assert [write.late for write in first.writes()] == [False] and not paths(first)
    del first
    assert not paths(second)
    dataset.held[index] = 2
    assert paths(second)


@needs_pages
def test_watched_pages_can_be_read_into_and_leave_no_descriptor():
    descriptors = os.listdir("/proc/self/fd")
    watch = watching(Reads(table := np.ones(10**6)), pages=True)
    with open("/dev/zero", "rb", buffering=0) as zeros:
        assert zeros.readinto(table[500_001:500_002]) == 8
    assert paths(watch)
    del watch
    assert len(os.listdir("/proc/self/fd")) <= len(descriptors)


def test_a_tensor_that_torch_shares_with_a_new_worker_is_not_written():
    watch = watching(Reads(table := torch.zeros(10**5)), pages=True)
    table.share_memory_()
    watch.note_loading(everything=True)
    assert not paths(watch, everything=True)


def test_one_shared_array_may_hold_a_counter_and_a_level():
    watch = watching(Reads(state := multiprocessing.RawArray("q", 2)))
    state[0] = 255
    assert [(write.shared, write.users) for write in watch.writes()] == [(True, False)]
    state[0] = 254
    watch.note_loading()
    state[0] = 256
    assert not paths(watch)
    state[1] = 1
    assert paths(watch)


def test_only_the_variables_of_the_environment_that_are_read_count(monkeypatch):
    name = "HELD_NAME"
    watch = watching(Reads(lambda kind: (os.getenv(name), os.environ[f"AUGMENT_{kind}"])))
    monkeypatch.setenv("WANDB_RUN_ID", "1")
    assert not paths(watch)
    monkeypatch.setenv(name, "1"), monkeypatch.setenv("AUGMENT_CROP", "1")
    assert paths(watch) == {"os.environ['HELD_NAME']", "os.environ['AUGMENT_CROP']"}


def test_the_settings_of_the_process_count(monkeypatch, tmp_path):
    watch = watching(Reads(None), copies=True)
    monkeypatch.chdir(tmp_path)
    torch.set_default_dtype(torch.float64)
    try:
        assert {write.path for write in watch.undo()} == {
            "the working directory",
            "torch's default dtype",
        }
        assert torch.get_default_dtype() == torch.float32
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_question_about_a_class_is_no_write_to_its_instances():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(vars(self).values())

    assert not isinstance(1, Stream)  # An abstract class caches its answers.
    watch = StateWatch({"dataset": Stream()}, THOROUGH)
    assert not isinstance("", Stream)
    assert not watch.writes(everything=True)
