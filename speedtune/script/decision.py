"""The pause in a script: whether tuning would pay, the ranks' agreement, and the tuning."""

import itertools
import json
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from speedtune._compat.dataloader import Loader, without_subclass
from speedtune.common.files import cache_folder, write_atomically
from speedtune.common.identity import hashed
from speedtune.distributed.messaging import RankChannel, TuningEnded, has_peers, own_rank
from speedtune.errors import Unmeasurable, UsageError
from speedtune.loading.build import is_stream
from speedtune.machine.device import device_in_use
from speedtune.machine.fingerprint import fingerprint
from speedtune.measure.step.runner import ObservedStep
from speedtune.script.timings import Window

if TYPE_CHECKING:
    from speedtune.tuning.result import Result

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


@dataclass
class Memo:
    """What an earlier run did with this loader. Keeping its settings then needs no new checks."""

    kind: str
    options: Options

    @property
    def _path(self) -> Any:
        name = hashed([self.kind, fingerprint(), self.options.budget, self.options.storage])
        return cache_folder() / f"script-{name}.json"

    def read(self) -> tuple[bool, float, float] | None:
        with suppress(OSError, ValueError, TypeError):
            if self.options.cache:
                kept, budget, wait = json.loads(self._path.read_bytes())
                return bool(kept), float(budget), float(wait)
        return None

    def write(self, kept: bool, budget: float, wait_seconds: float) -> None:
        with suppress(UsageError):  # A read-only home only costs the next run.
            if self.options.cache and not own_rank():
                write_atomically(self._path, json.dumps([kept, budget, wait_seconds]).encode())


def budget_for(seen: Window, depth: int, at_stake: float, memo: Memo) -> float | str:
    """The seconds to tune for, or why not to. `at_stake` is the waiting that is sure to come."""
    wait, seconds = seen.wait_seconds, seen.batches * seen.seconds
    # At first, workers only hand out what they banked during the first step.
    if (seen.batches < max(4, depth) or seconds < 0.2) and seconds < 5:
        return "it gave too few batches to judge"
    kept, budget, earlier_wait = memo.read() or (False, 0.0, 0.0)
    if kept and wait < 2 * earlier_wait + _WAITING * seen.step.seconds:
        return KEPT_EARLIER
    if wait < _WAITING * seen.seconds:
        return f"it is fast enough: {wait / seen.seconds:.0%} of the time is waiting"
    if budget and not kept:
        return budget
    if at_stake < _WORTH_SECONDS:
        return "it is too short to repay tuning"
    return min(memo.options.budget, max(_LEAST_BUDGET, round(at_stake / 2)))


def agree(
    name: str, budget: float, veto: bool, step: ObservedStep
) -> tuple[float, ObservedStep] | None:
    """Ranks tune together or not at all; None if they did not all come. The shortest of their
    steps is the true one: the others include waiting for the rank that loads slowest."""
    offer: Any = None
    if not has_peers():
        return 0.0 if veto else budget, step
    channel = RankChannel(name, 3)
    with suppress(TuningEnded, Unmeasurable):
        budgets, vetoes, steps = zip(*channel.gather((budget, veto, step)), strict=True)
        offer = 0.0 if any(vetoes) else max(budgets), min(steps, key=lambda each: each.seconds)
    offer = channel.settle(offer)[1]
    return offer and (offer[0], offer[1])


@dataclass
class _First:
    """The part of a sampler's epoch that a script takes before it breaks off."""

    sampler: Any
    count: int

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.sampler, self.count)

    def __len__(self) -> int:
        return self.count


def order_name(loader: Loader) -> str:
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


def tune(
    loader: Loader, batches: int | None, step: ObservedStep, budget: float, options: Options
) -> "Result":
    """`batches` is the length of an epoch, if the script cuts them short."""
    from speedtune.tuning.request import parse
    from speedtune.tuning.result import run_session  # Only now, for Optuna's import time.

    began, cut = time.perf_counter(), {}
    if batches and not is_stream(loader):
        cut = {order_name(loader): _First(getattr(loader, order_name(loader)), batches)}
    device = device_in_use()
    storing = {"cache": options.cache, "storage": options.storage}
    request = parse(
        without_subclass(loader, **cut), {}, step=step, device=device, budget=budget, **storing
    )
    return run_session(request, False, began)
