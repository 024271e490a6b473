"""Writes by the loop reach the next batch, wherever the dataset keeps its labels."""

import functools
import operator
import types
import warnings
import weakref
from itertools import islice

import numpy as np
import pandas as pd
import pytest
from torch.utils.data import DataLoader, get_worker_info

from speedtune import Config, SpeedtuneWarning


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
