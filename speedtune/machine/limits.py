"""This process's share of the machine."""

import math
import os
import platform
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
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
    reachable_cpus: float = math.inf  # What the system enforces. `cpus` is a fair share of it.

    @property
    def node_memory_bytes(self) -> float:
        """What is free for all of this node's ranks together."""
        return self.memory_bytes * self.local_ranks


def _setting(env: Mapping[str, str], name: str, default: float = math.inf) -> float:
    """The leading number of a variable such as `4(x2)`. Slurm writes 0 for no limit."""
    match = re.match(r"\d+", env.get(name, ""))
    return (int(match[0]) or default) if match else default


def _cores(pid: int = 0) -> frozenset[int]:
    """Those that a process may run on."""
    with suppress(AttributeError, OSError):
        return frozenset(os.sched_getaffinity(pid))
    return frozenset(range(os.cpu_count() or 1))


def _open_files_left() -> float:
    try:
        import resource
    except ImportError:  # Windows.
        return math.inf
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return math.inf if soft == resource.RLIM_INFINITY else soft - psutil.Process().num_fds()


Seat = tuple[str, frozenset[int]]


def own_seat() -> Seat:
    """The host that this process runs on, and the cores that it may use."""
    return platform.node(), _cores()


def _share_of_cores(neighbours: Sequence[frozenset[int]], launched: float) -> float:
    """Each core is divided among the ranks that may run on it, and among no others.

    Until all ranks have told their cores, the `launched` ones are taken to share their launcher's.
    """
    own = _cores()
    if len(neighbours) >= launched:
        return sum(1 / max(1, sum(core in each for each in neighbours)) for core in own)
    return min(len(own), len(own | _cores(os.getppid())) / launched)


def _ranks_in_a_task(env: Mapping[str, str], slurm_tasks: float) -> float:
    """`LOCAL_WORLD_SIZE` has two meanings. torchrun sets it to the number of ranks that it starts,
    in each of Slurm's tasks. submitit starts none, and sets it to the number of those tasks."""
    local_world_size = _setting(env, "LOCAL_WORLD_SIZE", 1)
    counts_tasks = local_world_size <= slurm_tasks and "TORCHELASTIC_RUN_ID" not in env
    return 1 if counts_tasks else local_world_size


def read_limits(
    root: Path = Path("/"), env: Mapping[str, str] = os.environ, seats: Sequence[Seat] = ()
) -> Limits:
    """The least of what affinity, cgroups and Slurm allow, divided among the node's ranks.

    `seats` are those of all ranks. They tell what launchers such as Lightning's don't.
    """
    slurm_tasks = _setting(env, "SLURM_STEP_TASKS_PER_NODE", 1)
    neighbours = [cores for host, cores in seats if host == platform.node()]
    launched = _ranks_in_a_task(env, slurm_tasks)
    ranks = max(int(launched * slurm_tasks), len(neighbours))

    # Without srun, one task has the whole allocation, however many tasks it was requested for.
    node_cpus = _setting(env, "SLURM_CPUS_ON_NODE")
    for_task = _setting(env, "SLURM_CPUS_PER_TASK")
    if "SLURM_STEP_TASKS_PER_NODE" in env:
        node_cpus = min(node_cpus, for_task * slurm_tasks)
    elif node_cpus == math.inf:
        node_cpus = for_task * _setting(env, "SLURM_TASKS_PER_NODE", 1)
    quota = cgroups.cpu_group(root)[0]
    cpus = round(min(_share_of_cores(neighbours, launched), min(quota, node_cpus) / ranks), 6)

    for_cpus = _setting(env, "SLURM_MEM_PER_CPU") * node_cpus
    slurm_bytes = min(_setting(env, "SLURM_MEM_PER_NODE"), for_cpus) * 2**20
    slurm_left = max(0, slurm_bytes - ranks * psutil.Process().memory_info().rss)
    memory = min(psutil.virtual_memory().available, cgroups.memory_left(root), slurm_left)
    shm = root / "dev/shm"
    shared = shutil.disk_usage(shm).free if shm.is_dir() else math.inf
    reachable = min(len(_cores()), quota)
    return Limits(
        cpus=cpus,
        memory_bytes=memory / ranks,
        shared_memory_bytes=shared / ranks,
        open_files=_open_files_left(),
        local_ranks=ranks,
        reachable_cpus=reachable,
    )
