"""Each test of a key that stays also shows a change that moves it."""

import argparse
import functools
import gc
import json
import logging
import os
import pickle
import subprocess
import sys
import types
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from speedtune.common.identity import hashed, outline, signature
from speedtune.loading.fetching import Threaded


def defined(source, name="collate"):
    names = {"__name__": "script"}
    exec(source, names)
    return names[name]


class Holder:
    def __init__(self, part):
        self.part = part

    def __getitem__(self, index):
        return self.part


SCRIPT = """
import functools
from speedtune.common.identity import hashed, outline, signature

def collate(rows, kinds=frozenset("abcdef"), marker=object()):
    class Batch:
        size = 3
    rows = sorted([row for row in rows if row in {"a", "b", "c", "d"}], key=lambda row: -row)
    return max(len(row) for row in rows), {row: WIDTH for row in rows}

class Rows:
    def __init__(self):
        self.classes = list({"cat", "dog", "cow", "hen"})
        self.sizes = dict.fromkeys({"cat", "dog", "cow", "hen"}, 1)
        self.label = f"made by {self!r}"
        self.transform = functools.partial(collate, marker=lambda: {1, 2})

    def __getitem__(self, index):
        return self.classes, self.sizes, self.label, self.transform(index)

print(signature(collate), signature(Rows()), outline(Rows()), hashed([object(), set("abcdef")]))
"""


def test_keys_are_the_same_in_another_process_and_after_lines_have_moved():
    def keys(seed, top):
        environment = os.environ | {"PYTHONHASHSEED": str(seed)}
        command = [sys.executable, "-c", top + SCRIPT]
        return subprocess.check_output(command, env=environment, text=True).split()

    first = keys(1, "WIDTH = 256")
    assert keys(2, "\n\nimport json\nWIDTH = 256\n\n") == first
    same = [old == new for old, new in zip(first, keys(1, "WIDTH = 625"), strict=True)]
    assert same == [False, False, True, True]


@pytest.mark.parametrize(
    "source",
    [
        "def collate(rows): return rows[:N]",
        "def collate(rows): return [row[:N] for row in rows]",
        "def collate(rows): return map(lambda row: row in {1, N}, rows)",
        "def collate(rows, length=N): return rows[:length]",
        "def collate(rows, *, length=N): return rows[:length]",
        "def cut(rows): return rows[:N]\ndef collate(rows): return cut(rows)",
        "collate = (lambda length: lambda rows: rows[:length])(N)",
        "import functools\ncollate = functools.partial(max, default=N)",
        "import functools\n@functools.cache\ndef collate(rows): return rows[:N]",
        "class C:\n def __call__(self, rows): return rows[:N]\ncollate = C()",
        "class C:\n size = N\n def cut(self, rows): return rows[:self.size]\ncollate = C().cut",
        "class C:\n def __call__(self): return f(**vars(self))\ncollate = C()\ncollate.size = N",
    ],
)
def test_256_is_not_625(source):
    keys = [signature(defined(source.replace("N", n))) for n in ("256", "256", "625")]
    assert keys[0] == keys[1] != keys[2]


@dataclass(slots=True)
class Slotted:
    size: int
    lr: float


def resize(index, args):
    return index * args.size


class ByAttribute(Holder):
    def __getitem__(self, index):
        return resize(index, self.part)


class ByKey(Holder):
    def __getitem__(self, index):
        return index * self.part["size"]


class ByGetattr(Holder):
    def __getitem__(self, index):
        return index * getattr(self.part, "size", 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda **args: ByAttribute(argparse.Namespace(**args)),
        lambda **args: ByAttribute(Slotted(**args)),
        lambda **args: Subset(ByGetattr(types.SimpleNamespace(**args)), range(5)),
        lambda **args: ByKey(args),
        lambda **args: functools.partial(resize, args=argparse.Namespace(**args)),
        lambda **args: (lambda held: lambda rows: rows[: held.size])(Slotted(**args)),
    ],
)
def test_only_the_arguments_that_loading_reads_count(make):
    usual = signature(make(size=224, lr=0.1))
    assert signature(make(size=224, lr=0.3)) == usual != signature(make(size=112, lr=0.1))


def test_two_holders_of_one_object_may_read_different_parts():
    class Both:
        def __init__(self, args):
            self.args, self.transform = args, ByAttribute(args)

        def __getitem__(self, index):
            return self.transform[index], self.args.root

    first, second = (Both(argparse.Namespace(root="a", size=n)) for n in (1, 2))
    assert signature(first) != signature(second)


