"""Where a sample's time goes. It runs in a child, after the last timed window."""

import cProfile
import os
import pstats
import re
import socket
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageFile
from torch.utils.data import default_collate

from speedtune._compat.dataloader import Loader
from speedtune.common.nested import leaves
from speedtune.common.patching import replaced
from speedtune.isolation.read_samples import samples
from speedtune.loading.buffers import packing
from speedtune.loading.buffers.pool import Borrower, Pool, can_reuse_buffers
from speedtune.loading.build import is_stream
from speedtune.loading.fetching import fetches_singly
from speedtune.measure.bench.held_samples import copying_seconds
from speedtune.measure.bench.slow_batches import filler
from speedtune.settings import Settings
from speedtune.state.held import held_by

READING = "reading"
DECODING = "decoding"
COLLATING = "collating"
_TO_FLOAT = ("Normalize", "ToDtype", "ConvertImageDtype")
_END = object()
_OURS = str(Path(__file__).parents[1]) + os.sep


@dataclass
class Profile:
    """Shares of the time that loading a sample takes."""

    parts: dict[str, float] = field(default_factory=dict)
    transfer_seconds: float | None = None  # For each sample, on top of those parts.
    hot_functions: dict[str, float] = field(default_factory=dict)
    uint8_saving: float | None = None  # Where images are turned into floats while they load.

    @property
    def mostly_computes(self) -> bool:
        """These parts read nothing, so any waiting in them is for a core."""
        names = (DECODING, COLLATING, "ToTensor", *_TO_FLOAT)
        return sum(self.parts.get(name, 0.0) for name in names) > 0.5


class _Timers:
    """Charges each timed call for its own time, less that of timed calls within it.

    A charge is negative where the CPU clock of an inner call has jumped by a whole tick. That
    evens out over many calls.
    """

    def __init__(self) -> None:
        self.seconds: dict[str, float] = Counter()  # type: ignore[assignment]
        self._within = [0.0]

    def timed(
        self, name: str, function: Callable[..., Any], clock: Callable[[], float]
    ) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = clock()
            self._within.append(0.0)
            try:
                return function(*args, **kwargs)
            finally:
                took = clock() - start
                self.seconds[name] += took - self._within.pop()
                self._within[-1] += took

        return call


def _is_compose(thing: object) -> bool:
    kind = type(thing)
    return kind.__name__ == "Compose" and kind.__module__.startswith("torchvision")


def _instrument(loader: Loader, timers: _Timers, stack: ExitStack) -> bool:
    """Returns whether the dataset has a torchvision Compose."""
    from_pil = timers.timed("as uint8", Image.Image.tobytes, time.perf_counter)

    def timed(transform: Any) -> Any:
        name = getattr(transform, "__name__", type(transform).__name__)
        call = timers.timed(name, transform, time.perf_counter)

        def to_tensor(image: Any, *others: Any) -> Any:
            if isinstance(image, Image.Image):
                from_pil(image)  # What would be left of ToTensor.
            return call(image, *others)

        return to_tensor if name == "ToTensor" else call

    held = held_by({"dataset": loader.dataset})
    composes = [each.thing for each in held if _is_compose(each.thing)]
    for compose in composes:
        steps = [timed(each) for each in compose.transforms]
        stack.enter_context(replaced(compose, "transforms", steps))
    # CPU time, since a decoder also waits for its file, and that is reading.
    load = timers.timed(DECODING, ImageFile.ImageFile.load, time.thread_time)
    stack.enter_context(replaced(ImageFile.ImageFile, "load", load))
    return bool(composes)


def _is_float_image(sample: Any) -> bool:
    tensors = (leaf for leaf in leaves(sample) if isinstance(leaf, torch.Tensor))
    return any(t.dtype == torch.float32 and t.ndim >= 3 for t in tensors)


