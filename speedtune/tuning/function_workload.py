"""A loader function as the subject of a session: its arguments, its space and its config."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from speedtune.diagnosis.profiler import Profile
from speedtune.errors import UsageError
from speedtune.loading import functions
from speedtune.loading.config import Config
from speedtune.machine.limits import Limits
from speedtune.measure.bench.function_bench import FunctionBench
from speedtune.measure.step.runner import StepRunner
from speedtune.measure.survey.worker_checks import Findings
from speedtune.records.measurements import Bench
from speedtune.records.results import Advice
from speedtune.search.runner import Trials
from speedtune.search.space import Space
from speedtune.settings import Settings
from speedtune.tuning.request import Request
from speedtune.tuning.space_builder import safe_workers, space_of


@dataclass
class FunctionWorkload:
    request: Request

    def __post_init__(self) -> None:
        self._findings = Findings()
        self.warnings = self._findings.warnings
        function = getattr(self.request.source, "func", self.request.source)
        self.name: str = getattr(function, "__name__", type(function).__name__)

    def _space(self, cpus: float) -> Space:
        own, size = self.request.baseline, self.request.baseline.batch_size or 0
        sizes = self.request.values("batch_size", (max(1, size // 2), size, 2 * size, 4 * size))
        batchings = tuple(Settings(batch_size=each) for each in sorted(set(sizes)))
        space = space_of(self.request, self._findings, cpus, batchings)
        return space.but(pin_memory=(own.pin_memory,))  # A child can't pin for the caller's device.

    def prepare(
        self, runner: StepRunner, limits: Limits, deadline: float, doing: Callable[[str], None]
    ) -> tuple[Bench, Space]:
        request, space = self.request, self._space(limits.cpus)
        if request.lengths is not None:
            raise UsageError("A loader function forms its own batches. Leave lengths out.")
        bench = FunctionBench(
            request.source, request.others, min(space["num_workers"]), runner, limits
        )
        doing("looking at the loader")
        several = space.baseline.but(num_workers=min(2, max(space["num_workers"])))
        for sharding, drop_last in bench.streams(several, request.budget / 10, deadline):
            self._findings.limit_stream(sharding, request.baseline.num_workers, drop_last)
        return bench, self._space(limits.cpus)

    @property
    def shards(self) -> int | None:
        return self._findings.shards

    def after_probe(self, space: Space) -> Space:
        return space

    def identity(self) -> None:
        """The data behind a function can't be seen, so its result is never reused."""

    def config(self, settings: Settings, machine: dict[str, Any]) -> Config:
        return Config(**settings.values(), requires=("function",), machine=machine)

    def builder(self, settings: Settings) -> Callable[[], Any]:
        return partial(functions.call, self.request.source, settings, self.request.others)

    def safe_workers(self, cpus: float) -> int:
        return safe_workers(self.request, self._findings, cpus)[1]

    def notes(self, winner: Settings) -> list[str]:
        return ["The loader was timed from outside, and each trial read from its start."]

    def look_closer(
        self, trials: Trials, winner: Settings, seconds: float
    ) -> tuple[Profile, list[Advice]]:
        return Profile(), []
