"""Results kept per machine. A hit is trusted only if a fresh probe agrees with the recorded one."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from speedtune.common.files import cache_folder, write_atomically
from speedtune.common.identity import hashed
from speedtune.errors import UsageError
from speedtune.machine.limits import Limits
from speedtune.records.measurements import Probe
from speedtune.search.model.resources import Need
from speedtune.search.space import Space
from speedtune.tuning.request import Request

_VERSION = 1
_WAKE_SECONDS = 5e-4  # How much later a busy host may end each wait.


def key(kind: Any, request: Request, space: Space, limits: Limits) -> list[Any]:
    """`kind` names the machines and the workload."""
    # Roughly, since what is free varies. A larger /dev/shm may allow a faster setting.
    shared_memory = round(math.log2(1 + min(limits.shared_memory_bytes, 2**32)))
    return [kind, limits.local_ranks, shared_memory, space, request.budget, request.storage]


def _costs(probe: Probe) -> dict[str, list[float]]:
    """Seconds a batch, and CPU seconds within them."""
    return {
        "load": [float(np.median(probe.run.fetch_seconds)), probe.load_cpu_seconds],
        "step": [float(probe.step_seconds.mean()), probe.step_cpu_seconds],
    }


def _agree(old: Mapping[str, list[float]], probe: Probe) -> bool:
    """Long waits repeat closely. Short ones and CPU time drift with the machine's other work."""
    new = _costs(probe)
    total = min(sum(seconds for seconds, _ in costs.values()) for costs in (old, new))
    for part, waits in (("load", probe.run.samples_per_batch), ("step", 1)):
        seconds, cpu = min(old[part], new[part])
        waking = min(waits * _WAKE_SECONDS, 0.25 * max(0.0, seconds - cpu))
        allowed = 0.15 * seconds + waking + 0.55 * min(cpu, seconds) + 0.03 * total
        if abs(new[part][0] - old[part][0]) > allowed:
            return False
    return True


@dataclass
class Cache:
    """One file a key, replaced atomically, so tunes that run at once can't damage each other."""

    key: Any

    def __post_init__(self) -> None:
        self._path = cache_folder() / f"result-{hashed([_VERSION, self.key])}.json"

    def read(self, probe: Probe, limits: Limits) -> dict[str, Any] | None:
        """The saved result, if the costs are as they were and its winner fits what is free now."""
        with suppress(OSError, ValueError, KeyError, TypeError):  # Damage is just a miss.
            entry = json.loads(self._path.read_bytes())
            fits = all(Need(*need).met(limits) for need in entry["needs"])
            if fits and _agree(entry["probe"], probe):
                return dict(entry["result"])
        return None

    def write(self, probe: Probe, needs: list[Need], result: Mapping[str, Any]) -> None:
        entry = {"probe": _costs(probe), "needs": needs, "result": result}
        with suppress(UsageError):  # A read-only home only costs the next tune.
            write_atomically(self._path, json.dumps(entry).encode())
