"""Writes by the loop reach the next batch, wherever the dataset keeps its labels."""

import collections
import functools
import multiprocessing
import operator
import os
import pathlib
import types
import warnings
import weakref
from itertools import islice

import numpy as np
import pandas as pd
import pytest
import torch
from kernel import needs_pages
from torch.utils.data import ConcatDataset, DataLoader, Subset, get_worker_info

from speedtune import Config, SpeedtuneWarning
from speedtune.state.watch import parts, state_watch


class Labels:
    def __init__(self, size, read):
        self.size, self.read = size, read

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return int(self.read(index)), get_worker_info() is not None


class Options:
    label = 0


def frame(write, first=0):
    def make(size):
        table = pd.DataFrame({"other": range(size), "label": [first] * size, "weight": 1.0})
        return lambda index: table["label"].iloc[index], lambda: write(table)

    return make


def set_rows(table):
    table.loc[:, "label"] = 1


def set_column(table):
    table["label"] = 1


def set_texts(table):
    table.loc[:, "label"] = "1"


def object_array(size):
    rows = np.array([{"label": 0} for _ in range(size)])
    return lambda index: rows[index]["label"], lambda: [row.update(label=1) for row in rows]


def cached_function(size):
    @functools.cache
    def options():
        return types.SimpleNamespace(label=0)

    options()
    return lambda _: options().label, lambda: setattr(options(), "label", 1)


def options_through(reader):
    def make(size):
        options = Options()
        return reader(options), lambda: setattr(options, "label", 1)

    return make


def proxy(options):
    weak = weakref.proxy(options)
    return lambda _: weak.label


def reference(options):
    weak = weakref.ref(options)
    return lambda _: weak().label


def attrgetter(options):
    get = operator.attrgetter("label")
    return lambda _: get(options)


def format_field(options):
    return lambda _: "{given.label}".format(given=options)  # noqa: UP032


HOLDERS = {
    "rows of a frame": frame(set_rows),
    "column of a frame": frame(set_column),
    "texts in a frame": frame(set_texts, "0"),
    "object array": object_array,
    "cached function": cached_function,
    "weak proxy": options_through(proxy),
    "weak reference": options_through(reference),
    "attrgetter": options_through(attrgetter),
    "format field": options_through(format_field),
}


def with_workers(dataset):
    config = Config(2, batch_size=4, baseline={"num_workers": 0})
    return config.loader(DataLoader(dataset, 4, shuffle=True))


@pytest.mark.parametrize(
    ("holder", "size"),
    [*((name, 120) for name in HOLDERS), *((name, 300_000) for name in list(HOLDERS)[:4])],
)
def test_the_next_batch_has_the_new_labels(holder, size):
    read, write = HOLDERS[holder](size)
    for number, (labels, in_worker) in enumerate(islice(with_workers(Labels(size, read)), 30)):
        assert labels.tolist() == [int(number > 10)] * 4
        assert in_worker.all() or number == 11
        if number == 10:
            write()


def test_a_loop_that_only_reads_a_frame_keeps_its_workers():
    table = pd.DataFrame({"label": range(120), "name": "x"})
    loader = with_workers(Labels(120, lambda index: table.iloc[index]["label"]))
    kept = []
    with warnings.catch_warnings():
        warnings.simplefilter("error", SpeedtuneWarning)
        for labels, in_worker in loader:
            kept += [table["label"], table.iloc[labels.tolist()], table.loc[int(labels[0]), "name"]]
            assert in_worker.all()


LENGTH = 20_000  # Of the tables below. Datasets read them at scattered places.


def in_array(table, written=None):
    written = table if written is None else written
    return lambda key: table[key, 7], lambda key: written.__setitem__((key, 7), 1)


def in_tensor(alias):
    table = torch.zeros(LENGTH, 100)
    return in_array(table, alias(table))


def in_frame():
    table = pd.DataFrame({"label": np.zeros(LENGTH), "weight": 1.0})
    return lambda key: table["label"].iloc[key], lambda key: table.iat.__setitem__((key, 0), 1)


def in_list():
    table = [0] * LENGTH
    return lambda key: table[key], lambda key: table.__setitem__(key, 1)


def in_dict(kind):
    table = kind({f"{key}.jpg": 0 for key in range(LENGTH)})
    return lambda key: table.get(f"{key}.jpg"), lambda key: table.update({f"{key}.jpg": 1})


def in_records(make, labels_of, kind=list):
    table = kind(make() for _ in range(LENGTH))
    return lambda key: labels_of(table[key])[0], lambda key: labels_of(table[key]).__setitem__(0, 1)


