"""Runs trials on a bench, and keeps what they showed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from speedtune.records.measurements import Bench, Probe, Run, TrialFailed
from speedtune.records.results import Trial
from speedtune.search.model.correction import Forecast
from speedtune.search.model.intervals import rate_of
from speedtune.search.model.pipeline import Pipeline
from speedtune.search.model.resources import DESCRIPTORS, MEMORY, Need, needs
from speedtune.search.space import Space
from speedtune.search.study import Journal
from speedtune.settings import Settings


@dataclass
class Trials:
    """The state of a study. `budget` is the whole allowance, which ends at `deadline`."""

    bench: Bench
    space: Space
    journal: Journal
    budget: float
    deadline: float
    on_start: Callable[[str], None] = lambda text: None
    on_end: Callable[[Trial], None] = lambda trial: None
    probes: dict[Settings, Probe] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    failures: dict[Settings, TrialFailed] = field(default_factory=dict)
    unsettled: bool = False  # Whether another study may well find a far better winner.
    _records: list[tuple[Trial, Run | None]] = field(default_factory=list)

    @property
    def window(self) -> float:
        """The seconds that a trial times, unless whole rounds take longer."""
        return window_seconds(self.budget)

    @property
    def seconds_left(self) -> float:
        return self.deadline - self.bench.clock()

    @property
    def spent(self) -> float:
        """The share of the budget that is gone."""
        return 1 - self.seconds_left / self.budget

    @property
    def most_workers(self) -> int:
        """Of any run so far."""
        return max((run.settings.num_workers for run in self.runs), default=0)

    @cached_property
    def pipeline(self) -> Pipeline:
        return Pipeline(self.probes, self.runs, self.bench.traits, self.bench.limits)

    @cached_property
    def forecast(self) -> Forecast:
        return Forecast(self.pipeline)

    def _window_for(self, settings: Settings) -> float:
        """New workers are slow at first, so they get longer."""
        return self.window * (1.5 if settings.num_workers else 1)

    def seconds_for(self, settings: Settings) -> float:
        return self.pipeline.trial_seconds(settings, self._window_for(settings))

    def runs_of(self, settings: Settings) -> list[Run]:
        return [run for run in self.runs if run.settings == settings]

    def probe(self, batching: Settings) -> bool:
        def measure() -> Run:
            self.probes[batching] = self.bench.probe(batching, self.window / 2, self.deadline)
            return self.probes[batching].run

        return self._trial(batching, "probe", measure) is not None

    def run(self, settings: Settings, phase: str) -> Run | None:
        """A search trial that takes far longer than it should is hopeless, and is cut short."""
        rate = self.pipeline.rate(self.pipeline.predict_run(settings, math.inf), False)
        allowed = (
            3 * self.seconds_for(settings) + self.budget / 6 if phase == "search" else math.inf
        )

        def measure() -> Run:
            deadline = min(self.deadline, self.bench.clock() + allowed)
            self.runs.append(self.bench.run(settings, self._window_for(settings), rate, deadline))
            return self.runs[-1]

        return self._trial(settings, phase, measure)

    def _trial(self, settings: Settings, phase: str, measure: Callable[[], Run]) -> Run | None:
        self.on_start(f"{phase}: {settings.describe()}")
        record = Trial(**settings.values(), number=len(self._records), phase=phase)
        with self.journal.trial(settings) as outcome:
            start, run = self.bench.clock(), None
            try:
                run = measure()
            except TrialFailed as failure:
                self.failures[settings] = TrialFailed(failure.fault, str(failure))  # No traceback.
                record = replace(record, failure=str(failure))
            probe = (
                self.probes.get(settings) if phase == "probe" else None
            )  # It may be an earlier one.
            record = replace(record, seconds=probe.seconds if probe else self.bench.clock() - start)
            self._refit()
            if run:
                record = replace(
                    record,
                    samples_per_second=self.pipeline.rate(run),
                    cold=run.cold,
                    estimated=run.estimated,
                    gpu_utilization_percent=run.gpu.utilization_percent,
                    gpu_memory_bytes=run.gpu.memory_bytes,
                )
            outcome.append(record)
        self._records.append((record, run))
        self.on_end(record)
        return run

    def _refit(self) -> None:
        for name in ("pipeline", "forecast"):
            vars(self).pop(name, None)

    def sharpen(self, batching: Settings) -> None:
        """Puts the median of the later runs without workers in place of the one short probe."""
        runs = [run for run in self.runs_of(batching) if run.load_cpu_seconds]
        if runs:
            run = sorted(runs, key=lambda run: run.fetch_seconds.mean())[(len(runs) - 1) // 2]
            probe = self.probes[batching]
            # Its slow samples are counted already.
            run = replace(run, slow_seconds=probe.run.slow_seconds)
            run = replace(run, samples_read=probe.run.samples_read)
            self.probes[batching] = replace(probe, run=run, load_cpu_seconds=run.load_cpu_seconds)
            self._refit()

    def records(self) -> list[Trial]:
        """Every trial, with slow samples pooled over all of them."""
        return [self._completed(record, run) if run else record for record, run in self._records]

    def _completed(self, record: Trial, run: Run) -> Trial:
        rate = rate_of(self.pipeline, [run])
        memory = sum(need.amount for need in self.needs(run.settings) if need.resource == MEMORY)
        return replace(
            record,
            samples_per_second=rate.value,
            samples_per_second_interval=rate.interval,
            memory_bytes=round(memory),
        )

    def needs(self, settings: Settings) -> list[Need]:
        worker_bytes = max((run.worker_memory_bytes for run in self.runs), default=0)
        probe, bench = self.probes[settings.batching], self.bench
        return needs(settings, probe, bench.traits, worker_bytes)

    def unmet(self, settings: Settings) -> Need | None:
        """The first limit of the machine that `settings` would pass.

        Descriptors run out only in the worst case, so the user's own settings get their trial.
        """
        excused = DESCRIPTORS if settings == self.space.baseline else None
        found = (need for need in self.needs(settings) if need.resource != excused)
        return next((need for need in found if not need.met(self.bench.limits)), None)

    def ruled_out(self, settings: Settings) -> bool:
        """Whether `settings` ask for as much as a trial that failed."""
        for failed, failure in self.failures.items():
            larger = (settings.batch_size or 1) >= (failed.batch_size or 1)
            if failure.fault == "batch":
                as_much = larger and settings.sampling == failed.sampling
            elif failure.fault == "queue":
                as_much = larger and settings.queue_depth >= failed.queue_depth
            else:
                as_much = settings.num_workers >= failed.num_workers > 0
            if as_much or settings == failed:
                return True
        return False


def window_seconds(budget: float) -> float:
    return min(max(0.02, budget / 50), 0.6 * max(1.0, budget / 60))
