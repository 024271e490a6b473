"""What the walk over a dataset finds, and how far it goes."""

import functools
import itertools
import json
import pickle
import random
import sqlite3
import time
import types

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

from speedtune.diagnosis.profiler import profile
from speedtune.settings import Settings
from speedtune.state.generators import TransformGenerators
from speedtune.state.held import datasets_in, held_by
from speedtune.state.module_state import changed, module_state
from speedtune.state.reachable import Reachable
from speedtune.state.shared_state import SharedState, find_shared_state, reseeding_line

GLOBAL = random.Random(0)


class Holds(Dataset):
    def __init__(self, held=None, unnamed=None):
        self.held = held
        self.unnamed = unnamed

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index if self.held else -index


class Slotted:
    __slots__ = ("empty", "value")

    def __init__(self, value):
        self.value = value

    def method(self):
        pass


def in_a_class(value):
    return type("Shared", (), {"value": value})()


def in_a_closure(value):
    return lambda: value


PLACES = {
    "dataset.unnamed": lambda value: value,
    "dataset.unnamed['a'][1]": lambda value: {"a": (0, value)},
    "dataset.unnamed[31]": lambda value: [*[None] * 31, value, *[None] * 100_000],
    "dataset.unnamed.value": Slotted,
    "dataset.unnamed[0].value": lambda value: [in_a_class(value)],
    "dataset.unnamed.__self__.value": lambda value: Slotted(value).method,
    "dataset.unnamed.keywords['rng']": lambda value: functools.partial(print, rng=value),
    "value": in_a_closure,
}


@pytest.mark.parametrize("path", PLACES)
def test_handles_and_generators_are_found_where_no_code_names_them(path, tmp_path):
    def found(value):
        return find_shared_state(DataLoader(Holds(unnamed=PLACES[path](value))))

    (tmp_path / "data").touch()
    with (tmp_path / "data").open("rb") as file:
        assert found(file).files == {file.fileno(): path}
    assert found(sqlite3.connect(":memory:")).databases == [f"{path} (sqlite3.Connection)"]
    assert list(found(np.random.default_rng()).generators) == [path]


def test_nothing_is_found_in_the_classes_that_every_dataset_inherits():
    assert find_shared_state(DataLoader(Subset(Holds(), [0]))) == SharedState()


def test_a_generator_in_a_global_is_found_but_the_stock_ones_are_not():
    stock = [random.randint, random.SystemRandom()]
    dataset = Holds(lambda: [GLOBAL.random() for _ in range(2)], stock)
    assert list(find_shared_state(DataLoader(dataset)).generators) == ["GLOBAL"]


@pytest.mark.parametrize(
    "make", [random.Random, np.random.default_rng, np.random.RandomState, np.random.PCG64]
)
def test_the_line_that_reseeds_a_generator_works(make):
    def draw_in_worker(seed):
        rng = make(0)
        torch.manual_seed(seed)
        exec(reseeding_line("rng", rng), {"rng": rng, "np": np, "torch": torch})
        return rng.random_raw() if make is np.random.PCG64 else rng.random()

    assert draw_in_worker(1) == draw_in_worker(1) != draw_in_worker(2)


def test_the_walk_does_not_depend_on_the_clock(monkeypatch):
    roots = {"dataset": Holds([{"label": [index]} for index in range(50_000)])}
    quick = [each.path for each in Reachable(roots).objects]
    monkeypatch.setattr(time, "perf_counter", itertools.count().__next__)
    assert [each.path for each in Reachable(roots).objects] == quick
    assert 200 < len(quick) < 400


def test_a_long_list_of_files_adds_no_work():
    roots = {"dataset": Holds([(f"{index}.jpg", 0) for index in range(200_000)])}
    assert [each.path for each in Reachable(roots).objects] == ["dataset", "dataset.held"]
    assert not any("[" in each.path for each in held_by(roots))


def test_every_part_of_a_long_concatenation_is_reseeded():
    import albumentations

    parts = [Holds(albumentations.Compose([albumentations.HorizontalFlip()])) for _ in range(300)]
    generators = TransformGenerators({"dataset": ConcatDataset(parts)})

    def first_draws(seed):
        generators.seed(seed)
        return [part.held.transforms[0].py_random.random() for part in parts]

    assert first_draws(1) == first_draws(1) and not set(first_draws(1)) & set(first_draws(2))


def test_the_datasets_inside_a_dataset_are_listed_once():
    shared, other = Holds(), Holds()
    outer = Holds(ConcatDataset([Subset(shared, [0]), shared]), [len, [other]])
    other.held = outer
    found = datasets_in(outer)
    assert list(found) == [
        "dataset",
        "dataset.held",
        "dataset.unnamed[1][0]",
        "dataset.held.datasets[0]",
        "dataset.held.datasets[1]",
    ]
    assert found["dataset.held.datasets[1]"] is shared


def test_a_key_is_named_without_running_its_code():
    ran = []

    class Key:
        def __repr__(self):
            ran.append("repr")
            return "key"

    roots = {"dataset": Holds({Key(): [1]})}
    assert "dataset.held[<Key>]" in [each.path for each in Reachable(roots).objects] and not ran


class Lazy(types.ModuleType):
    def __getattr__(self, name):
        raise ImportError(name)


@pytest.mark.parametrize("held", [json, pickle, np, torch, Lazy("lazy"), np.ndarray, torch.Tensor])
def test_a_module_or_a_class_in_an_attribute_is_not_taken_for_data(held):
    loader = DataLoader(Holds(held), 4)
    assert [each.path for each in Reachable({"dataset": loader.dataset}).objects] == ["dataset"]
    assert not find_shared_state(loader).generators
    assert not changed(module_state(loader), module_state(DataLoader(Holds(), 4)))
    assert "reading" in profile(loader, range(8), 4, Settings(), 0.05).parts
