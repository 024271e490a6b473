"""Joins the caller's trace and the workers' log into per-batch times."""

from typing import NamedTuple

import numpy as np

from speedtune.loading.samplers import Indices
from speedtune.measure.bench.batch_timer import BatchLog
from speedtune.measure.bench.with_workers import Trace
from speedtune.measure.step.device_time import hidden_seconds
from speedtune.records.measurements import Run, Seconds
from speedtune.settings import Settings


def _fetch_seconds(settings: Settings, trace: Trace, log: BatchLog) -> Seconds:
    """A worker's time for a batch runs from when it was both free and asked for it."""
    workers = settings.num_workers
    rows = log.batches
    got = np.array(trace.got)
    start = rows["start"].copy()
    if settings.in_order:
        batch = np.arange(log.capacity) * workers + np.arange(workers)[:, None]
        issuer = batch - settings.queue_depth
        issued = np.where(issuer < 0, trace.launched, got[issuer.clip(0, len(got) - 1)])
        start = np.minimum(start, np.maximum(issued, np.roll(rows["finish"], 1, axis=1)))
    start[:, 0] = trace.launched
    working = np.maximum(1e-9, rows["finish"] - start - rows["slow_seconds"])
    return np.asarray(working + rows["skipped_seconds"])


def _receive_seconds(settings: Settings, trace: Trace, log: BatchLog) -> Seconds:
    """From when each batch was both ready and wanted."""
    ready = log.batches["finish"].T[(np.arange(log.capacity) < trace.counts[:, None]).T]
    ready = np.resize(ready if settings.in_order else np.sort(ready), len(trace.got))
    return np.asarray(trace.got - np.minimum(trace.got, np.maximum(trace.asked, ready)))


class _CallerSide(NamedTuple):
    consume_seconds: Seconds  # For a steady batch, as is the next.
    cpu_seconds: float
    extra_receive_seconds: Seconds  # Of each batch, against a steady one.
    first_step_extra_seconds: float


def _caller_side(settings: Settings, trace: Trace, log: BatchLog) -> _CallerSide:
    got = np.array(trace.got)
    done = np.array(trace.done)
    receive = _receive_seconds(settings, trace, log)
    step = done - got - trace.waited
    if len(got) == 1:
        return _CallerSide(receive + step, 0.0, np.zeros(1), 0.0)

    # A worker's first transfer is a slow one. Batches that come early are received on the way to
    # the one that is due, so receiving is shared out over all that arrived.
    workers = settings.num_workers
    first = max(1, workers * min(2, (len(got) - 2) // (2 * workers)))
    arrived = max(trace.arrived[-1] - trace.arrived[first - 1], (len(got) - first) / 2)
    cpu_got, cpu_done = np.array(trace.cpu).T
    cpu = (cpu_got[first:] - cpu_done[first - 1 : -1]).sum() / arrived
    each = receive[first:].sum() / arrived
    consume = each + step[1:]
    if trace.queued_seconds:
        starts = got[1:] + trace.waited[1:]
        hidden = hidden_seconds(starts, done[-1], trace.queued_seconds, float(consume.mean()))
        # Where the host ran ahead, its own times say nothing of how steps vary.
        is_ahead = hidden > 0.1 * consume.mean()
        consume = np.full_like(consume, consume.mean() + hidden) if is_ahead else consume + hidden
    cpu += (cpu_done - cpu_got)[1:].mean()
    late_step = max(0.0, step[0] - (consume.mean() - each))
    return _CallerSide(consume, float(cpu), receive - each, late_step)


class SteadyBatches(NamedTuple):
    """More about the batches that a run's `fetch_seconds` are of."""

    numbers: Indices  # In the trial's plan.
    cpu_seconds: Seconds
    queued_seconds: Seconds
    extra_receive_seconds: Seconds | None = None  # For every batch from the first on.


def summarise(
    settings: Settings, trace: Trace, log: BatchLog, is_even: bool = True
) -> tuple[Run, SteadyBatches]:
    """Unless the order `is_even`, a round of batches may be slow for what it holds."""
    rows = log.batches
    counts = trace.counts
    rounds = np.arange(log.capacity)
    # Until a worker has a buffer for each batch that can be under way, making one is start-up.
    is_filling = (rounds < (settings.prefetch_factor or 2) + 3) & (rounds < counts[:, None])
    setup, setup_cpu = (
        np.diff(rows[clock], prepend=0.0) * is_filling
        for clock in ("setup_clock", "setup_cpu_clock")
    )
    fetch = np.maximum(1e-9, _fetch_seconds(settings, trace, log) - setup)

    # A worker's second batch still overlaps its first transfer, so it is start-up if there is more.
    skip = np.broadcast_to(trace.skip, counts.shape)[:, None]
    if is_even and (counts[:, None] > np.maximum(skip, 2)).all():
        skip = np.maximum(skip, 2)
    # Whole rounds only: the batches that happen to be finished early are the quick ones.
    whole = (rounds >= skip) & (rounds - skip < (counts[:, None] - skip).min())
    finished = rounds < counts[:, None]
    steady = next(mask for mask in (whole, finished & (rounds > 0), finished) if mask.any())
    usual = float(fetch[steady].mean())
    warming = finished & (rounds > 0) & (rounds < skip)
    first = fetch[counts > 0, 0] + max(0.0, (fetch[warming] - usual).sum() / len(counts))
    first += setup.sum(axis=1)[counts > 0]

    consume, caller_cpu, receive, late_step = _caller_side(settings, trace, log)
    worker_cpu = np.diff(rows["cpu_clock"], prepend=0.0) + rows["skipped_cpu_seconds"] - setup_cpu
    # Workers go on through their queues while the caller is late.
    late = late_step + max(0.0, receive[0] - usual * ((settings.prefetch_factor or 2) - 1))
    samples_read, slow_seconds = log.slow_samples()
    numbers = rounds * len(counts) + np.arange(len(counts))[:, None]
    run = Run(
        settings=settings,
        samples_per_batch=float(rows["samples"][steady].mean()),
        fetch_seconds=fetch[steady],
        consume_seconds=consume,
        cpu_seconds=float(worker_cpu[steady].mean()) + caller_cpu,
        first_fetch_seconds=first,
        overhead_seconds=float(trace.launched - trace.began + late + trace.shutdown_seconds),
        samples_read=samples_read,
        slow_seconds=slow_seconds,
        worker_memory_bytes=trace.worker_memory_bytes,
        gpu=trace.gpu,
    )
    queued = log.queued_seconds()[steady]
    return run, SteadyBatches(numbers[steady], worker_cpu[steady], queued, receive)
