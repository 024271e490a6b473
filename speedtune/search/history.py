"""What the trials so far have shown, and what follows from it."""

import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from speedtune.machine.limits import Limits
from speedtune.records.budget import Budget
from speedtune.records.measurements import Probe, Run, Traits, TrialFailed
from speedtune.search.model.correction import Forecast
from speedtune.search.model.pipeline import Pipeline
from speedtune.search.model.resources import DESCRIPTORS, Need, needs
from speedtune.search.space import Space
from speedtune.settings import Settings

_FEWEST_SLOW_SAMPLES = 3


def speaks_for(failed: Settings, failure: TrialFailed, settings: Settings) -> bool:
    """Whether `settings` would fail as `failed` did."""
    larger = (settings.batch_size or 1) >= (failed.batch_size or 1)
    if failure.fault == "batch":
        as_much = larger and settings.sampling == failed.sampling
    elif failure.fault == "pinning":
        as_much = settings.pin_memory
    elif failure.fault == "cache":
        as_much = settings.sample_cache
    elif failure.fault == "queue":
        as_much = larger and settings.queue_depth >= failed.queue_depth
        as_much = as_much and settings.reuse_buffers <= failed.reuse_buffers
    elif failure.fault == "any workers":
        as_much = settings.num_workers > 0
    elif failure.fault == "time" and settings.native_threads and not failed.native_threads:
        as_much = False
    else:
        is_parallel = failed.num_workers > 0 or failed.fetch_threads > 1
        more_threads = settings.fetch_threads >= failed.fetch_threads
        more_workers = settings.num_workers >= failed.num_workers
        as_much = is_parallel and larger and more_threads and more_workers
    return as_much or settings == failed


