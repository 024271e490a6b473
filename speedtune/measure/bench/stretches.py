"""Weighs a run's batches by the share of the epoch that their kind of stretch has."""

from dataclasses import replace

import numpy as np

from speedtune.loading.samplers import Indices
from speedtune.measure.bench.merge_timings import SteadyBatches
from speedtune.measure.survey.order_costs import OrderCosts
from speedtune.records.measurements import Run, Seconds, Stretch


def _by_kind(measured: Seconds, kinds: Indices, looked: Seconds, shares: Seconds) -> Seconds:
    """The mean of each kind. One that the run didn't meet is taken from the survey's look.

    What the run needed beyond the look may grow with a batch's cost, or be the same for each.
    """
    counts = np.bincount(kinds, minlength=len(looked))
    looked = looked + 1e-7
    means = np.bincount(kinds, measured, len(looked)) / np.maximum(1, counts)
    weights = shares * (counts > 0)
    scaled = looked * (weights @ means) / (weights @ looked)
    shifted = looked + max(0.0, weights @ (means - looked) / weights.sum())
    return np.where(counts > 0, means, np.minimum(scaled, shifted))


def _extra_receive(steady: SteadyBatches, kinds: Indices, workers: int, count: int) -> Seconds:
    """A worker that computes is slow to hand over its earlier batches. So the time to receive one
    counts for the costliest kind that its worker may have gone on to."""
    took = np.zeros(0) if steady.extra_receive_seconds is None else steady.extra_receive_seconds
    if len(took) <= workers:
        return np.zeros(count)
    numbers = np.arange(workers, len(took))
    kinds = kinds.take(numbers + workers * np.arange(3)[:, None], mode="clip").max(axis=0)
    seen = np.unique(kinds)
    parts = (took[numbers[kinds == kind]] for kind in seen)
    # With a deep queue a worker is further ahead still, which makes a few long ones.
    means = [np.minimum(part, np.quantile(part, 0.8)).mean() for part in parts]
    return np.asarray(np.interp(np.arange(count), seen, means))


def weighed(run: Run, steady: SteadyBatches, costs: OrderCosts, planned: Indices) -> Run:
    """`run` with the epoch's mean costs. `planned` holds the kind of each batch of its trial."""
    shares = costs.shares
    cpu_seconds = steady.cpu_seconds
    kinds = planned[steady.numbers.clip(max=len(planned) - 1)]
    receive = _extra_receive(steady, planned, run.settings.num_workers, len(shares))
    fetch = _by_kind(run.fetch_seconds, kinds, run.samples_per_batch * costs.seconds, shares)
    cpu = _by_kind(cpu_seconds, kinds, run.samples_per_batch * costs.cpu_seconds, shares)
    mean = float(shares @ fetch)
    mean_cpu = float(shares @ cpu)
    parts = np.transpose([shares, fetch / mean, cpu - mean_cpu, receive]).tolist()
    first = fetch[planned[: len(run.first_fetch_seconds)]]
    return replace(
        run,
        fetch_seconds=run.fetch_seconds * mean / fetch[kinds],
        cpu_seconds=run.cpu_seconds + mean_cpu - float(cpu_seconds.mean()),
        load_cpu_seconds=mean_cpu if run.load_cpu_seconds else 0.0,
        first_fetch_seconds=mean + np.maximum(0.0, run.first_fetch_seconds - first),
        stretches=tuple(Stretch(*each) for each in parts if each[0]),
    )
