"""A trial without workers: a child loads, and the caller steps on what it loaded."""

import itertools
import pickle
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from unittest import mock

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
from speedtune.common.nested import leaves
from speedtune.errors import Unmeasurable
from speedtune.loading.build import is_stream, with_fetching
from speedtune.machine.nvml import Reading
from speedtune.measure.bench.batch_timer import BatchLog, BatchTimer
from speedtune.measure.bench.held_samples import copying_seconds
from speedtune.measure.bench.slow_batches import SampleStride, packed
from speedtune.measure.isolation.read_samples import raise_if_batch_fails
from speedtune.measure.step.runner import StepRunner
from speedtune.measure.survey.sample_costs import FAST_SAMPLE_SECONDS
from speedtune.measure.survey.sample_picker import spread
from speedtune.records.measurements import Run, Seconds
from speedtune.settings import Settings

_KEPT_BYTES = 48 * 2**20
_KEPT_BATCHES = 200
_ROUND_BYTES, _ROUND_BATCHES = 256 * 2**20, 32  # Of the copies that are made ready for a device.


def trial_loader(
    base: Loader, settings: Settings, plan: list[Any] | None, plain: bool = False
) -> Loader:
    """The user's loader on a plan of ours, so that their sampler and generator stay untouched.

    A `plain` one runs none of their subclass's code.
    """
    loader = with_fetching(base, settings.but(persistent_workers=False))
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
    starter = mock.Mock(side_effect=[iter(()), RuntimeError])  # Some start again without end.
    replace_start(loader, starter)
    with suppress(Exception):
        next(iter(loader))
    return starter.called


def unpinned_kind(batch: Any) -> str | None:
    """The class of a container in `batch` whose tensors pinning would skip."""
    if hasattr(batch, "pin_memory"):
        return None
    if isinstance(batch, Mapping | list | tuple):
        parts = batch.values() if isinstance(batch, Mapping) else batch
        return next(filter(None, map(unpinned_kind, parts)), None)
    has_tensors = any(isinstance(leaf, torch.Tensor) for leaf in leaves(batch))
    return type(batch).__name__ if has_tensors else None


@dataclass
class Loaded:
    """What the child saw."""

    batches_read: int = 0
    samples_per_batch: float = 0.0
    fetch_seconds: Seconds = field(default_factory=lambda: np.zeros(0))
    cpu_seconds: float = 0.0
    samples_read: int = 0
    slow_seconds: Seconds = field(default_factory=lambda: np.zeros(0))
    stream_samples: int | None = None  # Where a stream was read to its end.
    kept: list[bytes] = field(default_factory=list)
    batch_bytes: int = 0
    shared_bytes: int = 0
    tensors: int = 0
    unpinned: str | None = None

    def weigh(self, batch: Any) -> None:
        parts = list(leaves(batch))
        tensors = [p for p in parts if isinstance(p, torch.Tensor) and p.layout == torch.strided]
        shared = sum(4096 + tensor.nbytes for tensor in tensors)
        piped = sum(p.nbytes for p in parts if isinstance(p, np.ndarray))
        piped += sum(8 * len(p) for p in parts if isinstance(p, list))
        piped += sum(len(p) for p in parts if isinstance(p, str | bytes))
        self.batch_bytes = max(self.batch_bytes, shared + piped)
        self.shared_bytes = max(self.shared_bytes, shared)
        self.tensors = max(self.tensors, len(tensors))


def load(
    base: Loader, settings: Settings, plan: Any, pace: SampleStride, seconds: float, keep: bool
) -> Loaded:
    """Runs in the child: loads batches for about `seconds`."""
    settings = settings.but(num_workers=0, pin_memory=False)
    if plan and pace.sample_seconds < FAST_SAMPLE_SECONDS:
        # Data in memory: a forked child pays for copying each page that it touches first, which
        # the caller would not. An untimed pass takes that cost out.
        seconds /= 2
        plan = plan[: _load(base, settings, plan, pace, seconds, False).batches_read]
    return _load(base, settings, plan, pace, seconds, keep)


def _load(
    base: Loader, settings: Settings, plan: Any, pace: SampleStride, seconds: float, keep: bool
) -> Loaded:
    loader = trial_loader(base, settings, plan, pace.gives_filler)
    log, loaded = BatchLog(1), Loaded()
    starter = mock.Mock(side_effect=partial(start_epoch, loader))
    replace_start(loader, starter)
    uninstall = BatchTimer(log, pace).install()
    wall, cpu, spent, kept_bytes = list[float](), list[float](), 0.0, 0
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
            if keep and kept_bytes < _KEPT_BYTES and len(loaded.kept) < _KEPT_BATCHES:
                loaded.kept.append(packed(batch))
                kept_bytes += len(loaded.kept[-1])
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
    if not wall:
        raise Unmeasurable("the loader gave no batch when it was read again.")
    as_usual = starter.called and log.counts[0]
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
    loaded.cpu_seconds = float((cpu[:count] + rows["skipped_cpu_seconds"])[steady].mean())
    loaded.samples_read, loaded.slow_seconds = log.slow_samples()
    return loaded


@dataclass(frozen=True)
class Stepped:
    seconds: Seconds
    cpu_seconds: float  # For one step.
    gpu: Reading = field(default_factory=Reading)

    def added_to(self, run: Run) -> Run:
        consume, cpu = run.consume_seconds + self.seconds, run.cpu_seconds + self.cpu_seconds
        run = replace(run, consume_seconds=consume, cpu_seconds=cpu, gpu=self.gpu)
        return replace(run, estimated=run.estimated or bool(self.seconds.any()))


def step_on(
    runner: StepRunner,
    kept: list[bytes],
    seconds: float,
    deadline: float,
    most_steps: float,
    load_seconds: float = 0.0,
    pin: bool = False,
) -> Stepped:
    """Times steps on loaded batches, waiting `load_seconds` before each and not counting it.

    The wait lets an accelerator work through its queue, as it does while a real batch loads.
    """
    source = itertools.cycle([kept[at] for at in spread([len(each) for each in kept])])
    # A step may change its batch, so each gets a new copy. An accelerator would work on, unseen,
    # while one is made. So a round of them is made at once, when its queue is empty.
    fitting = min(_ROUND_BATCHES, _ROUND_BYTES // max(map(len, kept)))
    count = max(2, len(kept), fitting) if runner.device.accelerated else 1
    times: list[float] = []
    queued, cpu, over = 0.0, 0.0, False
    batches = list(map(pickle.loads, itertools.islice(source, count)))
    runner.device.synchronize()
    began = time.perf_counter()
    with runner.card.watch() as gpu:
        while not over:
            cpu -= time.process_time()
            for batch in batches:
                time.sleep(load_seconds)
                start = time.perf_counter()
                waited = runner.take(runner.device.pin(batch) if pin else batch)
                now, began = time.perf_counter(), began + waited
                times.append(now - start - waited)
                enough = now - began > seconds and (now - began > 3 * seconds or _settled(times))
                if over := enough or len(times) >= most_steps or now + times[-1] > deadline:
                    break
            start = time.perf_counter()
            runner.device.synchronize()
            queued += time.perf_counter() - start
            cpu += time.process_time()
            batches.clear()
            batches += map(pickle.loads, itertools.islice(source, 0 if over else count))
    return Stepped(np.array(times) + queued / len(times), cpu / len(times), gpu)


def _settled(times: list[float]) -> bool:
    """Whether the mean is known to within 4%."""
    return len(times) > 2 and bool(np.std(times) / np.mean(times) < 0.04 * len(times) ** 0.5)
