"""How long a pause in a script may last."""

import pytest
from helpers import using
from simulated_search import space_for, study
from simulator import SimulatedBench, World, epoch_rate

from speedtune.live.windows import Mean, Window
from speedtune.machine.limits import Limits
from speedtune.script.memo import EarlierRun
from speedtune.script.options import Options
from speedtune.script.pause import budget_for
from speedtune.settings import Settings

SURVEY_SECONDS = 1.5


def budget_on(cpus, **options):
    times = {"wait": Mean(0.09), "step": Mean(0.015), "cycle": Mean(0.105)}
    seen = Window(settings=Settings(4), batches=16, script_cpu=0.004, **times)
    with using(limits=lambda **_: Limits(cpus, 2**36)):
        return budget_for(seen, 14.0, EarlierRun(), Options(**options))


def test_the_flag_limits_it_on_any_machine():
    assert [budget_on(2), budget_on(128), budget_on(128, budget=5)] == [10, 30, 5]


@pytest.mark.parametrize("seed", range(3))
def test_it_has_room_to_try_a_worker_for_each_of_many_cores(seed):
    """The costs are those of JPEGs on a machine with an H100."""
    world = World(
        cores=16,
        samples=20_480,
        cpu=3.3e-3,
        first_read_cpu=0.1,
        sample_bytes=6e5,
        step=1e-4,
        step_overhead=0.004,
        accelerator=True,
        fork_seconds=0.02,
        exit_cpu=0.4,
    )
    batching = Settings(batch_size=128, sampling="random")
    own = batching.but(num_workers=4)
    space = space_for(world, own, (batching,), pin_memory=(False, True))
    found, _ = study(SimulatedBench(world, seed), space, budget_on(16) - SURVEY_SECONDS)
    assert epoch_rate(world, found.winner) > 2.5 * epoch_rate(world, own)
