"""Weighs a run's batches by the share of the epoch that their kind of stretch has."""

from dataclasses import replace

import numpy as np

from speedtune.loading.samplers import Indices
from speedtune.measure.bench.merge_timings import SteadyBatches
from speedtune.measure.survey.order_costs import OrderCosts
from speedtune.records.measurements import Run, Seconds, Stretch


def _by_kind(measured: Seconds, kinds: Indices, looked: Seconds, shares: Seconds) -> Seconds:
    """The mean of each kind. One that the run didn't meet is scaled from the survey's look."""
    counts, looked = np.bincount(kinds, minlength=len(looked)), looked + 1e-7
    means = np.bincount(kinds, measured, len(looked)) / np.maximum(1, counts)
    weights = shares * (counts > 0)
    return np.where(counts > 0, means, looked * (weights @ means) / (weights @ looked))


def _extra_receive(steady: SteadyBatches, kinds: Indices, workers: int, count: int) -> Seconds:
    """A worker that computes is slow to hand its last batch over, so receiving differs too."""
    took = np.zeros(0) if steady.receive_seconds is None else steady.receive_seconds[workers:]
    if not len(took := took[: len(kinds) - workers]):
        return np.zeros(count)
    kinds = kinds[workers : workers + len(took)]
    sums = np.bincount(kinds, took - took.mean(), count)
    return np.asarray(sums / np.maximum(1, np.bincount(kinds, minlength=count)))


def weighed(run: Run, steady: SteadyBatches, costs: OrderCosts, planned: Indices) -> Run:
    """`run` with the epoch's mean costs. `planned` holds the kind of each batch of its trial."""
    shares, cpu_seconds = costs.shares, steady.cpu_seconds
    kinds = planned[steady.numbers.clip(max=len(planned) - 1)]
    receive = _extra_receive(steady, planned, run.settings.num_workers, len(shares))
    fetch = _by_kind(run.fetch_seconds, kinds, costs.seconds, shares)
    cpu = _by_kind(cpu_seconds, kinds, costs.cpu_seconds, shares)
    mean, mean_cpu = float(shares @ fetch), float(shares @ cpu)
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
