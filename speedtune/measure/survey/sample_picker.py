"""Chooses the samples for each trial: unread ones while there are any, in the training's order."""

import itertools
import time
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from speedtune._compat.dataloader import Loader
from speedtune.loading import build
from speedtune.loading.samplers import SAMPLERS, Indices, mix_blocks
from speedtune.settings import BY_LENGTH, Settings

_MOST_SAMPLES = 400_000  # In one plan, so that the tuner's cost doesn't grow with the dataset.
_GOLDEN = 0.6180339887


def spread(sizes: Any) -> Indices:
    """An order in which every prefix holds a fair mix of small and large."""
    steps = (0.5 + _GOLDEN * np.arange(len(sizes))) % 1
    return np.asarray(np.argsort(sizes, kind="stable")[steps.argsort().argsort()])


@dataclass(frozen=True)
class Order:
    """What the user's sampler gives. `items` is None where that is just the dataset's indices."""

    items: list[Any] | None
    epoch_samples: int | None
    seconds_per_sample: float = 0.0


def _length(thing: Any) -> int | None:
    try:
        return len(thing) if isinstance(thing, Sized) else None
    except (TypeError, NotImplementedError):
        return None


def item_size(item: Any) -> int:
    return len(item) if type(item) is list else 1


def draw(loader: Loader) -> Order:
    """Runs in a child, which keeps the user's sampler as it was."""
    if build.is_stream(loader):
        return Order(None, _length(loader.dataset))
    count = _length(loader.sampler)
    if sampling := build.sampling_of(loader):
        stock = RandomSampler if sampling == "random" else SequentialSampler
        sampler = stock(range(min(count or 1, 30_000)))
        start = time.perf_counter()
        drawn = sum(map(len, BatchSampler(sampler, loader.batch_size or 1, False)))
        return Order(None, count, (time.perf_counter() - start) / drawn)

    batched = build.has_own_batches(loader)
    source: Any = loader.batch_sampler if batched else loader.sampler
    iterator, items, samples, ended = iter(source), list[Any](), 0, False
    items += itertools.islice(iterator, 1)  # Many samplers do all their work here.
    start = time.perf_counter()
    while not ended and samples < _MOST_SAMPLES / 2 and time.perf_counter() - start < 0.2:
        more = list(itertools.islice(iterator, 16))
        items += more
        samples, ended = samples + (sum(map(len, more)) if batched else len(more)), len(more) < 16
    seconds = (time.perf_counter() - start) / max(1, samples)
    items = [list(item) for item in items] if batched else items
    count = len(items) if ended else _length(source)
    mean_size = sum(map(item_size, items)) / max(1, len(items))
    return Order(items, None if count is None else round(count * mean_size), seconds)


@dataclass(frozen=True)
class Plan:
    """A trial's batches of indices, and the picker's slots that each one came from."""

    batches: list[Any]
    slots: list[Indices]


