"""A trial with workers: the user's loader runs in the caller, as it will in training."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import psutil

from speedtune.checks.sample_costs import private_bytes
from speedtune.errors import Unmeasurable, WorkloadError
from speedtune.machine.nvml import Reading
from speedtune.measure.bench.watchdog import WatchedWorkers
from speedtune.measure.step.runner import StepRunner
from speedtune.records.measurements import TrialFailed

Take = Callable[[Any], float]
Advance = Callable[[], bool]


class LoaderRaised(Exception):
    """The loader raised at this batch. Whether the data or the setting is at fault is open."""

    def __init__(self, batch: int, text: str) -> None:
        super().__init__(text)
        self.batch = batch


@dataclass
class Trace:
    """The caller's side of a run: when each batch was asked for, came, and was done with."""

    began: float = 0.0
    launched: float = 0.0
    step_seconds: float = 0.0  # Expected, on a device.
    asked: list[float] = field(default_factory=list)
    got: list[float] = field(default_factory=list)
    done: list[float] = field(default_factory=list)
    waited: list[float] = field(default_factory=list)  # For other ranks.
    counts: Any = None  # Batches that each worker had finished when the window closed.
    skip: Any = 1  # How many of each worker's batches belong to start-up.
    cpu: list[tuple[float, float]] = field(default_factory=list)  # The CPU clock at the last two.
    arrived: list[int] = field(default_factory=list)  # Batches received by then, early ones too.
    queued_seconds: float = 0.0  # Device work that was still to do when the window closed.
    shutdown_seconds: float = 0.0
    worker_memory_bytes: int = 0
    gpu: Reading = field(default_factory=Reading)

    def advance(self, workers: WatchedWorkers, batches: Iterator[Any], take: Take) -> bool:
        """Takes one batch, if there is another."""
        asked = time.perf_counter()
        for batch in batches:
            self.asked.append(asked)
            self.got.append(time.perf_counter())
            self.arrived.append(workers.arrived)
            cpu = time.process_time()
            self.waited.append(take(batch))
            del batch
            self.cpu.append((cpu, time.process_time()))
            self.done.append(time.perf_counter())
            return True
        self.shutdown_seconds = time.perf_counter() - asked  # It drained and shut down.
        return False


def run_with_workers(
    workers: WatchedWorkers, runner: StepRunner, take: Take, seconds: float, step_seconds: float
) -> Trace:
    """`step_seconds` is what `take` is expected to need, counting the work that it only queues."""
    trace = Trace(time.perf_counter(), step_seconds=step_seconds * runner.device.active)
    try:
        with workers.running() as batches:
            _window(trace, workers, runner, partial(trace.advance, workers, batches, take), seconds)
    except (WorkloadError, TrialFailed, Unmeasurable):
        raise
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        raise workers.fault(text) or LoaderRaised(len(trace.got), text) from None
    trace.launched = workers.launched
    trace.shutdown_seconds += workers.shutdown_seconds
    return trace


def _window(
    trace: Trace, workers: WatchedWorkers, runner: StepRunner, advance: Advance, seconds: float
) -> None:
    if not advance():
        raise TrialFailed("workers", "its workers gave no batch")
    runner.device.synchronize()
    opened = trace.done[0] = time.perf_counter()
    with runner.card.watch() as trace.gpu:
        while advance() and not _enough(trace, workers, opened + seconds):
            pass
        trace.counts = workers.log.counts
        runner.device.synchronize()
        trace.queued_seconds = time.perf_counter() - trace.done[-1] if trace.step_seconds else 0.0
    with suppress(psutil.Error):
        trace.worker_memory_bytes = private_bytes(psutil.Process(workers.processes.children[0].pid))


def _enough(trace: Trace, workers: WatchedWorkers, end: float) -> bool:
    """The time is up, and every worker has delivered a whole round after its start-up."""
    log = workers.log
    taken = len(trace.done)
    # The host may be far ahead of the device, whose work has to be waited for too.
    now = max(trace.done[-1], trace.done[0] + (taken - 1) * trace.step_seconds)
    depth = workers.loader.num_workers * (workers.loader.prefetch_factor or 2)
    if taken + depth >= log.batches.size:
        return True
    late = now + (trace.done[-1] - trace.got[-1]) > workers.deadline
    if (now < end or taken < 4) and not late:
        return False
    counts = log.counts
    if workers.processes.get_start_method() != "fork" and counts.all():
        # Spawned workers come up one by one, and slow down those that are up already.
        up, start = log.batches["finish"][:, 0].max(), log.batches["start"]
        early = (start > 0) & (start + log.batches["finish"] < 2 * up)
        trace.skip = np.maximum(1, np.minimum(early.sum(axis=1), log.capacity // 2))
    whole = bool(np.all((counts > trace.skip) | (log.workers["ended"] > 0)))
    if late and not whole:
        raise TrialFailed("time", "it was too slow to finish in its time")
    return whole
