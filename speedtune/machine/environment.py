"""What tuning reads from the world around it. Tests put their own in its place."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from speedtune.machine.device import Device
from speedtune.machine.fingerprint import fingerprint
from speedtune.machine.limits import Limits, read_limits
from speedtune.machine.neighbours import Neighbours


@dataclass(frozen=True)
class Environment:
    clock: Callable[[], float] = time.perf_counter  # Of the budget, and of a watched script.
    limits: Callable[..., Limits] = read_limits
    fingerprint: Callable[[], dict[str, Any]] = fingerprint
    device: type[Device] = Device
    neighbours: Callable[[Limits], Neighbours] = Neighbours


# Each entry point reads this once, and passes it down.
ENVIRONMENT = ContextVar("environment", default=Environment())  # noqa: B039 (It is frozen.)
