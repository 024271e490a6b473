"""How much shorter a step would be on batches of similar lengths."""

import pickle
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from speedtune._compat.dataloader import Loader
from speedtune.common.nested import sample_length
from speedtune.loading.samplers import BucketSampler
from speedtune.measure.isolation.read_samples import samples
from speedtune.measure.isolation.reader_process import dumps
from speedtune.measure.step.runner import StepRunner

_BATCHES = 200
_QUANTILES = (0.25, 0.65, 0.92)


@dataclass(frozen=True)
class Widths:
    """The lengths that batches are padded to, and a few real batches by their length."""

    random: np.ndarray
    bucketed: np.ndarray
    batches: dict[int, bytes]


def widths(loader: Loader, keys: Sequence[Any], size: int, seconds: float) -> Widths:
    """Runs in a child. An epoch's lengths are drawn from those of the samples that it reads."""
    read, end = [], time.perf_counter() + seconds
    for sample in samples(loader, keys):
        read.append((sample_length(sample), sample))
        if time.perf_counter() > end:
            break
    read.sort(key=lambda pair: pair[0])
    known, rng = np.array([length for length, _ in read]), np.random.default_rng(0)
    lengths = rng.choice(known, _BATCHES * size)
    buckets = BucketSampler((), size, False, None, lengths).group(np.arange(len(lengths)), rng)
    bucketed = lengths[np.array(buckets)].max(axis=1)
    batches = {}
    for width in np.unique(np.quantile(bucketed, _QUANTILES, method="nearest")):
        fitting = [sample for length, sample in read if length <= width][::-1]
        batches[int(width)] = dumps(loader.collate_fn((fitting * size)[:size]))
    return Widths(lengths.reshape(-1, size).max(axis=1), bucketed, batches)


def step_share(found: Widths, runner: StepRunner | None, step_seconds: float) -> float:
    """The share of the step's time that buckets leave. Unless `runner` can time the step, it is
    taken to go with the padded length."""
    usual = float(found.random.mean())
    known = {0.0: 0.0}
    if runner:
        with runner.trial():
            for width, batch in [next(iter(found.batches.items())), *found.batches.items()]:
                loaded, start = pickle.loads(batch), time.perf_counter()
                runner.take(loaded)
                runner.device.synchronize()
                known[width] = time.perf_counter() - start
        del known[0]
    known = {width: seconds for width, seconds in known.items() if width < usual}
    longest = float(found.random.max()) + 1
    known |= {usual: step_seconds, longest: step_seconds * longest / usual}
    times = np.interp(found.bucketed, list(known), list(known.values()))
    return float(times.mean() / step_seconds)
