"""The loading half of a trial without workers. A child loads, and hands its batches on."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader

from speedtune._compat.dataloader import (
    Loader,
    copied,
    replace_start,
    start_epoch,
    without_subclass,
)
from speedtune.checks.sample_costs import FAST_SAMPLE_SECONDS
from speedtune.errors import Unmeasurable
from speedtune.isolation.read_samples import raise_if_batch_fails
from speedtune.loading.build import is_stream, settings_of, with_fetching
from speedtune.loading.images.fusing import fused
from speedtune.loading.sample_cache.cache import cache_of
from speedtune.machine.native_threads import NativeThreads
from speedtune.measure.bench.batch_timer import BatchLog, BatchTimer
from speedtune.measure.bench.held_samples import copying_seconds
from speedtune.measure.bench.pinning import how_pinning_shows, unpinned_kind
from speedtune.measure.bench.slow_batches import SampleStride, packed
from speedtune.records.measurements import BatchWeight, Seconds
from speedtune.settings import Settings

_KEPT_BYTES = 48 * 2**20
_KEPT_BATCHES = 200
_TICK_SECONDS = 0.016  # Of the coarsest CPU clock.
_SPIN_SECONDS = 0.2  # A library's threads stay busy for up to this long after their last work.


def trial_loader(
    base: Loader, settings: Settings, plan: list[Any] | None, plain: bool = False
) -> Loader:
    """The user's loader on a plan of ours, so that their sampler and generator stay untouched.

    A `plain` one runs none of their subclass's code.
    """
    is_cached = settings_of(base).sample_cache
    loader = with_fetching(base, settings.but(persistent_workers=False, sample_cache=is_cached))
    attributes: dict[str, Any] = {"timeout": 0, "generator": torch.Generator()}
    attributes["generator"].seed()
    if size := settings.batch_size:
        attributes["batch_size"] = size
    if not is_stream(base):
        attributes["sampler" if base.batch_sampler is None else "batch_sampler"] = plan
    elif size:
        attributes["batch_sampler"] = BatchSampler(base.sampler, size, base.drop_last)
    return (without_subclass if plain else copied)(loader, **attributes)


def _starts_as_usual(loader: Loader) -> bool:
    """Whether a subclass takes its batches from DataLoader's own epoch. It is given none."""
    starts = 0

    def start_empty() -> Iterator[Any]:
        nonlocal starts
        starts += 1
        if starts > 1:
            raise RuntimeError("It starts again without end.")
        return iter(())

    replace_start(loader, start_empty)
    with suppress(Exception):
        next(iter(loader))
    return starts > 0


@dataclass
class Loaded:
    """What the child saw."""

    batches_read: int = 0
    samples_per_batch: float = 0.0
    fetch_seconds: Seconds = field(default_factory=lambda: np.zeros(0))
    cpu_seconds: Seconds = field(default_factory=lambda: np.zeros(0))  # For the same batches.
    queued_seconds: Seconds = field(default_factory=lambda: np.zeros(0))
    other_threads: float = 0.0  # Their CPU time against the loading thread's, if it matters.
    samples_read: int = 0
    slow_seconds: Seconds = field(default_factory=lambda: np.zeros(0))
    stream_samples: int | None = None  # Where a stream was read to its end.
    kept: list[bytes] = field(default_factory=list)
    batch_bytes: int = 0
    shared_bytes: int = 0
    pinned_bytes: int = 0
    tensors: int = 0
    on_device: bool = False
    unpinned: str | None = None
    pinning_shows: str | None = None

    def weigh(self, batch: Any) -> None:
        weight = BatchWeight.of(batch)
        for name, value in weight._asdict().items():
            setattr(self, name, max(getattr(self, name), value))


def load(
    base: Loader, settings: Settings, plan: Any, pace: SampleStride, seconds: float, keep: bool
) -> Loaded:
    """Runs in the child: loads batches for about `seconds`."""
    settings = settings.but(num_workers=0, pin_memory=False)
    if plan and pace.sample_seconds < FAST_SAMPLE_SECONDS and not settings_of(base).sample_cache:
        # Data in memory: a forked child pays for copying each page that it touches first, which
        # the caller would not. An untimed pass takes that cost out.
        seconds /= 2
        plan = plan[: _load(base, settings, plan, pace, seconds, False).batches_read]
    with fused(settings.fuse_transforms):
        return _load(base, settings, plan, pace, seconds, keep)


