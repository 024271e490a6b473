import argparse
import enum
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import transforms

from speedtune.state.module_state import changed, module_state

VALUE = None
Mode = enum.Enum("Mode", "TRAIN TEST")


class Reads:
    def __init__(self):
        self.offset = 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.offset, getattr(VALUE, "size", VALUE)


def state_with(value, dataset=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "VALUE", value)
        return module_state(DataLoader(dataset or Reads()))


KINDS = {
    "number": lambda n: n / 2,
    "path": lambda n: Path(f"data{n}"),
    "enum": Mode,
    "function": lambda n: (state_with, changed)[n - 1],
    "nested": lambda n: {"sizes": [(1, n)]},
    "set": lambda n: {"cat", "dog", f"class {n}"},
    "array": lambda n: np.full((300, 300), n),
    "view": lambda n: np.full((300, 300), n)[:, :-1],
    "long dict": lambda n: {key: n * (key > 9000) for key in range(10_000)},
    "frame": lambda n: pd.DataFrame({"name": ["a", "b"], "label": [0, n]}),
    "model": lambda n: torch.nn.PReLU(init=n),
    "scalar tensor": torch.tensor,
    "tensor": lambda n: torch.full((3,), n),
    "namespace": lambda n: argparse.Namespace(size=n),
    "transform": lambda n: transforms.Compose([transforms.Resize(n)]),
}


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_a_global_is_compared_by_its_contents(make):
    first, again, other = (state_with(make(n)) for n in (1, 1, 2))
    assert not changed(first, again) and changed(first, other)[0].startswith("VALUE")


def test_what_is_pickled_or_unread_is_left_out():
    (moved := Reads()).offset = 5
    one, other = (argparse.Namespace(size=1, name=name) for name in "ab")
    assert not changed(state_with(one), state_with(other, moved))


def test_a_class_attribute_that_only_the_subclass_gets():
    class Base(Reads):
        size = 1

    class Sub(Base):
        pass

    before, Sub.size = state_with(None, Sub()), 3
    assert changed(state_with(None, Sub()), before) == ["the class attribute dataset.size"]


def test_a_transforms_latest_draw_is_no_change():
    import albumentations

    steps = albumentations.Compose([albumentations.RandomCrop(2, 2), albumentations.Blur(p=1)])
    before = state_with(steps)
    steps(image=np.zeros((8, 8, 3), np.uint8))
    assert not changed(state_with(steps), before)
    steps.transforms[0].height = 4
    assert changed(state_with(steps), before) == ["VALUE.transforms[0].height"]


def test_another_process_gets_the_same_checksums():
    code = "import test_module_state as t; print([t.state_with(m(1)) for m in t.KINDS.values()])"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent)
    assert printed.decode().strip() == str([state_with(make(1)) for make in KINDS.values()])
