"""GPU utilization and memory from NVML. Whatever it can't tell is None, never an error."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import pynvml

AVERAGING_SECONDS = 1.0  # The longest period over which a card averages its utilization.
IDLE_PERCENT = 10


@dataclass
class Reading:
    """Device-wide figures: other processes on the card count too."""

    utilization_percent: float | None = None
    memory_bytes: int | None = None


def _ask(query: Callable[..., Any], *args: Any) -> Any:
    try:
        return query(*args)
    except (pynvml.NVMLError, UnicodeDecodeError):  # MIG and WSL refuse or garble some queries.
        return None


@contextmanager
def _initialised() -> Iterator[bool]:
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError, OSError):
        yield False
        return
    try:
        yield True
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def card_names() -> list[str]:
    """The distinct models of the installed cards."""
    with _initialised() as ready:
        count = (ready and _ask(pynvml.nvmlDeviceGetCount)) or 0
        cards = [_ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]
        return sorted({_ask(pynvml.nvmlDeviceGetName, card) or "unknown" for card in cards if card})


@dataclass(frozen=True)
class Card:
    """One GPU, found by UUID: NVML's indices ignore CUDA_VISIBLE_DEVICES and CUDA's ordering."""

    _handle: Any = None

    @classmethod
    @contextmanager
    def open(cls, uuid: str | None) -> Iterator["Card"]:
        if uuid is None:
            yield cls()
            return
        with _initialised() as ready:
            names = [f"GPU-{uuid}", f"MIG-{uuid}"] if ready else []
            handles = (_ask(pynvml.nvmlDeviceGetHandleByUUID, name) for name in names)
            yield cls(next(filter(None, handles), None))

    def read(self) -> Reading:
        if self._handle is None:
            return Reading()
        rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, self._handle)
        memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, self._handle)
        return Reading(getattr(rates, "gpu", None), getattr(memory, "used", None))

    def idle_percent(self) -> float:
        """Utilization by other processes. A busy first reading may be our own earlier work."""
        if (percent := self.read().utilization_percent or 0) > IDLE_PERCENT:
            time.sleep(AVERAGING_SECONDS)
            percent = self.read().utilization_percent or 0
        return percent

    @contextmanager
    def watch(self) -> Iterator[Reading]:
        """Fills in the mean utilization and the peak memory when the block ends."""
        total = Reading()
        readings = []
        done = threading.Event()
        if self._handle is None:
            yield total
            return
        start = time.perf_counter()

        def sample() -> None:
            while not done.wait(0.1):
                readings.append((time.perf_counter() - start, self.read()))

        thread = threading.Thread(target=sample, daemon=True)
        thread.start()
        try:
            yield total
        finally:
            done.set()
            thread.join()
        readings.append((time.perf_counter() - start, self.read()))
        # Early readings still average over the time before the block.
        settled = [r for at, r in readings if at >= AVERAGING_SECONDS] or [readings[-1][1]]
        busy = [r.utilization_percent for r in settled if r.utilization_percent is not None]
        total.utilization_percent = sum(busy) / len(busy) if busy else None
        used = [each.memory_bytes for _, each in readings if each.memory_bytes is not None]
        total.memory_bytes = max(used, default=None)
