"""Weighs a run's batches by the share of the epoch that their kind of stretch has."""

from dataclasses import replace

import numpy as np

from speedtune.loading.samplers import Indices
from speedtune.measure.survey.order_costs import OrderCosts
from speedtune.records.measurements import Run, Seconds, Stretch


def _by_kind(measured: Seconds, kinds: Indices, looked: Seconds, shares: Seconds) -> Seconds:
    """The mean of each kind. One that the run didn't meet is scaled from the survey's look."""
    counts, looked = np.bincount(kinds, minlength=len(looked)), looked + 1e-7
    means = np.bincount(kinds, measured, len(looked)) / np.maximum(1, counts)
    weights = shares * (counts > 0)
    return np.where(counts > 0, means, looked * (weights @ means) / (weights @ looked))


def weighed(run: Run, costs: OrderCosts, kinds: Indices, cpu_seconds: Seconds) -> Run:
    """`run` with the epoch's mean costs. The arrays hold a value for each steady batch."""
    shares = costs.shares
    fetch = _by_kind(run.fetch_seconds, kinds, costs.seconds, shares)
    cpu = _by_kind(cpu_seconds, kinds, costs.cpu_seconds, shares)
    mean, mean_cpu = float(shares @ fetch), float(shares @ cpu)
    parts = zip(shares.tolist(), (fetch / mean).tolist(), (cpu - mean_cpu).tolist(), strict=True)
    return replace(
        run,
        fetch_seconds=run.fetch_seconds * mean / fetch[kinds],
        cpu_seconds=run.cpu_seconds + mean_cpu - float(cpu_seconds.mean()),
        load_cpu_seconds=mean_cpu if run.load_cpu_seconds else 0.0,
        first_fetch_seconds=mean + np.maximum(0.0, run.first_fetch_seconds - fetch[costs.kinds[0]]),
        stretches=tuple(Stretch(*each) for each in parts if each[0]),
    )
