import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
import servers
import torch

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_OFFLINE="1", GLOO_SOCKET_IFNAME="lo")
TESTS = Path(__file__).parent


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs CUDA"))


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("SPEEDTUNE_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(autouse=True)
def no_child_is_left():
    before = set(psutil.Process().children(recursive=True))
    yield
    left = set(psutil.Process().children(recursive=True)) - before
    helpers = ("resource_tracker", "forkserver")  # multiprocessing keeps one of each for good.
    assert not [p for p in left if not any(name in " ".join(p.cmdline()) for name in helpers)]


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Writes a script that can import the tests' modules, and gives the command that runs it."""
    monkeypatch.setenv("PYTHONPATH", str(TESTS))

    def write(source):
        path = tmp_path / "script.py"
        path.write_text(textwrap.dedent(source))
        return [sys.executable, str(path)]

    return write


@pytest.fixture
def run_script(script, tmp_path):
    def run(source, prefix=()):
        done = subprocess.run(
            [*prefix, *script(source)], capture_output=True, text=True, cwd=tmp_path, timeout=120
        )
        assert done.returncode == 0, done.stderr
        return done

    return run


@pytest.fixture
def run_ranks(script, tmp_path):
    """Runs a script under torchrun on loopback, one agent for each entry of `nodes`."""

    def run(source, nodes=(2,), launcher=()):
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(nodes)}"]
        torchrun += ["--master-addr=127.0.0.1", f"--master-port={servers.free_port()}"]
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        path, log = script(source)[1], tmp_path / "ranks.log"
        with log.open("a") as file:
            agents = [
                subprocess.Popen(
                    [*torchrun, f"--node-rank={at}", f"--nproc-per-node={count}", *launcher, path],
                    cwd=tmp_path,
                    env=environment,
                    stdout=file,
                    stderr=file,
                )
                for at, count in enumerate(nodes)
            ]
        try:
            assert not any([agent.wait(200) for agent in agents]), log.read_text()  # noqa: C419
        finally:
            for agent in agents:
                agent.terminate()
                agent.wait()
        notes = [json.loads((tmp_path / f"rank{n}.json").read_text()) for n in range(sum(nodes))]
        return notes, log.read_text()

    return run
