"""The pause in a script: whether tuning would pay, the ranks' agreement, and the tuning."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from speedtune._compat.dataloader import Loader, without_subclass
from speedtune.common.ranks import has_peers
from speedtune.distributed.messaging import RankChannel, TuningEnded
from speedtune.engine.epochs.start import is_run_by_torchdata
from speedtune.errors import Unmeasurable
from speedtune.loading.build import is_stream, order_name, usable
from speedtune.measure.step.runner import ObservedStep
from speedtune.records.results import Conclusion, Outcome
from speedtune.script.memo import EarlierRun
from speedtune.script.options import Options
from speedtune.script.timings import Window
from speedtune.settings import IN_LOADER, IN_PICK, Settings

if TYPE_CHECKING:
    from speedtune.tuning.request import Request

_WAITING = 0.05  # A loader that takes less of the time than this is fast enough.
_WORTH_SECONDS = 3.0  # About the least that tuning costs.
_LEAST_BUDGET = 10.0  # On two CPUs.
# Each further CPU calls for a worker, and about seven trials start and end it, at 50 ms a time.
_BUDGET_FOR_A_CPU = 0.35
KEPT_EARLIER = "nothing beat these settings in an earlier run"
TOO_FEW = "it gave too few batches to judge"
TOO_SHORT = "it is too short to repay tuning"


def is_waiting(seen: Window) -> bool:
    return seen.wait_seconds >= _WAITING * seen.seconds


def budget_for(
    seen: Window, depth: int, at_stake: float, earlier: EarlierRun, options: Options
) -> float | str:
    """The seconds to tune for, or why not to. `at_stake` is the waiting that is sure to come."""
    wait, seconds = seen.wait_seconds, seen.batches * seen.seconds
    # At first, workers only hand out what they banked during the first step.
    # And with gradient accumulation, a device gets its longest step only after several others.
    least = 8 if seen.step.queued_seconds else 4
    if (seen.batches < max(least, depth) or seconds < 0.2) and seconds < 5:
        return TOO_FEW
    has_won = earlier.kept or earlier.pick
    if has_won and wait < 2 * earlier.wait_seconds + _WAITING * seen.step.seconds:
        return KEPT_EARLIER
    if not is_waiting(seen):
        return f"it is fast enough: {wait / seen.seconds:.0%} of the time is waiting"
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
    channel, agreed = RankChannel(name, 3) if has_peers() else None, None
    with suppress(TuningEnded, Unmeasurable):
        votes = channel.gather(own) if channel else [own]
        budget = 0.0 if any(vote.veto for vote in votes) else max(vote.budget for vote in votes)
        agreed = Vote(budget, min((vote.step for vote in votes), key=lambda step: step.seconds))
    return channel.settle(agreed)[1] if channel else agreed


def from_each_rank(name: str, own: Any) -> list[Any] | None:
    """None, on every rank, if they did not all come."""
    channel, values = RankChannel(name, 15), None  # Checks of their data come before this.
    with suppress(TuningEnded, Unmeasurable):
        values = channel.gather(own)
    agreed: list[Any] | None = channel.settle(values)[1]
    return agreed


@dataclass
class _First:
    """The part of a sampler's epoch that a script takes before it breaks off."""

    sampler: Any
    count: int

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.sampler, self.count)

    def __len__(self) -> int:
        return self.count


def request_for(
    loader: Loader, batches: int | None, options: Options, arguments: dict[str, Any]
) -> "Request":
    """`batches` is the length of an epoch, if the script cuts them short."""
    from speedtune.tuning.request import parse

    cut: dict[str, Any] = {} if is_stream(loader) else {"in_order": True}  # As it will be loaded.
    if batches and not is_stream(loader):
        cut[order_name(loader)] = _First(getattr(loader, order_name(loader)), batches)
    names = ("cache", "storage", "epochs", "reproducible")
    arguments = {name: getattr(options, name) for name in names} | arguments
    request = parse(without_subclass(loader, **cut), arguments, options.environment)
    return replace(request, is_corrected=not is_run_by_torchdata(loader))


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


def as_pick(settings: Settings) -> dict[str, Any]:
    shown = (name for name in IN_PICK if name in IN_LOADER or name in settings.non_defaults())
    return {name: getattr(settings, name) for name in shown}
