"""The real pynvml binding, against a stand-in for NVIDIA's library."""

import ctypes
import shutil
import subprocess

import pynvml
import pytest
from hazards import Healthy
from helpers import FIXTURES, codes, using
from simulation import rehearse

from speedtune.machine.device import Device
from speedtune.machine.nvml import Card, Reading, card_names


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    path = tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1"
    source = FIXTURES / "nvml.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", path, source], check=True)
    return ctypes.CDLL(str(path))


@pytest.fixture(autouse=True)
def stand_in(library, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})


@pytest.mark.parametrize(
    ("uuid", "expected"),
    [
        ("aaaa", Reading(7, 2**30)),
        ("bbbb", Reading(88, 2**31)),
        ("cccc", Reading(None, 3 * 2**30)),  # MIG refuses to give utilization.
        ("dddd", Reading()),
    ],
)
def test_the_card_is_found_by_uuid_not_by_index(uuid, expected, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    with Card.open(uuid) as card, card.watch() as reading:
        pass
    assert reading == expected


def test_without_a_driver_nothing_is_measured(monkeypatch):
    assert card_names() == ["Stand-in"]
    monkeypatch.setenv("NO_DRIVER", "1")
    with Card.open("aaaa") as card:
        assert card.read() == Reading()
    assert card_names() == []


@pytest.mark.parametrize(
    ("uuid", "shown", "warned"),
    [("aaaa", "7%, 1 GiB", set()), ("bbbb", "88%, 2 GiB", {"gpu-busy"})],
)
def test_every_trial_with_a_step_records_the_gpu(uuid, shown, warned, capfd):
    class Watched(Device):
        def open_card(self):
            return Card.open(uuid)

    with using(device=Watched):
        result = rehearse(Healthy(), 8, num_workers=[0, 2], step=len, restore=[], verbose=True)
    assert result.config.num_workers == 2 and codes(result) == warned
    assert all(t.gpu_utilization_percent and t.gpu_memory_bytes for t in result.trials)
    assert shown in capfd.readouterr().err
