"""Per-sample lengths: as given, from a column, or from a cached scan."""

import io
import math
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, Subset

from speedtune._compat.dataloader import Loader, copied
from speedtune.common.cache import cache_path, write_cached
from speedtune.common.nested import sample_length
from speedtune.errors import UsageError
from speedtune.loading.build import with_fetching
from speedtune.loading.samplers import Indices
from speedtune.settings import Settings
from speedtune.state.contents import contents

LengthOf = Callable[[Any], int]
_COLUMNS = ("length", "lengths", "input_length")
_SPOT_CHECKS = 24


def _checked(lengths: Any, dataset: Any) -> Indices:
    try:
        array = np.asarray(lengths)
    except (TypeError, ValueError):
        array = np.empty(0, object)
    if array.dtype.kind not in "iuf" or array.ndim != 1 or not (array >= 0).all():
        raise UsageError("lengths must be numbers from 0 up, or a function of a sample.")
    if len(array) != len(dataset):
        raise UsageError(
            f"lengths has {len(array):,} entries and the dataset {len(dataset):,} samples. "
            "Give one length for each sample."
        )
    return np.ceil(array).astype(np.int64) if array.dtype.kind == "f" else array.astype(np.int64)


def known_lengths(dataset: Any, lengths: Any = None) -> Indices | None:
    """The lengths, where they can be had without reading a sample."""
    if lengths is not None:
        return None if callable(lengths) else _checked(lengths, dataset)
    if type(dataset) is Subset:
        inner = known_lengths(dataset.dataset)
        return None if inner is None else inner[np.asarray(dataset.indices)]
    columns = getattr(dataset, "column_names", None) or ()
    column = next((dataset[name][:] for name in _COLUMNS if name in columns), None)
    with suppress(UsageError):  # An attribute of that name may be something else.
        return _checked(getattr(dataset, "lengths", None) if column is None else column, dataset)
    return None


def scanned_lengths(
    loader: Loader,
    length_of: LengthOf,
    read: Callable[[Sequence[int]], Indices],
    cache: bool,
    seconds: float = math.inf,
) -> Indices:
    """Every length, by `read`. A scan is filed under a few lengths and the contents of all that
    they come from. Those get at most `seconds`, and about as long as the scan would take."""
    dataset: Any = loader.dataset
    count = len(dataset)
    if not cache or count <= _SPOT_CHECKS:
        return read(range(count))
    began = time.monotonic()
    spots = read(np.linspace(0, count - 1, _SPOT_CHECKS).astype(int).tolist())
    seconds = min(seconds, max(1.0, (time.monotonic() - began) * count / _SPOT_CHECKS))
    name = contents((dataset, length_of, loader.worker_init_fn), seconds, 10_000 + 10 * count)
    if name is None:
        return read(range(count))
    path = cache_path("lengths", [name, count, spots.tolist()], ".npy")
    with suppress(OSError, ValueError, EOFError):
        return _checked(np.load(path), dataset)
    lengths, buffer = read(range(count)), io.BytesIO()
    np.save(buffer, lengths)
    write_cached(path, buffer.getvalue())
    return lengths


def token_budget(lengths: Indices, batch_size: int) -> int:
    """The budget at which batches hold about `batch_size` samples, and the longest one fits."""
    return max(1, int(lengths.max()), round(1.05 * batch_size * float(lengths.mean())))


def _lengths_of(length_of: LengthOf, samples: Sequence[Any]) -> list[int]:
    return [int(length_of(sample)) for sample in samples]


def find_lengths(base: Loader, given: Any, workers: int, cache: bool) -> Indices:
    """The lengths for a training job. A scan reads as training will, with `workers` workers."""
    known = known_lengths(base.dataset, given)
    if known is not None:
        return known
    length_of = given or sample_length

    def read(indices: Sequence[int]) -> Indices:
        scanner = copied(
            with_fetching(base, Settings(num_workers=workers)),
            batch_sampler=BatchSampler(indices, 256, False),
            collate_fn=partial(_lengths_of, length_of),
            generator=torch.Generator(),
        )
        parts, shown = [], time.monotonic()
        for part in DataLoader.__iter__(scanner):
            parts.append(np.array(part, np.int64))
            if time.monotonic() - shown > 2:
                shown, share = time.monotonic(), 256 * len(parts) / len(indices)
                print(f"speedtune: scanning lengths, {min(share, 1):.0%}", file=sys.stderr)
        return np.concatenate(parts)

    cache = cache and not isinstance(base.dataset, list | tuple)
    return scanned_lengths(base, length_of, read, cache)