@dataclass(frozen=True)
class History:
    """It never changes: each trial makes a new one, with the model fitted again."""

    space: Space
    limits: Limits
    traits: Traits
    budget: Budget
    probes: Mapping[Settings, Probe] = field(default_factory=dict)
    runs: tuple[Run, ...] = ()
    failures: Mapping[Settings, TrialFailed] = field(default_factory=dict)
    retried: Mapping[Settings, str] = field(default_factory=dict)  # With the first try's error.
    # How much longer than predicted each setting's last trial took.
    overruns: Mapping[Settings, float] = field(default_factory=dict)

    @cached_property
    def pipeline(self) -> Pipeline:
        return Pipeline(self.probes, self.runs, self.traits, self.limits)

    @cached_property
    def forecast(self) -> Forecast:
        return Forecast(self.pipeline)

    def window_for(self, settings: Settings) -> float:
        """New workers are slow at first, so they get longer."""
        return self.budget.window * (1.5 if settings.num_workers else 1)

    def seconds_for(self, settings: Settings) -> float:
        """How long a trial should take."""
        alike = [
            by
            for each, by in self.overruns.items()
            if bool(each.num_workers) == bool(settings.num_workers)
        ]
        overrun = self.overruns.get(settings) or statistics.median(alike or [1 + 3 * self.crowding])
        return overrun * self.pipeline.trial_seconds(settings, self.window_for(settings))

    @property
    def all_runs(self) -> list[Run]:
        """With those of the probes."""
        return [*self.runs, *(probe.run for probe in self.probes.values())]

    @property
    def crowding(self) -> float:
        """The most that other jobs took from any run."""
        return max((run.crowding for run in self.all_runs), default=0.0)

    def with_run(self, run: Run, seconds: float) -> "History":
        """`seconds` is what its trial took."""
        after = replace(self, runs=(*self.runs, run))
        settings = run.settings
        predicted = after.pipeline.trial_seconds(settings, self.window_for(settings))
        overruns = {
            **self.overruns,
            settings: min(max(1.0, seconds / predicted), 5.0 if run.crowding else 2.0),
        }
        return replace(after, overruns=overruns)

    @property
    def most_workers(self) -> int:
        """Of any run so far."""
        return max((run.settings.num_workers for run in self.runs), default=0)

    def runs_of(self, settings: Settings) -> list[Run]:
        return [run for run in self.runs if run.settings == settings]

    def needs(self, settings: Settings) -> list[Need]:
        worker_bytes = max((run.worker_memory_bytes for run in self.runs), default=0)
        probe = self.probes[settings.batching]
        always_reuses = all(self.space["reuse_buffers"])
        return needs(settings, probe, self.traits, worker_bytes, always_reuses)

    def unmet(self, settings: Settings) -> Need | None:
        """The first limit of the machine that `settings` would pass.

        Descriptors run out only in the worst case, so the user's own settings get their trial.
        """
        excused = DESCRIPTORS if settings == self.space.baseline else None
        found = (need for need in self.needs(settings) if need.resource != excused)
        return next((need for need in found if not need.met(self.limits)), None)

    def ruled_out(self, settings: Settings) -> bool:
        """Whether `settings` ask for as much as a trial that failed."""
        return any(speaks_for(*each, settings) for each in self.failures.items())

    def is_viable(self, settings: Settings) -> bool:
        """Whether nothing but a lack of time speaks against `settings`."""
        if settings.batching not in self.probes or self.unmet(settings):
            return False
        return settings not in self.failures or self.failures[settings].fault == "time"

    def _useful_workers(self, batching: Settings) -> float:
        """Beside other jobs, workers beyond those that fill the cores gain only at their cost."""
        probe = self.probes[batching]
        if not self.crowding:
            return math.inf
        load = self.pipeline.load_seconds(batching)
        return max(1, round(self.limits.cpus * load / max(probe.load_cpu_seconds, 1e-9)))

    def crowds_others(self, settings: Settings) -> bool:
        """Whether `settings` have more workers than are useful, and are not the user's own.

        They may have had their trial before other jobs were noticed.
        """
        most = self.space.fewest_workers(self._useful_workers(settings.batching)) or math.inf
        return settings.num_workers > most and settings != self.space.baseline

    @property
    def worker_runs(self) -> list[Run]:
        """The runs with workers, except those that crowd others."""
        runs = (run for run in self.runs if run.settings.num_workers)
        return [run for run in runs if not self.crowds_others(run.settings)]

    def ladders(self) -> Iterator[list[Settings]]:
        """The probed part of the space, up to the first count with a worker for each batch."""
        samples = self.traits.epoch_samples or math.inf
        for batching in filter(self.probes.__contains__, self.space.batchings):
            batches = samples / self.probes[batching].run.samples_per_batch
            enough = min(batches, self._useful_workers(batching))
            most = self.space.fewest_workers(enough) or math.inf
            yield from (
                each for each in self.space.ladders(batching) if each[0].num_workers <= most
            )

    def without_lone_stalls(self) -> "History":
        """One or two slow samples in a whole study may be pauses of the machine."""
        if (
            not 0
            < sum(len(run.reading.slow_seconds) for run in self.all_runs)
            < _FEWEST_SLOW_SAMPLES
        ):
            return self

        def calm(run: Run) -> Run:
            first = run.first_epoch and calm(run.first_epoch)
            return replace(run, slow_seconds=run.slow_seconds[:0], first_epoch=first)

        probes = {key: replace(probe, run=calm(probe.run)) for key, probe in self.probes.items()}
        return replace(self, probes=probes, runs=tuple(map(calm, self.runs)))

    def with_refined_probe(self, batching: Settings) -> "History":
        """With the median of the later runs without workers in place of the one short probe."""
        if not (runs := [run for run in self.runs_of(batching) if run.load_cpu_seconds]):
            return self
        run = sorted(runs, key=lambda run: run.fetch_seconds.mean())[(len(runs) - 1) // 2]
        probe = self.probes[batching]  # The run's own slow samples are counted already.
        run = replace(run, slow_seconds=probe.run.slow_seconds, samples_read=probe.run.samples_read)
        probe = replace(probe, run=run, load_cpu_seconds=run.load_cpu_seconds)
        return replace(self, probes={**self.probes, batching: probe})
