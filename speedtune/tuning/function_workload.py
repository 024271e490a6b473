"""A loader function as the thing to tune. It has the same methods as LoaderWorkload."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from speedtune.checks.findings import Findings
from speedtune.config import Config
from speedtune.diagnosis.profiler import Profile
from speedtune.errors import UsageError
from speedtune.isolation.guard.guard import Guard
from speedtune.loading import functions
from speedtune.machine.limits import Limits
from speedtune.measure.bench.function_bench import FunctionBench
from speedtune.measure.step.runner import StepRunner
from speedtune.notices import ORDER_DIFFERS, Notice, warning
from speedtune.records.measurements import Bench
from speedtune.records.results import Advice
from speedtune.search.history import History
from speedtune.search.space import Space
from speedtune.settings import Settings
from speedtune.tuning.request import Request
from speedtune.tuning.space_builder import space_of


class FunctionWorkload:
    def __init__(self, request: Request, stack: ExitStack) -> None:
        self.request, self.findings = request, Findings()
        self._stack = stack
        function = getattr(self.request.source, "func", self.request.source)
        self.name: str = getattr(function, "__name__", type(function).__name__)

    def _space(self, cpus: float) -> Space:
        own, size = self.request.baseline, self.request.baseline.batch_size or 0
        sizes = self.request.values("batch_size", (max(1, size // 2), size, 2 * size, 4 * size))
        batchings = tuple(Settings(batch_size=each) for each in sorted(set(sizes)))
        space = space_of(self.request, self.findings, cpus, batchings)
        return space.but(pin_memory=(own.pin_memory,))  # A child can't pin for the caller's device.

    def prepare(
        self, runner: StepRunner, limits: Limits, doing: Callable[[str], None]
    ) -> tuple[Bench, Space]:
        request, space = self.request, self._space(limits.cpus)
        if request.lengths is not None:
            raise UsageError("A loader function forms its own batches. Leave lengths out.")
        counts = space["num_workers"]
        call, neighbours = (request.source, request.others), request.environment.neighbours(limits)
        guard = self._stack.enter_context(Guard())
        bench = FunctionBench(call, min(counts), runner, limits, neighbours, guard)
        doing("looking at the loader")
        several = space.baseline.but(num_workers=min(2, max(counts)))
        self._made = bench.look_inside(several, request.budget)
        for sharding, count in self._made.streams:
            self.findings.limit_stream(sharding, request.baseline.num_workers, count)
        return bench, self._space(limits.cpus)

    def after_probe(self, space: Space) -> Space:
        return space

    def warnings_for(self, winner: Settings) -> list[Notice]:
        kind = None if self.request.is_fixed("num_workers") else self._made.checkpointed
        return [warning("checkpointed-loader", kind=kind)] if kind else []

    def can_keep_workers(self, winner: Settings) -> bool:
        """Another library runs them."""
        return False

    def identity(self) -> None:
        """The data behind a function can't be seen, so its result is never reused."""

    def config(self, settings: Settings, machine: dict[str, Any]) -> Config:
        return Config(**settings.values(), requires=("function",), machine=machine)

    def builder(self, settings: Settings, notes: list[str]) -> Callable[[], Any]:
        return partial(functions.call, self.request.source, settings, self.request.others)

    def notes(self, winner: Settings) -> list[str]:
        readers = {max(1, each.num_workers) for each in (winner, self.request.baseline)}
        differences = [ORDER_DIFFERS] if self._made.streams and len(readers) > 1 else []
        return [
            *differences,
            "The loader was timed from outside, and each trial read from its start.",
        ]

    def look_closer(
        self, history: History, winner: Settings, seconds: float
    ) -> tuple[Profile, list[Advice]]:
        return Profile(), []
