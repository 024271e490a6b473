"""Runs the study's trials on a bench."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from speedtune.common.garbage import no_full_collection
from speedtune.records.budget import Share
from speedtune.records.measurements import Bench, Run, TrialFailed
from speedtune.records.results import Trial
from speedtune.search.history import History
from speedtune.search.model.intervals import rate_of
from speedtune.search.model.resources import MEMORY
from speedtune.search.study import SearchStudy
from speedtune.settings import Settings

logger = logging.getLogger(__name__)


@dataclass
class TrialRunner:
    bench: Bench
    study: SearchStudy
    history: History
    on_start: Callable[[str], None] = lambda text: None
    on_end: Callable[[Trial], None] = lambda trial: None
    _trials: list[tuple[Trial, Run | None]] = field(default_factory=list)

    @no_full_collection()
    def _measure(self, settings: Settings, phase: str, extra: float) -> Run:
        history = self.history
        budget = self.history.budget
        limit = self.history.budget.left
        if phase == "probe":
            probe = self.bench.probe(settings, budget.window / 2, limit)
            self.history = replace(history, probes={**history.probes, settings: probe})
            return probe.run
        rate = history.pipeline.rate(history.pipeline.predict_run(settings, math.inf), False)
        if phase == "search":  # One that takes far longer than it should is hopeless.
            limit = min(
                limit, 3 * history.seconds_for(settings) + extra + Share.OVERRUN * budget.seconds
            )
        start = budget.elapsed
        run = self.bench.run(settings, history.window_for(settings) + extra, rate, limit)
        self.history = history.with_run(run, budget.elapsed - start - extra)
        return run

    def run(self, phase: str, settings: Settings | None = None, extra: float = 0.0) -> Run | None:
        """One trial of `settings`, or else of those that the sampler picks. None if it fails.

        It runs `extra` seconds longer than usual.
        An error from the dataset may be passing, so each setting has a second try after its first.
        """
        settings, run = self._trial(phase, settings, extra)
        if run:
            return run
        failure = self.history.failures[settings]
        if self._may_try_again(settings, failure):
            logger.debug("Trying %s again after: %s", settings.describe(), failure)
            self._forget_failure(settings)
            retried = {**self.history.retried, settings: str(failure)}
            self.history = replace(self.history, retried=retried)
            return self._trial(phase, settings, 0.0)[1]
        if extra and failure.fault == "time":  # That says nothing of a run of the usual length.
            self._forget_failure(settings)
        return None

    def _may_try_again(self, settings: Settings, failure: TrialFailed) -> bool:
        history = self.history
        is_first_error = failure.fault == "error" and settings not in history.retried
        return is_first_error and history.seconds_for(settings) <= history.budget.left

    def _forget_failure(self, settings: Settings) -> None:
        failures = dict(self.history.failures)
        del failures[settings]
        self.history = replace(self.history, failures=failures)

    def _trial(
        self, phase: str, settings: Settings | None, extra: float
    ) -> tuple[Settings, Run | None]:
        with self.study.ask(settings) as (settings, tell):
            self.on_start(f"{phase}: {settings.describe()}")
            trial = Trial(**settings.values(), number=len(self._trials), phase=phase)
            start = self.history.budget.elapsed
            run = None
            try:
                run = self._measure(settings, phase, extra)
            except TrialFailed as failure:
                bare = TrialFailed(failure.fault, str(failure))  # Without the traceback's frames.
                failures = {**self.history.failures, settings: bare}
                self.history = replace(self.history, failures=failures)
                trial = replace(trial, failure=str(failure))
            self.history = history = replace(self.history, traits=self.bench.traits)
            probe = history.probes.get(settings) if phase == "probe" else None  # It may be older.
            seconds = probe.seconds if probe else history.budget.elapsed - start
            self._trials.append((replace(trial, seconds=seconds), run))
            tell(trial := self._with_figures(*self._trials[-1]))
        history.budget.reserved = 1.5 * self.study.storing_seconds
        self.on_end(trial)
        return settings, run

    def trials(self) -> list[Trial]:
        """Every trial, with slow samples pooled over all of them."""
        return [self._with_figures(*each) for each in self._trials]

    def _with_figures(self, trial: Trial, run: Run | None) -> Trial:
        if not run:
            return trial
        rate = rate_of(self.history.pipeline, [run])
        needs = self.history.needs(run.settings)
        return replace(
            trial,
            samples_per_second=rate.value,
            samples_per_second_interval=rate.interval,
            cold=run.cold,
            estimated=run.estimated,
            memory_bytes=round(sum(need.amount for need in needs if need.resource == MEMORY)),
            gpu_utilization_percent=run.gpu.utilization_percent,
            gpu_memory_bytes=run.gpu.memory_bytes,
        )
