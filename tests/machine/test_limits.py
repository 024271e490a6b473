"""The machine's limits, on fixture trees of /proc and /sys."""

import platform
from types import SimpleNamespace

import pytest

from speedtune.machine import limits

GIB = 2**30
V2 = {
    "proc/self/cgroup": "0::/pod/container\n",
    "sys/fs/cgroup/pod/cpu.max": "250000 100000",
    "sys/fs/cgroup/pod/memory.max": 8 * GIB,
    "sys/fs/cgroup/pod/memory.current": 5 * GIB,
    "sys/fs/cgroup/pod/memory.stat": f"anon 1\ninactive_file {2 * GIB}\nactive_file 0\n",
    "sys/fs/cgroup/pod/container/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/container/memory.max": "max",
}
V1_CONTAINER = {  # The path is the host's; the container's own group is mounted at the top.
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n1:name=systemd:/\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 400000,
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 2 * GIB,
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}\n",
}
V1_UNLIMITED = {
    "proc/self/cgroup": "4:memory:/\n2:cpu:/\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1,
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 9223372036854771712,
}


@pytest.mark.parametrize(
    ("files", "env", "cpus", "gib"),
    [
        ({}, {}, 64, 256),
        (V2, {}, 2.5, 5),
        (V1_CONTAINER, {}, 4, 3),
        (V1_UNLIMITED, {}, 64, 256),
        (V1_CONTAINER, {"LOCAL_WORLD_SIZE": "4"}, 1, 0.75),
        ({}, {"SLURM_CPUS_PER_TASK": "6", "SLURM_MEM_PER_CPU": "2048"}, 6, 11),
        # sbatch for 8 tasks of 8 CPUs, and then torchrun without srun.
        (
            {},
            {"SLURM_CPUS_PER_TASK": "8", "SLURM_CPUS_ON_NODE": "64", "LOCAL_WORLD_SIZE": "8"},
            8,
            32,
        ),
        ({}, {"SLURM_CPUS_ON_NODE": "16", "SLURM_MEM_PER_NODE": "0"}, 16, 256),
        (
            {},
            {
                "SLURM_CPUS_ON_NODE": "32",
                "SLURM_STEP_TASKS_PER_NODE": "4(x2)",
                "SLURM_MEM_PER_NODE": "65536",
            },
            8,
            15,
        ),
    ],
)
def test_the_tightest_limit_is_shared_among_ranks(tmp_path, monkeypatch, files, env, cpus, gib):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    with monkeypatch.context() as patch:
        patch.setattr("os.sched_getaffinity", lambda pid: range(64))
        patch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=256 * GIB))
        patch.setattr("psutil.Process.memory_info", lambda self: SimpleNamespace(rss=GIB))
        found = limits.read_limits(tmp_path, env)
    assert (found.cpus, found.memory_bytes / GIB) == (cpus, gib)


@pytest.mark.parametrize("in_group", [False, True])
@pytest.mark.parametrize(("launcher", "width", "cpus"), [(128, 16, 16), (128, 64, 16), (16, 16, 2)])
def test_cores_are_divided_among_the_ranks_that_may_use_them(
    tmp_path, monkeypatch, launcher, width, cpus, in_group
):
    masks = [frozenset(range(at, at + width)) for at in (n * width % launcher for n in range(8))]
    seats = [(platform.node(), mask) for mask in masks] + [("another host", masks[0])]
    with monkeypatch.context() as patch:
        patch.setattr("os.sched_getaffinity", lambda pid: range(launcher) if pid else masks[0])
        found = limits.read_limits(tmp_path, {"LOCAL_WORLD_SIZE": "8"}, seats * in_group)
    assert (found.cpus, found.local_ranks, found.reachable_cpus) == (cpus, 8, width)


@pytest.mark.parametrize(
    ("tasks", "launcher", "ranks"),
    [
        (8, {"LOCAL_WORLD_SIZE": "8"}, 8),  # submitit.
        (2, {"LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "none"}, 4),
        (1, {"LOCAL_WORLD_SIZE": "8", "TORCHELASTIC_RUN_ID": "none"}, 8),
        (2, {"LOCAL_WORLD_SIZE": "4"}, 8),  # Another launcher in each task.
    ],
)
def test_slurms_tasks_are_counted_once(tmp_path, monkeypatch, tasks, launcher, ranks):
    slurm = {"SLURM_STEP_TASKS_PER_NODE": str(tasks), "SLURM_CPUS_ON_NODE": "96"}
    with monkeypatch.context() as patch:
        patch.setattr("os.sched_getaffinity", lambda pid: range(96 // tasks))
        found = limits.read_limits(tmp_path, slurm | launcher)
    assert (found.local_ranks, found.cpus) == (ranks, 96 / ranks)