class SamplePicker:
    """A slot is an index of the dataset, or a place in the order that the user's sampler gave."""

    def __init__(self, order: Order) -> None:
        self.items = order.items
        self.count = len(order.items) if order.items is not None else order.epoch_samples or 0
        self.typical_item_size = max(1, item_size(order.items[0])) if order.items else 1
        self.lengths: Indices | None = None
        self.warms_up = False
        self._read = np.zeros(min(self.count, 2**22), bool)  # Slots share these, by remainder.
        self._only_warm = False
        self._rng = np.random.default_rng()

    def take(self, count: int, shuffled: bool, expected: int | None = None) -> Indices:
        """Up to `count` slots, of which the trial should get to read about `expected`."""
        count = max(1, min(count, self.count, _MOST_SAMPLES))
        pool = max(2 * count, 50_000)
        if shuffled and self.items is None:
            wide = self.count > pool
            slots = np.unique(self._rng.integers(self.count, size=pool)) if wide else self.count
            slots = self._rng.permutation(slots)
        else:
            slots = (self._rng.integers(self.count) + np.arange(min(pool, self.count))) % self.count
        read = self._read[slots % len(self._read)]
        # Once unread samples run short, all later trials run warm, so that they stay comparable.
        self._only_warm |= self.warms_up and (~read).sum() < min(count, expected or count)
        if self._only_warm and read.any():
            return np.resize(slots[read], count)
        return np.concatenate([slots[~read], slots[read]])[:count]

    def keys(self, slots: Indices) -> list[Any]:
        return slots.tolist() if self.items is None else [self.items[s] for s in slots.tolist()]

    def plan(self, settings: Settings, samples: int, expected: int) -> Plan:
        size = settings.batch_size
        shuffled = settings.sampling not in ("sequential", "block")
        if size is None:
            each = self.typical_item_size
            slots = self.take(min(samples // each + 1, 8000), shuffled, expected // each)
            return Plan(self.keys(slots), list(slots[:, None]))
        samples = min(samples, 8000 * size, _MOST_SAMPLES)  # A trial's log holds fewer batches.
        if settings.sampling == "block" and self.items is None and self.count > size:
            # From all over the dataset: one stretch of it would stay in the reader's cache.
            starts = self.take(min(samples, self.count) // size + 1, True, expected // size)
            groups = list(mix_blocks((starts[:, None] + np.arange(size)) % self.count, self._rng))
            return Plan([self.keys(group) for group in groups], groups)
        if settings.sampling in BY_LENGTH:  # Buckets are only tight when cut from many samples.
            samples = max(samples, 500 * size)
        slots = self.take(-(-samples // size) * size, shuffled, expected)
        if settings.sampling in SAMPLERS:
            groups = self._grouped(slots, settings)
        else:  # A short last batch would only add noise.
            groups = list(slots[: len(slots) // size * size].reshape(-1, size)) or [slots]
        if self.lengths is not None and settings.sampling in ("random", *BY_LENGTH):
            groups = [groups[i] for i in spread([self._padded(group) for group in groups])]
        return Plan([self.keys(group) for group in groups], groups)

    def _lengths_of(self, slots: Indices) -> Indices:
        assert self.lengths is not None
        return self.lengths[slots if self.items is None else self.keys(slots)]

    def _padded(self, slots: Indices) -> int:
        return len(slots) * int(self._lengths_of(slots).max())

    def _grouped(self, slots: Indices, settings: Settings) -> list[Indices]:
        assert settings.sampling and settings.batch_size
        lengths = self._lengths_of(slots) if settings.sampling in BY_LENGTH else None
        if settings.sampling == "block" and self.items is not None:
            slots = slots[np.argsort(self.keys(slots))]
        sampler = SAMPLERS[settings.sampling](
            (), settings.batch_size, False, None, lengths, settings.token_budget
        )
        return [slots[group] for group in sampler.group(np.arange(len(slots)), self._rng)]

    def longest_batch(self, settings: Settings) -> list[int] | None:
        """The batch that needs the most memory, where lengths are known."""
        if self.lengths is None or settings.batch_size is None:
            return None
        rows = settings.batch_size
        if settings.token_budget:
            rows = max(1, settings.token_budget // max(1, int(self.lengths.max())))
        rows = min(rows, len(self.lengths))
        return list(np.argpartition(self.lengths, -rows)[-rows:].tolist())

    def padding_share(self, settings: Settings) -> float | None:
        """The share of padding if each batch is padded to its longest sample."""
        if self.lengths is None or settings.batch_size is None:
            return None
        groups = self.plan(settings, 50_000, 1).slots
        real = sum(int(self._lengths_of(group).sum()) for group in groups)
        return 1 - real / max(1, sum(map(self._padded, groups)))

    def mark_read(self, groups: list[Indices]) -> bool:
        """Returns whether most of these were read for the first time."""
        if not groups:
            return True
        slots = np.concatenate(groups)
        cold = bool(self._read[slots % len(self._read)].mean() < 0.5)
        self._read[slots % len(self._read)] = True
        return cold
