"""How much shorter a step would be on batches of similar lengths."""

import pickle
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from speedtune._compat.dataloader import Loader
from speedtune.common.nested import sample_length
from speedtune.isolation.read_samples import samples
from speedtune.isolation.reader_process import dumps
from speedtune.loading.fetching import fetches_singly
from speedtune.loading.samplers import BucketSampler
from speedtune.measure.step.runner import StepRunner
from speedtune.measure.step.warm_up import lone_step

_BATCHES = 200
_BATCHES_READ = 4  # From this many on, the shortest quarter of the samples fills a batch.
_QUANTILES = (0.25, 0.65, 0.92)
TIMED_STEPS = len(_QUANTILES) + 1  # The first batch runs twice.


@dataclass(frozen=True)
class Widths:
    """The lengths that batches are padded to, and a few real batches by their length."""

    random: np.ndarray
    bucketed: np.ndarray
    batches: dict[int, bytes]


def widths(
    loader: Loader, keys: Sequence[Any], size: int, seconds: float, batch_seconds: float
) -> Widths:
    """Runs in a child. An epoch's lengths are drawn from those of the samples that it reads.

    With `batch_seconds` it also makes batches, and reads for up to that long to fill them. That is
    only for a shuffled loader, where any different samples may meet.
    """
    read = []
    began = time.perf_counter()
    for key, sample in zip(keys, samples(loader, keys), strict=True):
        read.append((sample_length(sample), key, sample))
        spent = time.perf_counter() - began
        if spent > seconds and (spent > batch_seconds or len(read) >= _BATCHES_READ * size):
            break
    read.sort(key=lambda each: each[0])
    known = np.array([each[0] for each in read])
    rng = np.random.default_rng(0)
    lengths = rng.choice(known, _BATCHES * size)
    buckets = BucketSampler((), size, False, None, lengths).group(np.arange(len(lengths)), rng)
    bucketed = lengths[np.array(buckets)].max(axis=1)
    batches = {}
    used = 0  # No sample goes into two batches, since collating may change it.
    for width in np.unique(np.quantile(bucketed, _QUANTILES, method="nearest")):
        end = max(int(np.searchsorted(known, width, "right")), used + size)
        if batch_seconds and end <= len(read):
            _, chosen, batch = map(list, zip(*read[end - size : end], strict=True))
            if not fetches_singly(loader.dataset):
                batch = loader.dataset.__getitems__(chosen)  # type: ignore[attr-defined]
            batches[int(known[end - 1])] = dumps(loader.collate_fn(batch))
            used = end
    return Widths(lengths.reshape(-1, size).max(axis=1), bucketed, batches)


def step_share(found: Widths, runner: StepRunner | None, step_seconds: float) -> float:
    """The share of the step's time that buckets leave. Unless `runner` can time the step, it is
    taken to go with the padded length."""
    usual = float(found.random.mean())
    known = {0.0: 0.0}
    if runner and found.batches:
        with runner.trial():
            for width, batch in [next(iter(found.batches.items())), *found.batches.items()]:
                if (step := lone_step(runner, pickle.loads(batch))).compiled:
                    step = lone_step(runner, pickle.loads(batch))
                known[width] = step.seconds
        del known[0]
    known = {width: seconds for width, seconds in known.items() if width < usual}
    longest = float(found.random.max()) + 1
    known |= {usual: step_seconds, longest: step_seconds * longest / usual}
    times = np.interp(found.bucketed, list(known), list(known.values()))
    return float(times.mean() / step_seconds)
