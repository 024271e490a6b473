"""Equal values get equal digests in any process, and others don't."""

import collections
import dataclasses
import datetime
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from speedtune.common.nested import leaves
from speedtune.state.contents import contents
from speedtune.state.digests import digest, sample_digest


@dataclasses.dataclass
class Record:
    label: int


class Slotted:
    __slots__ = ("label",)

    def __init__(self, label):
        self.label = label


def unread_image(n):
    Image.new("L", (9, 9), n).save(file := io.BytesIO(), "PNG")
    return Image.open(file)


VALUES = {
    "number": lambda n: n,
    "tokens": lambda n: [*range(99), n],
    "set": lambda n: {"cat", "dog", "bird", f"class {n}"},
    "frozen set": lambda n: frozenset({("cat", 0), ("dog", n), ("bird", 0)}),
    "scalar tensor": torch.tensor,
    "transposed tensor": lambda n: torch.full((99, 50), n, dtype=torch.bfloat16).T,
    "sparse tensor": lambda n: torch.eye(3).mul(n).to_sparse(),
    "shape": lambda n: np.zeros(6).reshape(n, -1),
    "large array": lambda n: np.arange(3_000_000) * (np.arange(3_000_000) != 77 * n),
    "scalar array": np.float32,
    "texts": lambda n: np.array(["a", str(n)]),
    "objects": lambda n: np.array([{"a": n}, None]),
    "record": Record,
    "slots": Slotted,
    "deque": lambda n: collections.deque([n]),
    "date": lambda n: datetime.date(2000, 1, n),
    "image": lambda n: Image.new("L", (9, 9), n),
}
SAMPLES = VALUES | {
    "row": lambda n: pd.Series({"label": n}),
    "unread image": unread_image,
    "stream": lambda n: (n, (each for each in "ab")),
}


def stored_digest(value):
    return contents(value, 60, 1000)


@pytest.mark.parametrize("digest_of", [digest, stored_digest])
@pytest.mark.parametrize("make", VALUES.values(), ids=VALUES)
def test_a_digest_follows_the_value(make, digest_of):
    assert digest_of(make(1)) == digest_of(make(1)) != digest_of(make(2))


@pytest.mark.parametrize("make", SAMPLES.values(), ids=SAMPLES)
def test_a_samples_digest_follows_its_values(make):
    one, again, other = make(1), make(1), make(2)
    assert sample_digest([one, one]) == sample_digest([one, again]) != sample_digest([one, other])


def all_digests():
    stored = {name: stored_digest(make(1)) for name, make in VALUES.items()}
    return stored, {name: sample_digest(make(1)).hex() for name, make in SAMPLES.items()}


def test_another_process_gets_the_same_digests(monkeypatch):
    monkeypatch.chdir(Path(__file__).parent)
    code = "import json, test_digests; print(json.dumps(test_digests.all_digests()))"
    environment = {**os.environ, "PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment)
    assert json.loads(printed) == list(all_digests())


def test_a_module_in_a_sample_is_a_leaf():
    assert list(leaves({"codec": json, "label": Record(3)})) == [json, 3]
    assert sample_digest([json]) != sample_digest([os])
