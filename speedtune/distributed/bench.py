"""A study over several ranks. Rank 0 searches; all ranks run each trial, and the slowest counts."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from speedtune.common.garbage import no_full_collection
from speedtune.distributed.synced_step import SyncedStep
from speedtune.errors import SpeedtuneError, Unmeasurable
from speedtune.machine.limits import Limits
from speedtune.notices import Notice
from speedtune.records.measurements import Bench, Probe, Run, Traits, TrialFailed
from speedtune.search.model.pipeline import Pipeline
from speedtune.search.space import Space
from speedtune.settings import Settings

_PACE_HOLDS = 0.97  # The share of the winner's rate that a rank with fewer workers must keep.
_TROUBLES = ("crowding", "flaky_read")
_SIZES = ("batch_bytes", "shared_bytes", "pinned_bytes", "tensors", "seconds")


@dataclass
class Rank:
    """One rank as rank 0 knows it."""

    node: str
    machine: dict[str, Any]
    limits: Limits
    traits: Traits
    space: Space
    warnings: list[Notice]
    probes: dict[Settings, Probe] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)

    def pipeline(self) -> Pipeline:
        return Pipeline(self.probes, self.runs, self.traits, self.limits)


def shared_space(ranks: list[Rank]) -> Space:
    """The settings that every rank may use."""
    first = ranks[0].space
    if any(each.space.baseline.batching != first.baseline.batching for each in ranks):
        raise Unmeasurable("the ranks differ in batch size or sampling. Give all of them the same.")
    opens = [{**each.space.options, "batchings": each.space.batchings} for each in ranks]
    common = {
        name: tuple(value for value in values if all(value in each[name] for each in opens))
        for name, values in opens[0].items()
    }
    if not all(common.values()):
        raise Unmeasurable("no setting is open to every rank. Give all of them the same arguments.")
    counts = common["num_workers"]
    workers = max((n for n in counts if n <= first.baseline.num_workers), default=counts[0])
    return Space(first.baseline.but(num_workers=workers), common.pop("batchings"), common)


@dataclass(frozen=True)
class _Order:
    method: Literal["probe", "run"]
    settings: list[Settings]  # One for each rank.
    arguments: tuple[float, ...]


@no_full_collection()
def _obey(bench: Bench, runner: SyncedStep, order: _Order) -> list[Any]:
    try:
        outcome = getattr(bench, order.method)(
            order.settings[runner.channel.rank], *order.arguments
        )
    except TrialFailed as failure:
        outcome = TrialFailed(failure.fault, str(failure))
    except (SpeedtuneError, Unmeasurable) as error:
        try:
            runner.finish(failed=True)
        finally:
            raise error
    try:
        runner.finish(isinstance(outcome, TrialFailed))
    except TrialFailed as failure:
        outcome = TrialFailed(failure.fault, str(failure))
    return runner.channel.gather(outcome, everywhere=False)


def follow(bench: Bench, runner: SyncedStep) -> None:
    """Runs what rank 0 orders, until that raises TuningEnded."""
    while True:
        _obey(bench, runner, runner.channel.broadcast())


def _each_field(pick: Any, records: list[Any], *names: str) -> dict[str, Any]:
    return {name: pick(getattr(record, name) for record in records) for name in names}


class DistributedBench:
    """Rank 0's `Bench`."""

    def __init__(self, own: Bench, runner: SyncedStep, ranks: list[Rank]) -> None:
        self._own = own
        self._runner = runner
        self.ranks = ranks
        self._probes: dict[Settings, Probe] = {}
        limits = [m.limits for m in ranks]
        traits = [m.traits for m in ranks]
        self.limits = Limits(**_each_field(min, limits, *vars(own.limits)))
        costs = (name for name in vars(own.traits) if name != "epoch_samples")
        self.traits = replace(own.traits, **_each_field(max, traits, *costs))

    def _order(
        self, method: Literal["probe", "run"], settings: list[Settings], *arguments: float
    ) -> list[Any]:
        order = _Order(method, settings, arguments)
        outcomes = _obey(self._own, self._runner, self._runner.channel.broadcast(order))
        failures = [(r, each) for r, each in enumerate(outcomes) if isinstance(each, TrialFailed)]
        if failures:
            rank, failure = min(failures, key=lambda pair: pair[1].fault == "peer")
            raise TrialFailed(failure.fault, f"on rank {rank}, {failure}")
        return outcomes

    def probe(self, batching: Settings, seconds: float, limit: float) -> Probe:
        if batching not in self._probes:
            probes = self._order("probe", [batching] * len(self.ranks), seconds, limit)
            for rank, probe in zip(self.ranks, probes, strict=True):
                rank.probes[batching] = probe
            slowest = max(probes, key=lambda p: p.run.fetch_seconds.mean() + p.step_seconds.mean())
            run = replace(slowest.run, **_each_field(max, [p.run for p in probes], *_TROUBLES))
            sizes = _each_field(max, probes, *_SIZES)
            self._probes[batching] = replace(slowest, run=run, **sizes)
        return self._probes[batching]

    def _rates(
        self, settings: list[Settings], seconds: float, rate: float, limit: float
    ) -> list[float]:
        runs = self._order("run", settings, seconds, rate, limit)
        for rank, run in zip(self.ranks, runs, strict=True):
            rank.runs.append(run)
        return [rank.pipeline().rate(rank.runs[-1]) for rank in self.ranks]

    def run(self, settings: Settings, seconds: float, rate: float, limit: float) -> Run:
        rates = self._rates([settings] * len(self.ranks), seconds, rate, limit)
        runs = [rank.runs[-1] for rank in self.ranks]
        most = _each_field(max, runs, "worker_memory_bytes", *_TROUBLES)
        return replace(runs[rates.index(min(rates))], **most)

    def workers_by_rank(
        self, winner: Settings, rate: float, space: Space, seconds: float, limit: float
    ) -> list[int] | None:
        """Fewer workers for the nodes that need far fewer, if a run shows that the pace holds."""
        needed: dict[str, int] = {}
        for rank in self.ranks:
            model = rank.pipeline()

            def pace(workers: int, model: Pipeline = model) -> float:
                return model.rate(model.predict_run(winner.but(num_workers=workers)))

            enough = min(0.99 * pace(winner.num_workers), 1.15 * rate)
            fewer = (n for n in space["num_workers"] if 0 < n <= winner.num_workers * 2 / 3)
            count = next((n for n in fewer if pace(n) >= enough), winner.num_workers)
            needed[rank.node] = max(count, needed.get(rank.node, 0))
        if len(set(needed.values())) == 1:
            return None
        counts = [needed[rank.node] for rank in self.ranks]
        try:
            trial = [winner.but(num_workers=count) for count in counts]
            rates = self._rates(trial, seconds, rate, limit)
        except TrialFailed:
            return None
        trimmed = (r for r, n in zip(rates, counts, strict=True) if n < winner.num_workers)
        return counts if min(trimmed, default=math.inf) >= _PACE_HOLDS * rate else None
