"""A first look at single samples, in a child: their cost, and what reading them changes."""

import ctypes
import os
import re
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from speedtune._compat.dataloader import Loader
from speedtune.checks.epoch_effects import differing, random_states
from speedtune.checks.side_effects import unflushed_files
from speedtune.common.nested import leaves, sample_length
from speedtune.isolation import descriptors
from speedtune.isolation.read_samples import samples
from speedtune.loading.images.fusing import holds_chain, images_made
from speedtune.machine.neighbours import run_queue_seconds
from speedtune.state.random_state import GLOBAL_NAMES
from speedtune.state.shared_state import find_shared_state
from speedtune.state.watch.state_watch import BRIEF, StateWatch, data_of

FAST_SAMPLE_SECONDS = 1e-4  # Timing samples faster than this one by one would distort them.
_SEGMENTS = 4
_DETAILED = 48  # Samples whose content is looked at.
_COPIED_BY_A_FORK_BYTES = 2**24  # A guess at what running Python and torch writes to.


def _anonymous_bytes(pid: int) -> int:
    """Of all the process's mappings. Of gVisor's kinds of pages, only this one is as on Linux."""
    text = Path(f"/proc/{pid}/smaps").read_bytes()
    return 1024 * sum(map(int, re.findall(rb"^Anonymous: +(\d+)", text, re.MULTILINE)))


def _is_fork_of(pid: int, parent: int) -> bool:
    """The kernel gives a new program random addresses in this file, and a fork keeps them."""
    return Path(f"/proc/{pid}/auxv").read_bytes() == Path(f"/proc/{parent}/auxv").read_bytes()


def _tells_shared_pages() -> bool:
    """gVisor gives 0 for them, though Python's own code is shared, and calls every page private."""
    return getattr(psutil.Process().memory_info(), "shared", None) != 0


def _growth_since_start(process: psutil.Process) -> int:
    """A fork starts with its parent's heap. Which pages of that it has copied doesn't show."""
    own, parent = _anonymous_bytes(process.pid), process.ppid()
    with suppress(OSError):
        if _is_fork_of(process.pid, parent):
            return max(0, own - _anonymous_bytes(parent)) + _COPIED_BY_A_FORK_BYTES
    return own


def private_bytes(process: psutil.Process) -> int:
    """The memory that a process shares with no other: what one more worker adds to the PSS.

    Clean pages of a mapped file don't count, since the kernel can take them back.
    """
    with suppress(OSError, IndexError):
        text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
        return 1024 * int(text.split("Private_Dirty:")[1].split()[0])
    if not _tells_shared_pages():
        with suppress(OSError):
            return _growth_since_start(process)
    try:
        return int(process.memory_full_info().uss)
    except psutil.AccessDenied:
        return int(process.memory_info().rss)


def heap_bytes() -> int:
    """Resident memory that no file backs."""
    if not _tells_shared_pages():
        with suppress(OSError):
            return _anonymous_bytes(os.getpid())
    info = psutil.Process().memory_info()
    return int(info.rss - getattr(info, "shared", 0))


def _release_free_heap() -> None:
    """Otherwise a leak first fills the free heap that the fork inherited, and doesn't show."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


@dataclass
class SampleCosts:
    seconds: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    padding: list[float] = field(default_factory=list)
    moved: set[int] = field(default_factory=set)  # Inherited descriptors that a read went through.
    drawn: set[str] = field(default_factory=set)  # The random generators that advanced.
    drew: bool = False  # Whether one of those is on the dataset.
    wrote: str | None = None  # The user's own state that a read changed, or may have.
    unflushed: str | None = None  # A file of the dataset's with writes in its buffer.
    on_device: bool = False
    has_images: bool = False
    memory_bytes: int = 0
    leak_bytes: float = 0.0  # For each sample, as is the next.
    copy_bytes: float = 0.0

    @property
    def typical_seconds(self) -> float:
        return statistics.median(self.seconds[1:] or self.seconds)


def _padding(sample: Any, length: int) -> float:
    """The share of the sample's longest row that one repeated value takes up at an end."""
    for leaf in leaves(sample):
        if isinstance(leaf, torch.Tensor):
            dense = leaf.layout == torch.strided and leaf.is_cpu and leaf.squeeze().ndim == 1
            leaf = leaf.detach().double().numpy() if dense else None
        count = len(leaf) if isinstance(leaf, list) else getattr(leaf, "size", None)
        if isinstance(leaf, np.ndarray | list) and count == length > 8:
            row = np.squeeze(leaf)
            if row.ndim == 1:
                return max(int(np.argmax(r != r[0])) for r in (row, row[::-1])) / length
    return 0.0


