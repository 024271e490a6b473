"""The pause in a script: whether tuning would pay, the ranks' agreement, and the tuning."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from speedtune._compat.dataloader import Loader, without_subclass
from speedtune.common.cache import cache_path, read_cached, write_cached
from speedtune.distributed.messaging import RankChannel, TuningEnded, has_peers, own_rank
from speedtune.errors import Unmeasurable
from speedtune.loading.build import is_stream, order_name
from speedtune.machine.environment import ENVIRONMENT, Environment
from speedtune.measure.step.runner import ObservedStep
from speedtune.notices import Notice
from speedtune.records.results import Outcome
from speedtune.script.timings import Window

_WAITING = 0.05  # A loader that takes less of the time than this is fast enough.
_WORTH_SECONDS = 3.0  # About the least that tuning costs.
_LEAST_BUDGET = 10.0
KEPT_EARLIER = "nothing beat these settings in an earlier run"


@dataclass(frozen=True)
class Options:
    budget: float = 30
    cache: bool = True
    storage: str | None = None
    verbose: bool = True
    environment: Environment = field(default_factory=ENVIRONMENT.get)


@dataclass(frozen=True)
class EarlierRun:
    kept: bool = False  # Whether nothing beat the script's own settings.
    budget: float = 0.0
    wait_seconds: float = 0.0


@dataclass
class Memo:
    """What an earlier run did with this loader. Keeping its settings then needs no new checks."""

    kind: str
    options: Options

    @cached_property
    def _path(self) -> Path:
        machine, options = self.options.environment.fingerprint(), self.options
        return cache_path("loader", [self.kind, machine, options.budget, options.storage])

    def read(self) -> EarlierRun | None:
        return read_cached(self._path, EarlierRun) if self.options.cache else None

    def write(self, run: EarlierRun) -> None:
        if self.options.cache and not own_rank():
            write_cached(self._path, run)


def is_waiting(seen: Window) -> bool:
    return seen.wait_seconds >= _WAITING * seen.seconds


def budget_for(seen: Window, depth: int, at_stake: float, memo: Memo) -> float | str:
    """The seconds to tune for, or why not to. `at_stake` is the waiting that is sure to come."""
    wait, seconds = seen.wait_seconds, seen.batches * seen.seconds
    # At first, workers only hand out what they banked during the first step.
    # And with gradient accumulation, a device gets its longest step only after several others.
    least = 8 if seen.step.queued_seconds else 4
    if (seen.batches < max(least, depth) or seconds < 0.2) and seconds < 5:
        return "it gave too few batches to judge"
    earlier = memo.read() or EarlierRun()
    if earlier.kept and wait < 2 * earlier.wait_seconds + _WAITING * seen.step.seconds:
        return KEPT_EARLIER
    if not is_waiting(seen):
        return f"it is fast enough: {wait / seen.seconds:.0%} of the time is waiting"
    if earlier.budget and not earlier.kept:
        return earlier.budget
    if at_stake < _WORTH_SECONDS:
        return "it is too short to repay tuning"
    return min(memo.options.budget, max(_LEAST_BUDGET, round(at_stake / 2)))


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


@dataclass
class _First:
    """The part of a sampler's epoch that a script takes before it breaks off."""

    sampler: Any
    count: int

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.sampler, self.count)

    def __len__(self) -> int:
        return self.count


def tune(
    loader: Loader, batches: int | None, vote: Vote, options: Options, device: torch.device
) -> tuple[Outcome, list[Notice], bool]:
    """The result, its warnings, and whether it may be reused.

    `batches` is the length of an epoch, if the script cuts them short.
    """
    from speedtune.tuning.request import parse
    from speedtune.tuning.session import Session  # Only now, for Optuna's import time.

    cut: dict[str, Any] = {} if is_stream(loader) else {"in_order": True}  # As it will be loaded.
    if batches and not is_stream(loader):
        cut[order_name(loader)] = _First(getattr(loader, order_name(loader)), batches)
    given = {"cache": options.cache, "storage": options.storage, "device": device}
    arguments = {**given, "step": vote.step, "budget": vote.budget}
    request = parse(without_subclass(loader, **cut), arguments, options.environment)
    session = Session(request, False)
    return *session.run(), session.lasting
