"""This process's share of the machine."""

import math
import os
import platform
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from speedtune.machine import cgroups


@dataclass(frozen=True)
class Limits:
    """What is still free for this rank. Infinity means that no limit applies."""

    cpus: float
    memory_bytes: float
    shared_memory_bytes: float = math.inf
    open_files: float = math.inf
    local_ranks: int = 1


def _setting(env: Mapping[str, str], name: str, default: float = math.inf) -> float:
    """The leading number of a variable such as `4(x2)`. Slurm writes 0 for no limit."""
    match = re.match(r"\d+", env.get(name, ""))
    return (int(match[0]) or default) if match else default


def _affinity() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _open_files_left() -> float:
    if sys.platform == "win32":
        return math.inf
    import resource

    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return math.inf if soft == resource.RLIM_INFINITY else soft - psutil.Process().num_fds()


Seat = tuple[str, frozenset[int]]


def own_seat() -> Seat:
    """The host that this process runs on, and the cores that it may use."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    return platform.node(), frozenset(cores)


def read_limits(
    root: Path = Path("/"), env: Mapping[str, str] = os.environ, seats: Sequence[Seat] = ()
) -> Limits:
    """The least of what affinity, cgroups and Slurm allow, divided among the node's ranks.

    `seats` are those of all ranks. They tell what launchers such as Lightning's don't.
    """
    slurm_tasks = _setting(env, "SLURM_STEP_TASKS_PER_NODE", 1)
    seat = own_seat()
    torchrun_ranks = max(_setting(env, "LOCAL_WORLD_SIZE", 1), seats.count(seat) / slurm_tasks)
    ranks = max(int(torchrun_ranks * slurm_tasks), sum(host == seat[0] for host, _ in seats))

    # Slurm binds each task to its own CPUs, so affinity is already that task's share.
    node_cpus = _setting(env, "SLURM_CPUS_ON_NODE")
    task_cpus = min(_setting(env, "SLURM_CPUS_PER_TASK"), node_cpus / slurm_tasks)
    cpus = min(_affinity(), cgroups.cpu_quota(root), task_cpus) / torchrun_ranks

    for_cpus = _setting(env, "SLURM_MEM_PER_CPU") * min(node_cpus, task_cpus * slurm_tasks)
    slurm_bytes = min(_setting(env, "SLURM_MEM_PER_NODE"), for_cpus) * 2**20
    slurm_left = max(0, slurm_bytes - ranks * psutil.Process().memory_info().rss)
    memory = min(psutil.virtual_memory().available, cgroups.memory_left(root), slurm_left)
    shm = root / "dev/shm"
    shared = shutil.disk_usage(shm).free if shm.is_dir() else math.inf
    return Limits(cpus, memory / ranks, shared / ranks, _open_files_left(), ranks)