def _timed(source: Iterable[Any]) -> Iterator[tuple[Any, float]]:
    """Each sample, and the seconds that reading it took. A wait for a core doesn't count, or a busy
    moment would make a later read of the same sample look like a hit in a cache."""
    waited_before = run_queue_seconds()
    start = time.perf_counter()
    for sample in source:
        seconds = time.perf_counter() - start
        waited = run_queue_seconds() - waited_before
        yield sample, seconds - waited if waited < seconds else seconds
        waited_before = run_queue_seconds()
        start = time.perf_counter()


def time_samples(
    loader: Loader, keys: Sequence[Any], seconds: float, at_most: float, monitor: Sequence[int]
) -> SampleCosts:
    """Reads for about `seconds`, and starts no read after `at_most`."""
    buffers = find_shared_state(loader).buffers if monitor else {}
    unflushed_files(loader)  # What the caller has left there is not the dataset's.
    _release_free_heap()
    heap_before = heap_bytes()
    seen = SampleCosts()
    process = psutil.Process()
    began = time.perf_counter()
    states = random_states(loader)
    watch = descriptors.Watch(monitor, buffers)
    state = StateWatch(data_of(loader), BRIEF)
    source = _timed(samples(loader, keys))
    images = images_made()

    def read() -> bool:
        for sample, read_time in source:
            seen.seconds.append(read_time)
            if len(seen.lengths) < _DETAILED:
                seen.lengths.append(sample_length(sample))
                seen.padding.append(_padding(sample, seen.lengths[-1]))
                seen.on_device |= any(not getattr(leaf, "is_cpu", True) for leaf in leaves(sample))
                seen.moved |= watch.used()
            return time.perf_counter() - began < at_most
        return False

    more = read()
    marks = [(len(seen.seconds), heap_bytes(), private_bytes(process))]
    while more and len(marks) <= _SEGMENTS:
        end = time.perf_counter() + seconds / _SEGMENTS
        last = marks[-1][0] + len(keys) // 5
        while (more := read()) and time.perf_counter() < end and len(seen.seconds) < last:
            pass
        if more:
            marks.append((len(seen.seconds), heap_bytes(), private_bytes(process)))
    # Where private bytes are told from the parent's heap, the heap just released hides some.
    seen.memory_bytes = max(marks[-1][2], marks[-1][1] - heap_before)
    if len(marks) > _SEGMENTS:
        # A leak shows in every segment; an allocator that warms up grows in some only.
        counts, heap, private = np.diff(marks, axis=0).T
        seen.leak_bytes = max(0.0, float((heap / counts).min()))
        seen.copy_bytes = max(0.0, float((private / counts).min()) - seen.leak_bytes)
    seen.moved |= watch.used()
    seen.has_images = images_made() > images or holds_chain(loader.dataset)
    after = random_states(loader)
    seen.drawn = differing(after, states) | (after.keys() - states.keys())
    seen.drew = bool(seen.drawn - GLOBAL_NAMES)
    written = (each.path for each in state.writes(everything=True) if each.users)
    seen.wrote = state.reached.iterator() or next(written, None)
    seen.unflushed = next(iter(unflushed_files(loader)), None)
    return seen


def read_seconds(loader: Loader, keys: Sequence[Any], seconds: float) -> list[float]:
    """The time of each read, of two at least, for about `seconds`."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    for _, read_time in _timed(samples(loader, keys)):
        times.append(read_time)
        if len(times) >= len(keys) or (len(times) > 1 and time.perf_counter() > end):
            break
    return times
