"""What kind of machine this is. Host names stay out, so that a cluster's like nodes match."""

import platform
import re
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from speedtune.machine import nvml
from speedtune.machine.limits import read_limits


def _cpu_name() -> str:
    with suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.M):
            return match[1].strip()
    return platform.processor() or platform.machine()


def fingerprint() -> dict[str, str | float]:
    """Reads the GPU through NVML, because asking torch would start CUDA in the caller."""
    return {
        "system": platform.system(),
        "cpu": _cpu_name(),
        "cpus": round(read_limits().cpus, 2),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "gpu": ", ".join(nvml.card_names()) or "none",
        "torch": ".".join(torch.__version__.split(".")[:2]),
    }
