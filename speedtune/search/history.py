"""What the trials so far have shown, and what follows from it."""

import math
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
        return self.pipeline.trial_seconds(settings, self.window_for(settings))

    @property
    def most_workers(self) -> int:
        """Of any run so far."""
        return max((run.settings.num_workers for run in self.runs), default=0)

    def runs_of(self, settings: Settings) -> list[Run]:
        return [run for run in self.runs if run.settings == settings]

    def needs(self, settings: Settings) -> list[Need]:
        worker_bytes = max((run.worker_memory_bytes for run in self.runs), default=0)
        return needs(settings, self.probes[settings.batching], self.traits, worker_bytes)

    def unmet(self, settings: Settings) -> Need | None:
        """The first limit of the machine that `settings` would pass.

        Descriptors run out only in the worst case, so the user's own settings get their trial.
        """
        excused = DESCRIPTORS if settings == self.space.baseline else None
        found = (need for need in self.needs(settings) if need.resource != excused)
        return next((need for need in found if not need.met(self.limits)), None)

    def ruled_out(self, settings: Settings) -> bool:
        """Whether `settings` ask for as much as a trial that failed."""
        for failed, failure in self.failures.items():
            larger = (settings.batch_size or 1) >= (failed.batch_size or 1)
            if failure.fault == "batch":
                as_much = larger and settings.sampling == failed.sampling
            elif failure.fault == "pinning":
                as_much = settings.pin_memory
            elif failure.fault == "queue":
                as_much = larger and settings.queue_depth >= failed.queue_depth
            else:
                as_much = settings.num_workers >= failed.num_workers > 0
            if as_much or settings == failed:
                return True
        return False

    def is_viable(self, settings: Settings) -> bool:
        """Whether nothing but a lack of time speaks against `settings`."""
        if settings.batching not in self.probes or self.unmet(settings):
            return False
        return settings not in self.failures or self.failures[settings].fault == "time"

    def ladders(self) -> Iterator[list[Settings]]:
        """The probed part of the space, less the workers that would get no batch."""
        samples, fewest = self.traits.epoch_samples or math.inf, min(self.space["num_workers"])
        for batching in filter(self.probes.__contains__, self.space.batchings):
            most = max(fewest, 1, samples / self.probes[batching].run.samples_per_batch)
            yield from (
                each for each in self.space.ladders(batching) if each[0].num_workers <= most
            )

    def with_refined_probe(self, batching: Settings) -> "History":
        """With the median of the later runs without workers in place of the one short probe."""
        if not (runs := [run for run in self.runs_of(batching) if run.load_cpu_seconds]):
            return self
        run = sorted(runs, key=lambda run: run.fetch_seconds.mean())[(len(runs) - 1) // 2]
        probe = self.probes[batching]  # The run's own slow samples are counted already.
        run = replace(run, slow_seconds=probe.run.slow_seconds, samples_read=probe.run.samples_read)
        probe = replace(probe, run=run, load_cpu_seconds=run.load_cpu_seconds)
        return replace(self, probes={**self.probes, batching: probe})
