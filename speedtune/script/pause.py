"""Trials outside the loop, for which a script pauses: whether they would pay, and running them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from speedtune._compat.dataloader import Loader
from speedtune.live.windows import Window
from speedtune.loading.build import usable
from speedtune.measure.step.runner import ObservedStep
from speedtune.records.results import Conclusion, Outcome
from speedtune.script.checking import request_for
from speedtune.script.memo import EarlierRun
from speedtune.script.monitor import TOO_FEW, TOO_SHORT
from speedtune.script.options import Options
from speedtune.script.ranks import from_each_rank

_WAITING = 0.05  # A loader that takes less of the time than this is fast enough.
_WORTH_SECONDS = 3.0  # About the least that a pause costs.
_LEAST_BUDGET = 10.0  # On two CPUs.
# Each further CPU calls for a worker, and about seven trials start and end it, at 50 ms a time.
_BUDGET_FOR_A_CPU = 0.35
KEPT_EARLIER = "nothing beat these settings in an earlier run"


def budget_for(seen: Window, at_stake: float, earlier: EarlierRun, options: Options) -> float | str:
    """The seconds to tune for, or why not to. `at_stake` is the waiting that is sure to come."""
    wait, cycle = seen.wait.value, seen.cycle.value
    seconds = seen.batches * cycle
    # At first, workers only hand out what they banked during the first step.
    # And with gradient accumulation, a device gets its longest step only after several others.
    least = max(8 if seen.queued else 4, seen.settings.queue_depth)
    if (seen.batches < least or seconds < 0.2) and seconds < 5:
        return TOO_FEW
    has_won = earlier.kept or earlier.pick
    if has_won and wait < 2 * earlier.wait_seconds + _WAITING * seen.step.value:
        return KEPT_EARLIER
    if wait < _WAITING * cycle:
        return f"it is fast enough: {wait / cycle:.0%} of the time is waiting"
    if earlier.budget and not has_won:
        return earlier.budget
    if at_stake < _WORTH_SECONDS:
        return TOO_SHORT
    more_cpus = max(0.0, options.environment.limits().cpus - 2)
    enough = max(_LEAST_BUDGET + _BUDGET_FOR_A_CPU * more_cpus, at_stake / 2)
    return min(options.budget, round(enough))


@dataclass(frozen=True)
class Vote:
    budget: float  # 0 for no tuning.
    step: ObservedStep
    veto: bool = False


def agree(name: str, own: Vote) -> Vote | None:
    """Ranks tune together or not at all; None if they did not all come. The shortest of their
    steps is the true one: the others include waiting for the rank that loads slowest."""
    votes: list[Vote] | None = from_each_rank(name, own, patience=3)
    if votes is None:
        return None
    budget = 0.0 if any(vote.veto for vote in votes) else max(vote.budget for vote in votes)
    return Vote(budget, min((vote.step for vote in votes), key=lambda step: step.seconds))


class Tuned(NamedTuple):
    outcome: Outcome
    conclusion: Conclusion
    record: dict[str, Any]
    sample_seconds: float


def tune(
    loader: Loader, batches: int | None, vote: Vote, options: Options, device: torch.device
) -> Tuned:
    from speedtune.tuning.result import record_of
    from speedtune.tuning.session import Session  # Only now, for Optuna's import time.

    given = {"step": vote.step, "budget": vote.budget, "device": device}
    session = Session(
        request_for(loader, batches, options, usable(options.choices, loader) | given), False
    )
    result, _ = session.run()
    seconds = getattr(session.workload, "sample_seconds", 0.0)
    return Tuned(result, session.conclusion, record_of(result), seconds)
