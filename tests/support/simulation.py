"""The whole of `tune` with the times of a simulated machine, whatever the host is doing.

`simulate` runs the checks and no real trial. `rehearse` also runs each setting once.
"""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

import torch
from helpers import LIMITS, NoNeighbours, using
from simulator import SimulatedBench, World
from torch.utils.data import DataLoader

import speedtune
from speedtune.machine.environment import Environment
from speedtune.tuning.function_workload import FunctionWorkload
from speedtune.tuning.loader_workload import LoaderWorkload
from speedtune.tuning.request import parse
from speedtune.tuning.session import Session

WORLD = World(2, 2000, wait=0.004, step=0.001)
IN_MEMORY = World(2, 2000, cpu=1e-6)  # No worker helps.
STEP_BOUND = World(2, 2000, cpu=1e-6, step_overhead=0.01)  # A larger batch is faster.
MACHINE = {"cpu": "Example CPU", "cpus": 2}
ROWS = [[1]] * 2000


def simulate(dataset=ROWS, bench=None, machine=MACHINE, **arguments):
    bench = bench or SimulatedBench(WORLD, 0, LIMITS)

    class SimulatedWorkload(LoaderWorkload):
        def prepare(self, *given):
            return bench, super().prepare(*given)[1]

    environment = Environment(bench.clock, lambda: bench.limits, lambda: machine)
    size = {} if isinstance(dataset, DataLoader) else {"batch_size": 16}
    session = Session(parse(dataset, size | arguments, environment), verbose=False)
    session.workload = SimulatedWorkload(session.request, session._stack)
    return session.run()[0]


class Stalls(SimulatedBench):
    """The first repeat of a setting with workers is slow, and takes most of the budget."""

    def __init__(self, world, stall_seconds, in_long_run=False):
        super().__init__(world, 0)
        self.in_long_run = in_long_run
        self.calm, self.stall_seconds, self.seen = world, stall_seconds, []

    def run(self, settings, seconds, rate, limit):
        repeats = self.seen.count(settings) == 1 and (seconds > 1) == self.in_long_run
        stalled = settings.num_workers and repeats
        self.seen += [settings] * (seconds <= 1)
        self.world = replace(self.calm, wait=self.calm.wait * (5 if stalled else 1))
        lost = min(limit, self.stall_seconds) if stalled else 0
        self.now += lost
        return super().run(settings, seconds, rate, limit - lost)


class Rehearsal:
    """Runs each setting once, briefly, on the `real` bench, and reports simulated times for it."""

    _REAL_SECONDS = 0.02
    _RUN_TIMES = (
        *("fetch_seconds", "consume_seconds", "cpu_seconds", "first_fetch_seconds"),
        *("overhead_seconds", "samples_read", "slow_seconds", "stretches"),
    )
    _PROBE_TIMES = ("load_cpu_seconds", "step_seconds", "step_cpu_seconds", "seconds")

    def __init__(self, real, simulated):
        self._real, self._simulated, self._runs = real, simulated, {}
        self.limits = real.limits
        self.traits = replace(
            real.traits,
            worker_start_seconds=simulated.traits.worker_start_seconds,
            first_read_seconds=simulated.traits.first_read_seconds,
            warms_up=False,
        )

    def _like(self, run):
        """The settings of `run` as the simulator takes them, which is always with a batch size."""
        return run.settings.but(batch_size=max(1, round(run.samples_per_batch)))

    def probe(self, batching, seconds, limit):
        real = self._real.probe(batching, self._REAL_SECONDS, limit)
        self.traits = replace(self.traits, epoch_samples=self._real.traits.epoch_samples)
        simulated = self._simulated.probe(self._like(real.run), seconds, limit)
        run = _with_fields(real.run, simulated.run, self._RUN_TIMES)
        run = replace(run, load_cpu_seconds=simulated.load_cpu_seconds)
        probe = replace(_with_fields(real, simulated, self._PROBE_TIMES), run=run)
        if real.pinned_step_seconds is None:
            return probe
        pinned = simulated.ceiling_seconds(batching.but(pin_memory=True))
        return replace(probe, pinned_step_seconds=pinned)

    def run(self, settings, seconds, rate, limit):
        # Ranks step together, so none may skip a run that another has to try again.
        if settings not in self._runs or torch.distributed.is_initialized():
            self._runs[settings] = self._real.run(settings, self._REAL_SECONDS, rate, limit)
        real = self._runs[settings]
        simulated = self._simulated.run(self._like(real), seconds, rate, limit)
        return _with_fields(real, simulated, (*self._RUN_TIMES, "load_cpu_seconds"))


def _with_fields(record, source, names):
    return replace(record, **{name: getattr(source, name) for name in names})


@contextmanager
def simulated_times(world=WORLD):
    """Inside, every entry point really checks and runs its loader, but sees the times of `world`.

    So errors, hangs and side effects are real, and the winner is the same on any host, however
    busy. In the default world loading waits, and so workers win wherever they are allowed.
    """
    simulated = SimulatedBench(world, 0)

    def rehearsed(prepare):
        def prepare_rehearsal(workload, *given):
            bench, space = prepare(workload, *given)
            return Rehearsal(bench, simulated), space

        return prepare_rehearsal

    with ExitStack() as stack:
        stack.enter_context(using(clock=simulated.clock, neighbours=NoNeighbours))
        for kind in (LoaderWorkload, FunctionWorkload):
            stack.enter_context(mock.patch.object(kind, "prepare", rehearsed(kind.prepare)))
        yield


def rehearse(dataset, *batch_size, world=WORLD, budget=20, limits=lambda **_: LIMITS, **arguments):
    """`speedtune.tune` with `simulated_times`. The budget only limits how long a hang may last."""
    with simulated_times(world), using(limits=limits):
        return speedtune.tune(dataset, *batch_size, budget=budget, **{"verbose": False} | arguments)
