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
# Workers are added until loading could take this much longer without a wait. They are given back
# down to the second figure, if that frees many.
_HEADROOM, _SPARE_HEADROOM = 1.5, 1.6
_LEAST_GROWTH = 1.4  # A few more workers are not worth replacing all of them.
_LEAST_FREED = 3
_UNEVEN = 0.4  # With more even batches and steps, the usual queue is long enough.
_MOST_PREFETCH = 32
_FIRST_WORKERS = 32  # The most that a first trial has, unless there are more CPUs.
_PAGED_BYTES_PER_SECOND = 8e9  # To a device.
_FRESH_BYTES_PER_SECOND = 3e9  # Into new shared memory.
_RECEIVE_SECONDS = 2e-4  # For each tensor from a worker.
_SETTLED_BATCHES = 48  # Before anything is given back.


class Change(str, enum.Enum):
    INDEXING = "indexing whole batches"
    FUSING = "fused image transforms"
    THREADS = "one native thread in each worker"
    MORE_WORKERS = "more workers"
    BUFFERS = "reused buffers"
    PREFETCH = "a longer queue"
    PINNING = "pinning"
    KEEPING = "kept workers"
    OWN = "the script's own settings"
    FEWER_WORKERS = "fewer workers"


class Proposal(NamedTuple):
    change: Change
    settings: Settings
    gain: float  # The share of the time that it is expected to save.


class Limits(NamedTuple):
    """What trials have shown of the number of workers."""

    too_many: float = math.inf  # So many have lost one.
    enough: float = math.inf  # More than these only wait for each other.


def proposals(
    model: Model, own: Settings, own_seen: Model | None, limits: Limits
) -> Iterator[Proposal]:
    """`own_seen` is the latest look at the script's `own` settings."""
    seen = model.seen
    settings, waiting = seen.settings, seen.waiting_share
    has_workers = settings.num_workers > 0
    # On cores that are all busy, cheaper loading also makes the step faster.
    at_stake = max(waiting, seen.load_cpu / seen.cpu / 2 if model.is_saturated else 0.0)

    has_other_count = settings.num_workers != own.num_workers
    if own_seen and has_other_count and _may_slow_the_step(model, own_seen):
        yield Proposal(Change.OWN, own, 1 - own_seen.pace / model.pace)
    may_start_again = seen.epoch_period is not None or not model.machine.forks
    if may_start_again and not settings.keep_workers and model.with_keeping(settings).keep_workers:
        yield keeping(settings)
    if not settings.batch_indexing and at_stake >= WAITING:
        yield Proposal(Change.INDEXING, settings.but(batch_indexing=True), at_stake)
    if seen.has_images and not settings.fuse_transforms and at_stake >= WAITING:
        fused = settings.but(fuse_transforms=True, reuse_buffers=has_workers)
        yield Proposal(Change.FUSING, fused, at_stake / 2)
    if has_workers and _uses_threads(model) and not settings.native_threads and at_stake >= WAITING:
        yield Proposal(Change.THREADS, settings.but(native_threads=1), at_stake / 2)
    yield from _more_workers(model, limits)
    if has_workers and not settings.reuse_buffers and at_stake >= WAITING:
        yield Proposal(Change.BUFFERS, settings.but(reuse_buffers=True), at_stake / 3)
    yield from _against_stalls(model, limits)
    if has_workers and not settings.pin_memory:
        yield Proposal(Change.PINNING, settings.but(pin_memory=True), 0.1)
    yield from _fewer_workers(model, own, limits)


def keeping(settings: Settings) -> Proposal:
    return Proposal(Change.KEEPING, settings.but(keep_workers=True), WAITING)


def is_worth_pinning(weight: BatchWeight, seen: Window) -> bool:
    """The step copies a pinned batch faster, and a thread receives it in the loop's place."""
    copying = weight.shared_bytes / _PAGED_BYTES_PER_SECOND
    receiving = min(weight.tensors * _RECEIVE_SECONDS, seen.wait.value)
    return copying + receiving > WAITING / 2 * seen.step.value


def is_worth_reusing(weight: BatchWeight, seen: Window) -> bool:
    """A reused buffer spares a worker new memory, and the loop a descriptor for each tensor."""
    is_large = weight.shared_bytes / _FRESH_BYTES_PER_SECOND > WAITING * seen.unhindered_load
    return is_large or weight.tensors * _RECEIVE_SECONDS > 2 * WAITING * seen.step.value


