"""CPU and memory limits from cgroups v1 and v2, which psutil and os.cpu_count() ignore."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _number(path: Path) -> float:
    """The limit in a file. A missing file, `max` and `-1` all mean that there is none."""
    words = _words(path)
    return int(words[0]) if words and words[0].isdigit() else math.inf


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and its ancestors. A container sees its own group as the top."""
    for line in _words(root / "proc/self/cgroup"):
        if line.count(":") < 2:
            continue
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(name.lstrip("/"))
            for mount in {controllers, controller if controllers else "unified"}:
                for part in (group, *group.parents):
                    yield root / "sys/fs/cgroup" / mount / part


def cpu_group(root: Path) -> tuple[float, Path | None]:
    """The tightest quota, in CPUs, and the group that has it."""
    quotas: dict[Path | None, float] = {None: math.inf}
    for group in _groups(root, "cpu"):
        files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")  # Version 2, or else 1.
        words = [word for name in files for word in _words(group / name)]
        if len(words) == 2 and words[0].isdigit():
            quotas[group] = int(words[0]) / int(words[1])
    return min(quotas.values()), min(quotas, key=quotas.__getitem__)


def cpu_seconds(group: Path) -> float:
    """What all processes of the group have used."""
    words = _words(group / "cpu.stat")
    if "usage_usec" in words:
        return int(words[words.index("usage_usec") + 1]) / 1e6
    return sum(map(int, _words(group / "cpuacct.usage"))) / 1e9


def memory_left(root: Path) -> float:
    """Bytes until the tightest limit. Page cache counts as free, since the kernel gives it back."""
    left = [math.inf]
    for group in _groups(root, "memory"):
        names = ("memory.max", "memory.high", "memory.limit_in_bytes")
        limit = min(_number(group / name) for name in names)
        used = min(_number(group / name) for name in ("memory.current", "memory.usage_in_bytes"))
        words = _words(group / "memory.stat")
        stat = dict(zip(words[::2], words[1::2], strict=False))
        kinds = ("active_file", "inactive_file")
        cache = sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in kinds)
        left.append(limit - (0 if math.isinf(used) else max(0, used - cache)))
    return max(0, min(left))