def in_shards():
    shards = [[{"label": 0} for _ in range(LENGTH // 10)] for _ in range(10)]

    def record(key):
        return shards[key % 10][key // 10]

    return lambda key: record(key)["label"], lambda key: record(key).update(label=1)


PAGED = {
    "array": lambda: in_array(np.zeros((LENGTH, 100))),
    "tensor by .data": lambda: in_tensor(lambda table: table.data),
    "tensor by .numpy()": lambda: in_tensor(torch.Tensor.numpy),
    "frame": in_frame,
}
LISTED = {
    "list": in_list,
    "dict": lambda: in_dict(dict),
    "defaultdict": lambda: in_dict(functools.partial(collections.defaultdict, int)),
    "dicts": lambda: in_records(lambda: {"labels": [0]}, operator.itemgetter("labels")),
    "objects in a tuple": lambda: in_records(
        lambda: types.SimpleNamespace(labels=[0], path=pathlib.Path("a")),
        operator.attrgetter("labels"),
        tuple,
    ),
    "arrays": lambda: in_records(lambda: np.zeros(3), lambda row: row),
    "tensors": lambda: in_records(lambda: torch.zeros(3), lambda row: row),
    "shards": in_shards,
}


def in_order(dataset):
    return Config(2, batch_size=4, baseline={"num_workers": 0}).loader(DataLoader(dataset, 4))


def assert_one_label_changes(loader, write):
    """`write` sets the label of sample 45, when workers have loaded it already."""
    for number, (labels, in_worker) in enumerate(islice(loader, 14)):
        assert labels.tolist() == [0, int(number == 11), 0, 0]
        assert in_worker.all() or number == 11
        if number == 10:
            write()


@pytest.mark.slow
@pytest.mark.parametrize(
    "table", [*(pytest.param(name, marks=needs_pages) for name in PAGED), *LISTED]
)
def test_one_entry_of_a_large_table_is_seen_whatever_the_mapping(table, monkeypatch):
    # A sweep that finds the write first, as after a stall, gives up the workers instead.
    monkeypatch.setattr(state_watch, "_SWEEP_SHARE", 0)
    read, write = (PAGED | LISTED)[table]()
    loader = in_order(Labels(100, lambda index: read(index * 173 + 11)))
    assert_one_label_changes(loader, lambda: write(45 * 173 + 11))


def test_without_the_kernel_rows_are_followed_through_torchs_wrappers(monkeypatch):
    monkeypatch.setattr(parts, "_MOST_PAGED_ARRAYS", 0)
    read, write = in_array(np.zeros((500, 5000), np.float32))
    both = ConcatDataset([Labels(30, lambda _: 0), Subset(Labels(500, read), range(300, 400))])
    assert_one_label_changes(in_order(both), lambda: write(315))


class Annotated:
    """Loading hands out a whole table, and fills in records that several samples share."""

    def __init__(self):
        self.videos = [Options() for _ in range(5000)]
        self.names = [str(number) for number in range(5000)]
        self.vocabulary = dict.fromkeys(range(5000), 1)

    def __len__(self):
        return 60

    def __getitem__(self, index):
        video = self.videos[index // 20 + 1]
        video.frames = getattr(video, "frames", None) or [1, 2]
        words = sum(self.vocabulary[word] for word in range(1000))
        return self.names, words, get_worker_info() is not None


def test_recording_what_a_worker_reads_changes_nothing():
    dataset = Annotated()
    config = Config(2, batch_size=4, baseline={"num_workers": 0})
    for number, batch in enumerate(config.loader(DataLoader(dataset, 4, collate_fn=list))):
        for names, words, in_worker in batch:
            assert names is dataset.names and words == 1000
            assert in_worker or number == 1  # The first spot check has filled in a record.


@pytest.mark.parametrize("size", [10, 10**6])
def test_the_loop_may_resize_an_array(size):
    held = {"labels": np.zeros(size)}
    for number, (sizes, _) in enumerate(in_order(Labels(60, lambda _: len(held["labels"])))):
        assert sizes.tolist() == [size * 2 if number > 5 else size] * 4
        if number == 5:
            held["labels"].resize(size * 2)


def count_in_value():
    reads = multiprocessing.Value("q")

    def count(index):
        with reads.get_lock():
            reads.value += 1

    return count


def count_in(reads):
    return lambda index: reads.__setitem__(index % len(reads), reads[index % len(reads)] + 1)


def count_rarely():
    errors = multiprocessing.RawValue("q")

    def count(index):
        if index > 40:
            errors.value += 1

    return count


COUNTERS = {
    "Value": count_in_value,
    "RawArray": lambda: count_in(multiprocessing.RawArray("q", 1)),
    "tensor": lambda: count_in(torch.zeros(5).share_memory_()),
    "one for each sample": lambda: count_in(np.frombuffer(multiprocessing.RawArray("d", 10**5))),
    "rare": count_rarely,
}


@pytest.mark.parametrize("counter", COUNTERS)
def test_a_shared_counter_keeps_the_workers_and_a_shared_level_is_seen(counter):
    count, level = COUNTERS[counter](), multiprocessing.Value("i")
    with warnings.catch_warnings():
        warnings.simplefilter("error", SpeedtuneWarning)
        loader = in_order(Labels(160, lambda index: count(index) or level.value))
        for number, (levels, in_worker) in enumerate(loader):
            assert levels.tolist() == [int(number > 20)] * 4 and in_worker.all()
            if number == 20:
                level.value = 1


@pytest.mark.slow
def test_a_managers_values_count_only_if_the_loop_writes_them():
    with multiprocessing.Manager() as manager:
        seen, options = manager.list(), manager.dict(level=0)
        loader = in_order(Labels(80, lambda index: seen.append(index) or options["level"]))
        for number, (levels, in_worker) in enumerate(loader):
            assert levels.tolist() == [int(number > 10)] * 4 and in_worker.all()
            if number == 10:
                options["level"] = 1


def test_a_variable_of_the_environment_reaches_the_next_batch(monkeypatch):
    loader = in_order(Labels(80, lambda _: os.environ.get("AUGMENT_LEVEL", 0)))
    for number, (levels, in_worker) in enumerate(loader):
        assert levels.tolist() == [int(number > 10)] * 4 and in_worker.all()
        monkeypatch.setenv("LOGGER_STEP", str(number))
        if number == 10:
            monkeypatch.setenv("AUGMENT_LEVEL", "1")
