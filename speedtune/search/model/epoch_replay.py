"""From the batches of a short run to the time of a whole epoch.

Counting batches at the consumer misleads: workers deliver in rounds, bank batches ahead, and a
window may hold no slow sample or three. So a run's per-batch times are replayed through the rules
of a DataLoader's queue for a whole epoch, with slow samples at the rate pooled over all runs.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from speedtune.records.measurements import Run, Seconds

_CELLS = 12_000  # Batches replayed for one estimate, over as many epochs as that takes.
_ENDLESS_BATCHES = 10**7


@dataclass(frozen=True)
class Tail:
    """Rare slow samples: how many there are in a sample, and the delays seen."""

    per_sample: float
    seconds: Seconds

    @classmethod
    def pooled(cls, runs: Iterable[Run]) -> "Tail":
        runs = list(runs)
        seconds = np.concatenate([np.zeros(0), *(run.slow_seconds for run in runs)])
        return cls(len(seconds) / max(1, sum(run.samples_read for run in runs)), seconds)

    def mean_seconds(self, samples: float) -> float:
        return self.per_sample * samples * float(self.seconds.mean()) if len(self.seconds) else 0.0

    def scaled(self, factor: float) -> "Tail":
        return Tail(self.per_sample * factor, self.seconds)


def _replay(fetch: Seconds, consume: Seconds, prefetch: int) -> Seconds:
    """When each batch is done with. Arrays are [round, epoch, worker]; the result drops epoch.

    Batch i goes to worker i % workers once batch i - workers * prefetch has been taken.
    """
    through = consume.cumsum(axis=2)
    before = through - consume
    done = np.empty_like(fetch)
    ready = np.zeros(fetch.shape[1:])
    free = np.zeros((fetch.shape[1], 1))
    for k in range(len(fetch)):
        if k >= prefetch:
            ready = np.maximum(ready, done[k - prefetch] - consume[k - prefetch])
        ready = ready + fetch[k]
        done[k] = np.maximum(np.maximum.accumulate(ready - before[k], axis=1), free) + through[k]
        free = done[k, :, -1:]
    return np.asarray(done.mean(axis=1))


@lru_cache(maxsize=32)
def _luck(cells: int) -> np.ndarray:
    """Two shuffles, the same for every setting."""
    return np.random.default_rng(0).permuted(
        np.tile(np.arange(cells, dtype=np.int32), (2, 1)), axis=1
    )


def _queue_seconds(run: Run, tail: Tail, first: Seconds, batches: int) -> float:
    workers = run.settings.num_workers
    prefetch = run.settings.prefetch_factor or 2
    rounds = min(math.ceil(batches / workers), max(48, 5 * prefetch))
    shape = (rounds, max(1, _CELLS // (rounds * workers)), workers)
    luck = _luck(math.prod(shape))
    fetch = run.fetch_seconds[luck[0] % len(run.fetch_seconds)].reshape(shape)
    consume = run.consume_seconds[luck[1] % len(run.consume_seconds)].reshape(shape)
    fetch[0] = np.resize(first, workers)
    if slow := round(min(tail.per_sample * run.samples_per_batch, 20) * fetch.size):
        cells = np.random.default_rng(0).integers(fetch.size, size=slow)
        np.add.at(fetch.reshape(-1), cells, np.resize(tail.seconds, slow))
    done = _replay(fetch, consume, prefetch).ravel()
    if batches <= len(done):
        return float(done[batches - 1])
    half = rounds // 2 * workers
    pace = (done[-1] - done[half - 1]) / (len(done) - half)
    return float(done[-1] + (batches - len(done)) * pace)


def startup_seconds(run: Run) -> float:
    """What starting and stopping its workers adds to an epoch."""
    lead = run.first_fetch_seconds.mean() - run.fetch_seconds.mean()
    return float(run.overhead_seconds + max(0.0, lead))


def _over_stretches(run: Run, tail: Tail, samples: int | None, cpus: float, stalls: bool) -> float:
    """Each kind of stretch is replayed as an epoch of its own, with workers that are running."""
    running = run.settings.but(persistent_workers=True)
    seconds = 0.0
    for share, factor, extra_cpu, extra_receive in run.stretches:
        fetch = run.fetch_seconds * factor
        cpu = max(0.0, run.cpu_seconds + extra_cpu)
        part = replace(run, settings=running, fetch_seconds=fetch, cpu_seconds=cpu, stretches=())
        part = replace(part, consume_seconds=np.maximum(1e-9, run.consume_seconds + extra_receive))
        count = samples and math.ceil(share * samples)
        seconds += share / samples_per_second(part, tail, count, cpus, stalls)
    if samples and run.settings != running:
        seconds += startup_seconds(run) / samples
    return float(1 / seconds)


def samples_per_second(
    run: Run, tail: Tail, epoch_samples: int | None, cpus: float, stalls: bool = True
) -> float:
    """The rate over an epoch, or the steady rate where the length is unknown.

    Without `stalls` the queue is taken to hide all unevenness, which is quick and an upper bound.
    """
    if run.stretches:
        return _over_stretches(run, tail, epoch_samples, cpus, stalls)
    settings = run.settings
    size = run.samples_per_batch
    samples = epoch_samples or _ENDLESS_BATCHES * size
    fetch = float(run.fetch_seconds.mean()) + tail.mean_seconds(size)
    consume = float(run.consume_seconds.mean())
    if not settings.num_workers:
        return size / (fetch + consume)

    batches = math.ceil(samples / size)
    first = run.first_fetch_seconds
    overhead = run.overhead_seconds
    if settings.persistent_workers:  # Scored by a later epoch, for which they are running already.
        first = np.array([run.fetch_seconds.mean()])
        overhead = 0.0
    lead = float(first.mean())
    seconds = lead + max(
        (batches / settings.num_workers - 1) * fetch + consume,
        batches * consume,
        (batches - settings.num_workers) * run.cpu_seconds / cpus,
    )
    if stalls and settings.in_order:
        seconds = max(seconds, _queue_seconds(run, tail, first, batches))
    elif stalls and len(tail.seconds):  # The epoch still waits for its last slow sample.
        seconds += min(1.0, tail.per_sample * size * settings.queue_depth) * tail.seconds.mean() / 2
    return float(samples / (seconds + overhead))