def load_as_worker(base: Loader, *arguments: Any, limit: int | None) -> Loaded:
    """`load` with the threads that a worker has, where `limit` is its `native_threads`."""
    own, threads = torch.get_num_threads(), NativeThreads()
    torch.set_num_threads(1)
    try:
        threads.limit_to(limit)
        if limit:
            time.sleep(_SPIN_SECONDS)
        return load(base, *arguments)
    finally:
        threads.limit_to(None)
        torch.set_num_threads(own)


def _other_threads_seconds() -> float:
    return time.process_time() - time.thread_time()


def _load(
    base: Loader, settings: Settings, plan: Any, pace: SampleStride, seconds: float, keep: bool
) -> Loaded:
    loader = trial_loader(base, settings, plan, pace.gives_filler)
    log, loaded = BatchLog(1), Loaded()
    has_started = False

    def start_noted() -> Iterator[Any]:
        nonlocal has_started
        has_started = True
        if cache := cache_of(loader.dataset):
            cache.begin_epoch_in_place()
        return start_epoch(loader)

    replace_start(loader, start_noted)
    uninstall = BatchTimer(log, pace).install()
    wall, cpu, spent, kept_bytes = list[float](), list[float](), 0.0, 0
    others_before = _other_threads_seconds()
    try:
        # This thread's CPU time alone: torch's other threads spin while they have no work.
        start, cpu_start, copying = time.perf_counter(), time.thread_time(), copying_seconds(base)
        for batch in loader:
            took, cpu_took = time.perf_counter() - start, time.thread_time() - cpu_start
            ours, copying = copying_seconds(base) - copying, copying_seconds(base)
            wall.append(took - ours)
            cpu.append(max(1e-9, cpu_took - ours))
            if len(wall) <= 8:
                loaded.weigh(batch)
                loaded.unpinned = loaded.unpinned or unpinned_kind(batch)
            if loaded.on_device:
                return Loaded(on_device=True)
            if keep and kept_bytes < _KEPT_BYTES and len(loaded.kept) < _KEPT_BATCHES:
                loaded.kept.append(packed(batch))
                kept_bytes += len(loaded.kept[-1])
            if keep and len(wall) == 1:
                loaded.pinning_shows = how_pinning_shows(batch)
            spent += took
            if (spent >= seconds and len(wall) > is_stream(base)) or len(wall) == log.capacity:
                break
            start, cpu_start = time.perf_counter(), time.thread_time()
        else:
            # The log leaves a process's first read out of its reads.
            read = (
                log.batches["reads"].sum() + 1 if pace.stride > 1 else log.batches["samples"].sum()
            )
            loaded.stream_samples = int(read) if is_stream(base) else None
    except Unmeasurable:
        raise
    except Exception as error:
        raise_if_batch_fails(base, (plan or [])[log.counts[0] :][:1])
        if type(base).__iter__ is DataLoader.__iter__ or is_stream(base):
            raise
        raise Unmeasurable(f"a copy of the {type(base).__name__} failed ({error!r}).") from None
    finally:
        uninstall()
    others = _other_threads_seconds() - others_before
    if others > max(_TICK_SECONDS, 0.1 * spent):
        loaded.other_threads = others / max(_TICK_SECONDS, sum(cpu))
    if not wall:
        raise Unmeasurable("the loader gave no batch when it was read again.")
    as_usual = has_started and log.counts[0]
    if as_usual and type(loader).__iter__ is not type(base).__iter__:
        as_usual = _starts_as_usual(trial_loader(base, settings, plan))
    if not as_usual:
        raise Unmeasurable(
            f"{type(base).__name__} loads in its own way, so it can't be rebuilt with other "
            "settings. Tune a plain DataLoader, then pass the settings to your class."
        )

    count = loaded.batches_read = min(len(wall), log.counts[0])
    rows = log.batches[0, :count]
    steady = slice(1 if count > 2 or (count == 2 and is_stream(base)) else 0, count)
    loaded.samples_per_batch = float(rows["samples"][steady].mean())
    loaded.fetch_seconds = (wall[:count] - rows["slow_seconds"] + rows["skipped_seconds"])[steady]
    loaded.cpu_seconds = (cpu[:count] + rows["skipped_cpu_seconds"])[steady]
    loaded.queued_seconds = log.queued_seconds()[0, steady]
    loaded.samples_read, loaded.slow_seconds = log.slow_samples()
    return loaded