def _hottest(source: Iterator[Any], seconds: float) -> dict[str, float]:
    profiler = cProfile.Profile()
    end = time.perf_counter() + seconds
    try:
        with profiler:
            for _ in source:
                if time.perf_counter() > end:
                    break
    except ValueError:  # Another profiler is running.
        return {}
    times: Counter[str] = Counter()
    for (file, line, name), row in pstats.Stats(profiler).stats.items():  # type: ignore
        if not file.startswith(_OURS) and not re.search("perf_counter|_lsprof", name):
            builtin = re.sub(r"^<(built-in )?method |>$|'", "", name)
            times[builtin if file == "~" else f"{name} ({Path(file).name}:{line})"] += row[2]
    total = sum(times.values())
    return {name: own / total for name, own in times.most_common(3) if own > 0.05 * total}


def _transfer_seconds(batch: Any) -> float:
    """Both ends of a worker's queue. The first transfer of a process also starts a server."""
    for each in (torch.zeros(1), batch):
        start = time.perf_counter()
        ForkingPickler.loads(ForkingPickler.dumps(each))
    return time.perf_counter() - start


def _reused_transfer_seconds(batch: Any) -> float:
    """The first transfer makes the buffers, and the second uses them again."""
    near, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with near, far:
        pool = Pool(far)
        borrower = Borrower(near)
        for _ in range(2):
            start = time.perf_counter()
            packing.unpack(borrower, *packing.pack(batch, pool))
    return time.perf_counter() - start


def _batch_costs(loader: Loader, read: list[Any], size: int) -> tuple[Any, float | None]:
    """A batch of `size`, and the time of collating it. The user's function gets only a real one."""
    if len(read) < size and loader.collate_fn is not default_collate:
        return filler(read[0], size), None
    start = time.perf_counter() - copying_seconds(loader)
    batch = loader.collate_fn((read * size)[:size])
    return batch, time.perf_counter() - copying_seconds(loader) - start


def profile(
    loader: Loader, keys: Sequence[Any], size: int, winner: Settings, seconds: float
) -> Profile:
    """The first `size` keys, or samples of a stream, are a batch that training could have."""
    reuses = winner.reuse_buffers and winner.num_workers and can_reuse_buffers()
    timers = _Timers()
    rows = list[dict[str, float]]()
    kept = list[Any]()
    source = samples(loader, keys)
    began = time.perf_counter()
    with ExitStack() as stack:
        composed = _instrument(loader, timers, stack)
        read = timers.timed(READING, next, time.perf_counter)
        while len(rows) < max(200, size) and (sample := read(source, _END)) is not _END:
            rows.append(dict(timers.seconds))
            timers.seconds.clear()
            if len(kept) < size:
                kept.append(sample)
            if time.perf_counter() - began > seconds * (0.85 if composed else 0.45):
                break
    if not rows:
        return Profile()
    # The first read warms up, and rare slow samples are counted elsewhere.
    usual = statistics.median_low(sum(row.values()) for row in rows)
    rows = [row for row in rows[1:] or rows if sum(row.values()) < 8 * usual] or rows
    names = dict.fromkeys([READING, *(name for row in rows for name in row)])
    parts = {name: max(0.0, statistics.fmean(row.get(name, 0.0) for row in rows)) for name in names}
    transfer = None
    floats = _is_float_image(kept[0])  # Collating may change the samples.
    if loader.batch_sampler is not None and (fetches_singly(loader.dataset) or is_stream(loader)):
        batch, collating = _batch_costs(loader, kept, size)
        if collating is not None:
            parts[COLLATING] = collating / size
        send = _reused_transfer_seconds if reuses else _transfer_seconds
        transfer = send(batch) / size if winner.num_workers else None

    remains = parts.pop("as uint8", 0.0)
    total = sum(parts.values())
    found = Profile({name: part / total for name, part in parts.items()}, transfer)
    is_fused = winner.fuse_transforms and composed  # Little is left to save.
    if floats and not is_fused and parts.keys() & {"ToTensor", *_TO_FLOAT[1:]}:
        saved = sum(parts.get(name, 0.0) for name in ("ToTensor", *_TO_FLOAT)) - 1.5 * remains
        found.uint8_saving = max(0.0, saved + 0.75 * parts.get(COLLATING, 0.0)) / total
    if not composed:
        found.hot_functions = _hottest(source, seconds - (time.perf_counter() - began))
    return found