def _uses_threads(model: Model) -> bool:
    """Without workers, a busy step's threads spin on while the next batch is loaded."""
    seen = model.seen
    is_the_steps = model.has_busy_step and not seen.settings.num_workers
    return seen.other_threads > 0.2 * max(seen.load_cpu, seen.load.value) > 0 and not is_the_steps


def _may_slow_the_step(model: Model, own_seen: Model) -> bool:
    """Not where the data itself has become much slower since."""
    has_same_data = model.seen.load.value < 2.5 * own_seen.seen.load.value
    return model.is_saturated and has_same_data and own_seen.pace < (1 - WAITING) * model.pace


def _with_workers(model: Model, count: int) -> Settings:
    """New workers also get what is likely to help, which saves replacing them for it."""
    settings = model.seen.settings.but(num_workers=count)
    if (settings.prefetch_factor or 0) > 2:  # They share a queue of the same length.
        share = math.ceil(model.seen.settings.queue_depth / count)
        settings = settings.but(prefetch_factor=max(2, share))
    if _uses_threads(model) and not model.seen.settings.num_workers:
        settings = settings.but(native_threads=1)
    return model.with_keeping(settings.but(pin_memory=True, reuse_buffers=True))


def _most_workers(model: Model, limits: Limits) -> float:
    """Storage may not bear many readers, so a trial never has far more than there are."""
    most = max(_FIRST_WORKERS, model.machine.cpus, 4 * model.seen.settings.num_workers)
    return min(most, limits.too_many // 2, limits.enough)


def _more_workers(model: Model, limits: Limits) -> Iterator[Proposal]:
    needed, now = model.workers_needed(_HEADROOM), model.seen.settings.num_workers
    count = int(min(max(needed, _LEAST_GROWTH * now), _most_workers(model, limits)))
    if min(needed, count) > now:
        settings = _with_workers(model, count)
        yield Proposal(Change.MORE_WORKERS, settings, model.gain(settings))


def _against_stalls(model: Model, limits: Limits) -> Iterator[Proposal]:
    """Workers that keep up on average can still hold the loop up with one slow batch."""
    seen = model.seen
    settings, gain = seen.settings, seen.stalls / model.pace / 2
    bound = max(seen.load.value / max(1, settings.num_workers), model.cpu_bound)
    if not settings.prefetch_factor or bound > 0.9 * seen.cycle.value:
        return
    if settings.queue_depth >= model.epoch_batches or seen.unevenness < _UNEVEN:
        return
    longer = min(_MOST_PREFETCH, 4 * settings.prefetch_factor)
    count = int(min(2 * settings.num_workers, _most_workers(model, limits)))
    may_add = count > settings.num_workers and not model.is_saturated
    more = [Proposal(Change.MORE_WORKERS, _with_workers(model, count), gain)] * may_add
    # Workers come first where they can hardly catch up, as a long queue delays replacing them.
    if bound > seen.step.value / _HEADROOM:
        yield from more
    if longer > settings.prefetch_factor:
        yield Proposal(Change.PREFETCH, settings.but(prefetch_factor=longer), gain)
    yield from more


def _fewer_workers(model: Model, own: Settings, limits: Limits) -> Iterator[Proposal]:
    """Only those that tuning has added."""
    seen = model.seen
    count = max(own.num_workers, int(min(model.workers_needed(_SPARE_HEADROOM), limits.enough)))
    if seen.load.value < WAITING / 3 * seen.step.value:
        count = own.num_workers
    is_settled = seen.batches >= _SETTLED_BATCHES
    if (seen.settings.prefetch_factor or 0) > (own.prefetch_factor or 2):
        # The slow batches that called for that queue may be rare, and need the workers too.
        is_settled = seen.batches >= 4 * _SETTLED_BATCHES and seen.unevenness < _UNEVEN
    if is_settled and count <= math.floor(0.6 * seen.settings.num_workers) < seen.batches:
        fewer = seen.settings.but(num_workers=count)
        if seen.unevenness < _UNEVEN:
            fewer = fewer.but(prefetch_factor=own.prefetch_factor)
        if count == own.num_workers or seen.settings.num_workers - count >= _LEAST_FREED:
            yield Proposal(Change.FEWER_WORKERS, fewer if count else own, 0.0)
