"""The changes that a window suggests, most promising first."""

import enum
import math
from collections.abc import Iterator
from typing import NamedTuple

from speedtune.live.model import Model
from speedtune.live.windows import Window
from speedtune.records.measurements import BatchWeight
from speedtune.settings import Settings

WAITING = 0.03  # A loop that waits for less of its time has nothing to gain.
_HEADROOM = 1.2  # Workers are added until loading could take this much longer without a wait.
_SPARE_HEADROOM = 1.5  # They are given back down to this, if that frees many.
_MOST_PREFETCH = 16
_PAGED_BYTES_PER_SECOND = 8e9  # To a device.
_RECEIVE_SECONDS = 2e-4  # For each tensor from a worker.
_SETTLED_BATCHES = 48  # Before anything is given back.


class Change(str, enum.Enum):
    INDEXING = "indexing whole batches"
    THREADS = "one native thread in each worker"
    MORE_WORKERS = "more workers"
    BUFFERS = "reused buffers"
    PREFETCH = "a longer queue"
    PINNING = "pinning"
    OWN = "the script's own settings"
    FEWER_WORKERS = "fewer workers"


class Proposal(NamedTuple):
    change: Change
    settings: Settings
    gain: float  # The share of the time that it is expected to save.


def proposals(
    model: Model, own: Settings, own_seen: Model | None, too_many: float
) -> Iterator[Proposal]:
    """`own_seen` is the latest look at the script's `own` settings, and `too_many` a number of
    workers that has lost a trial."""
    seen = model.seen
    settings, waiting = seen.settings, seen.waiting_share
    has_workers = settings.num_workers > 0
    # On cores that are all busy, cheaper loading also makes the step faster.
    at_stake = max(waiting, seen.load_cpu / seen.cpu / 2 if model.is_saturated else 0.0)

    if own_seen and settings != own and _may_slow_the_step(model, own_seen):
        yield Proposal(Change.OWN, own, 1 - own_seen.pace / model.pace)
    if not settings.batch_indexing and at_stake >= WAITING:
        yield Proposal(Change.INDEXING, settings.but(batch_indexing=True), at_stake)
    uses_threads = seen.other_threads > 0.2 * seen.load_cpu > 0
    if uses_threads and not settings.native_threads and at_stake >= WAITING:
        yield Proposal(Change.THREADS, settings.but(native_threads=1), at_stake / 2)
    yield from _more_workers(model, too_many)
    if has_workers and not settings.reuse_buffers and at_stake >= WAITING and _computes(seen):
        yield Proposal(Change.BUFFERS, settings.but(reuse_buffers=True), at_stake / 3)
    yield from _against_stalls(model, too_many)
    if has_workers and not settings.pin_memory:
        yield Proposal(Change.PINNING, settings.but(pin_memory=True), 0.1)
    yield from _fewer_workers(model, own)


def is_worth_pinning(weight: BatchWeight, seen: Window) -> bool:
    """The step copies a pinned batch faster, and a thread receives it in the loop's place."""
    copying = weight.shared_bytes / _PAGED_BYTES_PER_SECOND
    return copying + weight.tensors * _RECEIVE_SECONDS > WAITING / 2 * seen.step.value


def _computes(seen: Window) -> bool:
    """Whether batches cost CPU time, in the workers or to receive."""
    return seen.load_cpu > 0.1 * seen.load.value or seen.wait.value - seen.stalls > 0.0


def _may_slow_the_step(model: Model, own_seen: Model) -> bool:
    """Not where the data itself has become much slower since."""
    has_same_data = model.seen.load.value < 2.5 * own_seen.seen.load.value
    return model.is_saturated and has_same_data and own_seen.pace < (1 - WAITING) * model.pace


def _with_workers(model: Model, count: int) -> Settings:
    return model.with_keeping(model.seen.settings.but(num_workers=count))


def _most_workers(model: Model, too_many: float) -> float:
    """Storage may not bear many readers, so a trial never has far more than there are."""
    return min(max(16, model.machine.cpus, 4 * model.seen.settings.num_workers), too_many // 2)


def _more_workers(model: Model, too_many: float) -> Iterator[Proposal]:
    count = int(min(model.workers_needed(_HEADROOM), _most_workers(model, too_many)))
    if count > model.seen.settings.num_workers:
        settings = _with_workers(model, count)
        yield Proposal(Change.MORE_WORKERS, settings, 1 - model.predict(settings) / model.pace)


def _against_stalls(model: Model, too_many: float) -> Iterator[Proposal]:
    """Workers that keep up on average can still hold the loop up with one slow batch."""
    seen = model.seen
    settings, gain = seen.settings, seen.stalls / model.pace / 2
    bound = max(seen.load.value / max(1, settings.num_workers), model.cpu_bound)
    if not settings.prefetch_factor or bound > 0.9 * seen.cycle.value:
        return
    if settings.queue_depth >= model.epoch_batches:
        return
    if settings.prefetch_factor < _MOST_PREFETCH:
        longer = min(_MOST_PREFETCH, 4 * settings.prefetch_factor)
        yield Proposal(Change.PREFETCH, settings.but(prefetch_factor=longer), gain)
    count = int(min(2 * settings.num_workers, _most_workers(model, too_many)))
    if count > settings.num_workers and not model.is_saturated:
        yield Proposal(Change.MORE_WORKERS, _with_workers(model, count), gain)


def _fewer_workers(model: Model, own: Settings) -> Iterator[Proposal]:
    """Only those that tuning has added."""
    seen = model.seen
    count = max(own.num_workers, model.workers_needed(_SPARE_HEADROOM))
    if seen.load.value < WAITING / 3 * seen.step.value:
        count = own.num_workers
    is_settled = seen.batches >= _SETTLED_BATCHES
    if is_settled and count <= math.floor(0.6 * seen.settings.num_workers) < seen.batches:
        fewer = seen.settings.but(num_workers=count, prefetch_factor=own.prefetch_factor)
        if fewer.num_workers < seen.settings.num_workers:
            yield Proposal(Change.FEWER_WORKERS, fewer if count else own, 0.0)
