"""What a sample cache would save and cost, from a few samples. It runs in the reading child."""

import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from speedtune._compat.dataloader import Loader
from speedtune.isolation.read_samples import read_one
from speedtune.loading.sample_cache.recorder import Recorder
from speedtune.loading.sample_cache.store import open_store

_MOST_SAMPLES = 24


class Savings(NamedTuple):
    """For one sample."""

    read_seconds: float
    filling_seconds: float  # What the first epoch adds to a read.
    cached_seconds: float
    sizes: list[int]  # Of the entries.


def savings(loader: Loader, keys: Sequence[Any], seconds: float) -> Savings | None:
    recorder = Recorder(loader.dataset, set())
    end = time.perf_counter() + seconds
    recorder.rehearse(keys[0])  # The first read only shows which transforms are random.
    store = open_store("estimate", _MOST_SAMPLES, shared=False)
    rows: list[tuple[float, float, float, int]] = []
    for slot, key in enumerate(keys[1:_MOST_SAMPLES]):
        start = time.perf_counter()
        read_one(loader, key)
        read = cached = time.perf_counter() - start
        if rows and time.perf_counter() > end:  # A rare slow sample is not read twice.
            break
        start = time.perf_counter()
        chunks, replay = recorder.rehearse(key)
        watching = max(0.0, time.perf_counter() - start - read)  # A second read can be quicker.
        start = time.perf_counter()
        if chunks:
            store.put(slot, chunks, saved_seconds=0)
        filling = watching + time.perf_counter() - start
        start = time.perf_counter()
        if entry := store.get(slot):
            replay(entry)
            cached = time.perf_counter() - start
        rows.append((read, filling, cached, sum(map(len, chunks))))
    if not rows:
        return None
    reads, fillings, replays, sizes = zip(*rows, strict=True)
    median = statistics.median
    return Savings(median(reads), median(fillings), median(replays), list(sizes))
