"""What a trial delivers where batches are too slow to read in full.

It reads one sample in several, and those make no batch that training would have. So it collates
nothing, and delivers a copy of one real batch, or else filler of a batch's size.
"""

import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from speedtune._compat.dataloader import Loader
from speedtune.checks.sample_costs import FAST_SAMPLE_SECONDS
from speedtune.common.nested import leaves
from speedtune.errors import Unmeasurable
from speedtune.isolation.read_samples import raise_if_batch_fails, samples
from speedtune.isolation.reader_process import dumps
from speedtune.loading.build import is_stream
from speedtune.loading.fetching import fetches_singly


@dataclass(frozen=True)
class WholeBatch:
    """One real batch as the collate function gave it, and what that took for each sample."""

    packed: bytes
    collate_seconds: float
    collate_cpu_seconds: float


@dataclass(frozen=True)
class SampleStride:
    """How to time a dataset whose typical sample takes `sample_seconds`."""

    sample_seconds: float
    stride: int = 1  # Reads one sample in this many, where batches are very slow.
    whole: WholeBatch | None = None  # Where one was affordable.

    @property
    def gives_filler(self) -> bool:
        """If so, none of the user's code may see what the trial delivers."""
        return self.stride > 1 and not (self.whole and self.whole.packed)


def stride_for(loader: Loader, sample_seconds: float, size: int, slow_seconds: float) -> int:
    """Above 1 where a batch of `size` takes about `slow_seconds` or more."""
    can_skip = is_stream(loader) or fetches_singly(loader.dataset)
    seconds = sample_seconds * size
    if can_skip and sample_seconds > FAST_SAMPLE_SECONDS and seconds > 0.75 * slow_seconds:
        return min(size, math.ceil(2 * seconds / slow_seconds))
    return 1


def packed(batch: Any) -> bytes:
    try:
        return dumps(batch)
    except Exception as error:
        raise Unmeasurable(f"a batch can't be sent between processes ({error}).", True) from None


def read_whole(loader: Loader, keys: Sequence[Any], seconds: float) -> WholeBatch | None:
    """Runs in the child: the batch of `keys`, or a stream's first, unless `seconds` run out."""
    read = list[Any]()
    end = time.perf_counter() + seconds
    for sample in itertools.islice(samples(loader, keys), len(keys)):
        read.append(sample)
        if len(read) < len(keys) and time.perf_counter() > end:
            return None
    if not read or (len(read) < len(keys) and loader.drop_last):
        return None
    count = len(read)
    start = time.perf_counter()
    cpu = time.thread_time()
    try:
        batch = loader.collate_fn(read)
    except Exception:
        raise_if_batch_fails(loader, [] if is_stream(loader) else [keys])
        raise
    took = time.perf_counter() - start
    cpu = time.thread_time() - cpu
    return WholeBatch(packed(batch), took / count, cpu / count)


def _bytes_in(leaf: Any) -> int:
    if isinstance(leaf, torch.Tensor):
        return leaf.nbytes if leaf.layout == torch.strided else len(dumps(leaf))
    if isinstance(leaf, str | bytes):
        return len(leaf)
    if hasattr(leaf, "tobytes"):
        return len(leaf.tobytes())
    return 8 * (len(leaf) if isinstance(leaf, list) else 1)


def filler(sample: Any, size: int) -> list[Any]:
    """About as many bytes, in as many tensors, as `size` such samples have once stacked."""
    parts: list[Any] = []
    for leaf in leaves(sample):
        count = size * _bytes_in(leaf)
        is_text = isinstance(leaf, str | bytes)
        parts.append(bytes(count) if is_text else torch.zeros(count, dtype=torch.uint8))
    return parts