def test_an_attribute_is_not_taken_for_the_global_of_its_name():
    source = "part = N\nclass Rows:\n def __getitem__(self, index): return self.part"
    assert len({signature(defined(source.replace("N", n), "Rows")()) for n in "12"}) == 1


def test_what_loading_writes_and_the_epoch_and_seed_do_not_count():
    class Lazy:
        def __init__(self, size):
            self.size, self.file, self.reads, self.seen, self.memo = size, None, 0, [], {}
            self.epoch = self.base_seed = 0
            self.log = logging.getLogger("rows")

        @functools.cached_property
        def table(self):
            return Holder(1)

        def __getitem__(self, index):
            self.file = self.file or Holder(2)
            self.reads += 1
            self.seen.append(index)
            self.memo[index] = self.table
            self.log.debug("read")
            sample = types.SimpleNamespace()
            sample.size = self.size + self.epoch + self.base_seed

    rows = Lazy(3)
    rows["a"]
    rows.epoch = rows.base_seed = 5
    assert signature(rows) == signature(Lazy(3)) != signature(Lazy(4))
    assert outline(rows) == outline(Lazy(4))


@pytest.mark.parametrize(
    ("one", "alike", "other"),
    [
        (torch.zeros(4, 2), torch.ones(4, 2), torch.zeros(4, 3)),
        (np.zeros(4), np.ones(4), np.zeros(4, "uint8")),
        (torch.float32, torch.float32, torch.float64),
        (np.dtype("<U3"), np.dtype("<U3"), np.dtype("<U4")),
        (np.int64(256), np.int64(256), np.int64(625)),
        (list(range(99)), list(range(99))[::-1], list(range(98))),
        ((256, 625), (256, 625), (625, 256)),
        (Path("train"), Path("train"), Path("val")),
        (pickle, pickle, json),
        (types.FunctionType, types.FunctionType, types.CodeType),
        ([abs] * 20, [abs] * 20, [abs] * 19 + [max]),
    ],
    ids=[
        "tensor",
        "array",
        "dtype",
        "numpy dtype",
        "scalar",
        "data",
        "size",
        "path",
        "module",
        "class",
        "transforms",
    ],
)
def test_kinds_of_values(one, alike, other):
    assert signature(Holder(one)) == signature(Holder(alike)) != signature(Holder(other))


def test_an_outline_has_the_transforms_and_no_values():
    rows = TensorDataset(torch.zeros(50))
    assert outline(Subset(rows, [1, 2])) == outline(Subset(rows, range(40))) != outline(rows)
    assert outline(Holder([resize, 1])) == outline(Holder([resize, 2])) != outline(Holder([abs, 1]))


def test_a_stand_in_has_its_datasets_key():
    assert signature(Threaded(Holder(1), 2)) == signature(Holder(1)) != signature(Holder(2))


def test_none_of_the_users_code_runs():
    calls = []

    def record(*arguments, **_):
        calls.append(len(arguments))
        raise RuntimeError

    special = "getattribute getattr len iter repr str eq hash bool fspath getitem torch_function"
    members = {f"__{name}__": record for name in special.split()}
    members |= dict.fromkeys(("shape", "dtype", "part", "__class__", "__dict__"), property(record))
    members |= dict.fromkeys(("keys", "items"), record)
    bases = (object, dict, list, tuple, str, int, set)
    things = [type("Hostile", (base,), members)() for base in bases]
    things.append(np.zeros(2).view(type("Hostile", (np.ndarray,), members)))
    things.append(
        torch.Tensor._make_subclass(type("Hostile", (torch.Tensor,), members), torch.ones(2))
    )
    calls.clear()
    for thing in things:
        assert signature(Holder(thing)) != signature(Holder(None))
    assert not calls


def test_circles_and_endless_structures_end():
    circle = Holder(None)
    circle.part = [circle, {"part": circle}]
    wide = deep = [0]
    for _ in range(5000):
        wide, deep = [wide] * 16, Holder(deep)
    assert len({signature(each) for each in (circle, wide, deep, 10**5000)}) == 4


def test_a_key_keeps_no_dataset_alive():
    def make():
        table = Holder(1)

        class Rows:
            def __getitem__(self, index):
                return table[index]

        signature(Rows())
        return weakref.ref(table)

    table = make()
    gc.collect()
    assert table() is None


def test_dataclasses_are_hashed_by_their_fields():
    assert hashed(Slotted(1, {2, 3})) == hashed(Slotted(1, {3, 2})) != hashed(Slotted(1, {2}))
