"""The whole of `tune` on a simulated machine and its clock. Only the survey reads the dataset."""

from dataclasses import replace

from helpers import LIMITS
from simulator import SimulatedBench, World
from torch.utils.data import DataLoader

from speedtune.machine.environment import Environment
from speedtune.tuning.loader_workload import LoaderWorkload
from speedtune.tuning.request import parse
from speedtune.tuning.session import Session

WORLD = World(2, 2000, wait=0.004, step=0.001)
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
