import gc
import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

# OpenMP reads this when torch is imported. Threads that spin would take other tests' cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import launcher
import psutil
import pytest
import start_methods
import torch
from helpers import LIMITS, FakeClock, NoNeighbours, using, virtual_time

from speedtune.loading.images.fusing import kernels

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_OFFLINE="1", GLOO_SOCKET_IFNAME="lo")
TESTS = Path(__file__).parent
_CAN_EMULATE = hasattr(torch.utils.backend_registration, "_DummyBackendModule")

# Most tests are about something else than starting workers, and count on forks: they use local
# classes, scripts with no `__main__` guard and short budgets. See the fixture `start_method`.
_PATHS = [str(TESTS / "startup"), *filter(None, [os.environ.get("PYTHONPATH")])]
os.environ.update(PYTHONPATH=os.pathsep.join(_PATHS), TEST_START_METHOD="fork")
start_methods.apply()


def pytest_configure():
    """Or the first test with images would leave a process that compiles them."""
    assert kernels.prepare(wait=True), kernels.problem


def pytest_collection_modifyitems(items):
    for item in items:
        if "script" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("gpu") and not torch.accelerator.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an accelerator"))
        if item.get_closest_marker("torchscript") and not hasattr(torch.jit, "script"):
            item.add_marker(pytest.mark.skip(reason="this torch has no TorchScript"))
        if item.get_closest_marker("emulated") and not _CAN_EMULATE:
            item.add_marker(pytest.mark.skip(reason="this torch has no backends written in Python"))


def pytest_collection_finish():
    """Or each collection of garbage goes through all that the tests import, in each worker too."""
    gc.freeze()


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("SPEEDTUNE_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(autouse=True)
def clock(request):
    """Only a test that is marked `timed` sees time pass by itself."""
    is_timed = request.node.get_closest_marker("timed")
    clock = time.perf_counter if is_timed else FakeClock()
    with using(clock=clock, limits=lambda **_: LIMITS, neighbours=NoNeighbours):
        yield clock


@pytest.fixture(autouse=True)
def no_child_is_left():
    before = set(psutil.Process().children(recursive=True))
    yield
    left = set(psutil.Process().children(recursive=True)) - before
    helpers = ("resource_tracker", "forkserver")  # multiprocessing keeps one of each for good.
    assert not [p for p in left if not any(name in " ".join(p.cmdline()) for name in helpers)]


@pytest.fixture(name="virtual_time")
def virtual_time_for_the_whole_test():
    with virtual_time():
        yield


@pytest.fixture
def start_method(monkeypatch):
    """Sets the default of the scripts that a test runs. None is that of this Python."""
    return lambda method: monkeypatch.setenv("TEST_START_METHOD", method or "")


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Writes a script that can import the tests' modules, and gives the command that runs it."""
    monkeypatch.setenv("PYTHONPATH", str(TESTS / "support"), prepend=os.pathsep)

    def write(source):
        path = tmp_path / "script.py"
        path.write_text(textwrap.dedent(source))
        return [sys.executable, str(path)]

    return write


@pytest.fixture
def run_script(script, tmp_path):
    """Gives the script's stdout and stderr. With a `prefix` command, Python starts anew."""

    def run(source, prefix=None):
        command = script(source)
        if prefix is None:
            return launcher.run(Path(command[1]), tmp_path)
        done = subprocess.run(
            [*prefix, *command], capture_output=True, text=True, cwd=tmp_path, timeout=120
        )
        assert done.returncode == 0, done.stderr
        return done.stdout, done.stderr

    return run


@pytest.fixture
def run_ranks(script, tmp_path):
    """Runs a script as ranks on loopback. Gives what each one noted, and all that they printed."""

    def run(source, nodes=(2,)):
        printed = launcher.run(Path(script(source)[1]), tmp_path, launcher.ranks(nodes))
        notes = [json.loads((tmp_path / f"rank{n}.json").read_text()) for n in range(sum(nodes))]
        return notes, "".join(printed)

    return run
