"""What a sample cache would save, from a few samples. It runs in the reading child."""

import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from speedtune._compat.dataloader import Loader
from speedtune.loading.reuse.recorder import Recorder
from speedtune.measure.isolation.read_samples import read_one

_MOST_SAMPLES = 24


class Savings(NamedTuple):
    """For one sample."""

    read_seconds: float
    cached_seconds: float
    sizes: list[int]  # Of the entries.


def savings(loader: Loader, keys: Sequence[Any], seconds: float) -> Savings | None:
    recorder, end = Recorder(loader.dataset, set()), time.perf_counter() + seconds
    recorder.rehearse(keys[0])  # The first read only shows which transforms are random.
    rows = []
    for key in keys[1:_MOST_SAMPLES]:
        start = time.perf_counter()
        read_one(loader, key)
        read = cached = time.perf_counter() - start
        size, replay = recorder.rehearse(key)
        if size:
            start = time.perf_counter()
            replay()
            cached = time.perf_counter() - start
        rows.append((read, cached, size))
        if time.perf_counter() > end:
            break
    if not rows:
        return None
    reads, replays, sizes = zip(*rows, strict=True)
    return Savings(statistics.median(reads), statistics.median(replays), list(sizes))
