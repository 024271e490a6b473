"""Runs a script in a new process that has the large libraries imported already.

Importing them takes longer than most tests do. A test of start-up itself uses `subprocess`.
"""

import multiprocessing
import os
import runpy
import sys

import servers
import start_methods
from helpers import NoNeighbours, using

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["speedtune.api", "lightning", "transformers.trainer"])


def _run(path, folder, output, environment):
    os.chdir(folder)
    os.environ.update(environment)
    for stream, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{output}.{name}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    multiprocessing.set_start_method(None, force=True)
    start_methods.apply()
    multiprocessing.set_forkserver_preload(["__main__"])  # The default, for a server of its own.
    if "RANK" in environment:  # As torchrun does.
        sys.modules["torch"].set_num_threads(1)
    sys.argv, sys.path = [str(path)], [str(path.parent), *sys.path]
    with using(neighbours=NoNeighbours):
        runpy.run_path(str(path), run_name="__main__")


def run(path, folder, environments=({},)):
    """One process for each of `environments`, side by side. Returns their stdout and stderr."""
    output = folder / "launched"
    processes = [
        _SERVER.Process(target=_run, args=(path, folder, output, {**os.environ, **each}))
        for each in environments
    ]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(200)
    finally:
        for process in filter(lambda each: each.pid, processes):
            process.kill()
            process.join()
    out, err = (output.with_suffix(suffix).read_text() for suffix in (".out", ".err"))
    assert [process.exitcode for process in processes] == [0] * len(processes), err
    return out, err


def ranks(nodes):
    """The variables that torchrun sets on loopback. `nodes` holds each node's number of ranks."""
    common = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": servers.free_port(),
        "WORLD_SIZE": sum(nodes),
    }
    own = [
        {"GROUP_RANK": node, "LOCAL_RANK": local, "LOCAL_WORLD_SIZE": count}
        for node, count in enumerate(nodes)
        for local in range(count)
    ]
    return [
        {name: str(value) for name, value in {**common, **each, "RANK": rank}.items()}
        for rank, each in enumerate(own)
    ]
