"""The order that a loader's sampler gives, as far as it is needed to read some of its samples."""

import itertools
import time
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from speedtune._compat.dataloader import Loader
from speedtune.loading import build
from speedtune.loading.samplers import Indices

_MOST_SAMPLES = 200_000  # That a sampler is asked for.
_MOST_SECONDS = 0.2
_ITEMS_AT_ONCE = 16


@dataclass(frozen=True)
class Order:
    """What the user's sampler gives. `items` is None where that is just the dataset's indices.

    A slot is a position in `items`, or else such an index.
    """

    items: list[Any] | None
    epoch_samples: int | None
    seconds_per_sample: float = 0.0
    cut_short: bool = False  # Whether the sampler had more to give than `items`.

    @property
    def slot_count(self) -> int:
        return len(self.items) if self.items is not None else self.epoch_samples or 0

    def keys(self, slots: Indices) -> list[Any]:
        """What the sampler gives in these slots: indices, or batches of them."""
        numbers: list[int] = slots.tolist()
        return numbers if self.items is None else [self.items[slot] for slot in numbers]


def length_of(thing: object) -> int | None:
    try:
        return len(thing) if isinstance(thing, Sized) else None
    except (TypeError, NotImplementedError):
        return None


def item_size(item: object) -> int:
    return len(item) if type(item) is list else 1


def some_slots(rng: np.random.Generator, total: int, most: int, *, shuffled: bool) -> Indices:
    """Up to `most` different numbers below `total`. Unless `shuffled`, they follow each other."""
    if not shuffled:
        return (rng.integers(total) + np.arange(min(most, total))) % total
    if total > most:
        return rng.permutation(np.unique(rng.integers(total, size=most)))
    return rng.permutation(total)


def draw(loader: Loader, least: int = 1) -> Order:
    """Runs in a child, which keeps the user's sampler as it was. Even a slow sampler is asked for
    `least` items."""
    if build.is_stream(loader):
        return Order(None, length_of(loader.dataset))
    if sampling := build.sampling_of(loader):
        return _stock_order(loader, shuffled=sampling == "random")

    batched = build.has_own_batches(loader)
    sampler: Any = loader.batch_sampler if batched else loader.sampler
    iterator = iter(sampler)
    items = list(itertools.islice(iterator, 1))  # Many samplers do all their work here.
    samples = 0
    ended = False
    start = time.perf_counter()
    while not ended:
        has_enough = samples >= _MOST_SAMPLES or time.perf_counter() - start >= _MOST_SECONDS
        if has_enough and len(items) >= least:
            break
        more = list(itertools.islice(iterator, _ITEMS_AT_ONCE))
        items += more
        samples += sum(map(len, more)) if batched else len(more)
        ended = len(more) < _ITEMS_AT_ONCE
    seconds_per_sample = (time.perf_counter() - start) / max(1, samples)
    if batched:
        items = [list(item) for item in items]
    count = len(items) if ended else length_of(sampler)
    mean_size = sum(map(item_size, items)) / max(1, len(items))
    epoch_samples = None if count is None else round(count * mean_size)
    return Order(items, epoch_samples, seconds_per_sample, cut_short=not ended)


def _stock_order(loader: Loader, *, shuffled: bool) -> Order:
    count = length_of(loader.sampler)
    stock = RandomSampler if shuffled else SequentialSampler
    sampler = stock(range(min(count or 1, 30_000)))
    start = time.perf_counter()
    drawn = sum(map(len, BatchSampler(sampler, loader.batch_size or 1, drop_last=False)))
    return Order(None, count, seconds_per_sample=(time.perf_counter() - start) / drawn)
