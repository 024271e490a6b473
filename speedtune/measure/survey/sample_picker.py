"""Chooses each trial's batches: ones that training could form, and unread while there are any."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from speedtune.checks.order import Order, item_size, some_slots
from speedtune.loading.samplers import SAMPLERS, Indices, mix_blocks
from speedtune.measure.survey.order_costs import GOLDEN, OrderCosts
from speedtune.settings import BY_LENGTH, Settings

_MOST_SAMPLES = 400_000  # In one plan, so that the tuner's cost doesn't grow with the dataset.
_REGROUPING = ("random", *BY_LENGTH)  # These put samples together wherever they lie in the order.


def spread(sizes: Any) -> Indices:
    """An order in which every prefix holds a fair mix of small and large."""
    steps = (0.5 + GOLDEN * np.arange(len(sizes))) % 1
    return np.asarray(np.argsort(sizes, kind="stable")[steps.argsort().argsort()])


@dataclass(frozen=True)
class Plan:
    """A trial's batches of indices, and the picker's slots that each one came from."""

    batches: list[Any]
    slots: list[Indices]


class SamplePicker:
    """A slot is an index of the dataset, or a place in the order that the user's sampler gave."""

    def __init__(self, order: Order) -> None:
        self.follow(order)
        self.lengths: Indices | None = None
        self.warms_up = False
        self.may_repeat = True  # Whether one plan may hold a batch twice.
        self._only_warm = False
        self._rng = np.random.default_rng()

    def follow(self, order: Order) -> None:
        self.order = order
        self.items = order.items
        self.count = order.slot_count
        self.typical_item_size = max(1, item_size(order.items[0])) if order.items else 1
        self._read = np.zeros(min(self.count, 2**22), bool)  # Slots share these, by remainder.
        self.costs: OrderCosts | None = None

    def _costs_for(self, settings: Settings) -> OrderCosts | None:
        """What is known of the order that `settings` read in."""
        return self.costs if settings.sampling in ("sequential", None) else None

    def uneven_costs(self, settings: Settings) -> OrderCosts | None:
        """The same, only if that order has more than one kind of stretch."""
        costs = self._costs_for(settings)
        return costs if costs and len(costs.seconds) > 1 else None

    def _tour(self, settings: Settings, size: int, pool: int) -> Indices | None:
        """Batches from all over a fixed order, so that a trial stands for the whole epoch."""
        costs = self._costs_for(settings)
        readers = max(1, settings.num_workers)
        if not costs:
            return None
        return costs.tour(size, readers, pool, self._rng.random(), self.typical_item_size)

    def needs_longer_order(self, settings: Settings) -> bool:
        """Whether too little of the sampler's order was drawn to fill one batch."""
        return self.order.cut_short and self.count < (settings.batch_size or 1)

    def _choose(self, rows: Indices, count: int, expected: int, least: int = 1) -> Indices:
        """Up to `count` of these rows of slots, and no fewer than `least` if there are as many."""
        if self.costs and len(self.costs.seconds) > 1 and not self.warms_up:
            return rows[:count]  # Every kind of stretch matters more than unread samples do.
        read = self._read[rows % len(self._read)].mean(axis=1) >= 0.5
        # Once unread samples run short, all later trials run warm, so that they stay comparable.
        self._only_warm |= self.warms_up and (~read).sum() < min(count, expected or count)
        if self._only_warm and read.any():
            return np.concatenate([rows[read], rows[~read]])[: min(count, max(least, read.sum()))]
        if self.warms_up:  # A cold trial that runs long must not go on into warm samples.
            count = min(count, max(least, (~read).sum()))
        return np.concatenate([rows[~read], rows[read]])[:count]

    def take(
        self, count: int, shuffled: bool, expected: int | None = None, least: int = 1
    ) -> Indices:
        """Up to `count` different slots, of which the trial should get to read about `expected`."""
        count = max(1, least, min(count, self.count, _MOST_SAMPLES))
        pool = max(2 * count, 50_000)
        slots = some_slots(self._rng, self.count, pool, shuffled=shuffled and not self.items)
        return self._choose(slots[:, None], min(count, self.count), expected or 0, least).ravel()

    def keys(self, slots: Indices) -> list[Any]:
        return self.order.keys(slots)

    def plan(self, settings: Settings, samples: int, expected: int) -> Plan:
        """Batches of about `samples` in all, or of one epoch. They are whole ones, since a short
        last batch would only add noise, unless an epoch has no other."""
        size = settings.batch_size
        if size is None:
            each = self.typical_item_size
            shuffled = settings.sampling == "random"
            count = min(samples // each + 1, 8000, self.count)
            if (tour := self._tour(settings, 1, 2 * count)) is not None:
                groups = list(self._choose(tour[:, None], count, expected // each))
            else:
                groups = list(self.take(count, shuffled, expected // each)[:, None])
            groups = self._filled(groups, count)
            return Plan(self.keys(np.concatenate(groups)), groups)
        samples = min(samples, 8000 * size, _MOST_SAMPLES)  # A trial's log holds fewer batches.
        if settings.sampling in BY_LENGTH:  # Buckets are only tight when cut from many samples.
            samples = max(samples, 500 * size)
        count = max(1, min(-(-samples // size), self.count // size))
        if settings.sampling in _REGROUPING:
            groups = self._regrouped(settings, count * size, expected)
        elif self.count < size:
            groups = [np.arange(self.count)]
        else:
            groups = self._neighbours(settings, count, -(-expected // size))
        if self.lengths is not None and settings.sampling in _REGROUPING:
            groups = [groups[i] for i in spread([self._padded(group) for group in groups])]
        groups = self._filled(groups, count)
        return Plan([self.keys(group) for group in groups], groups)

    def _filled(self, groups: list[Indices], count: int) -> list[Indices]:
        """A warm plan may be short. Then whole batches come again, as in a new epoch."""
        if self._only_warm and self.may_repeat and len(groups) < count:
            return list(itertools.islice(itertools.cycle(groups), count))
        return groups

    def _stretches(self, settings: Settings, numbers: Indices, shift: int = 0) -> Indices:
        """The rows with these `numbers`, when the order is cut into rows of one batch each."""
        size = settings.batch_size or 1
        places = (numbers[:, None] * size + np.arange(size) + shift) % self.count
        if settings.sampling == "block" and self.items is not None:
            return np.asarray(np.argsort(self.items)[places])
        return places

    def _neighbours(self, settings: Settings, count: int, expected: int) -> list[Indices]:
        """The very batches of a fixed order, or blocks that are mixed as BlockSampler does it."""
        size = settings.batch_size or 1
        blocks = settings.sampling == "block"
        # Blocks come from all over the dataset: one stretch would stay in the reader's cache.
        pool = max(2 * count, 50_000 // size)
        if (numbers := self._tour(settings, size, pool)) is None:
            numbers = some_slots(self._rng, self.count // size, pool, shuffled=blocks)
        rows = self._stretches(settings, numbers, int(self._rng.integers(size)) if blocks else 0)
        rows = self._choose(rows, count, expected)
        return list(mix_blocks(rows, self._rng) if blocks else rows)

    def _regrouped(self, settings: Settings, samples: int, expected: int) -> list[Indices]:
        least = settings.batch_size or 1
        while True:  # How many samples fill a batch of tokens depends on their lengths.
            slots = self.take(samples, True, expected, least)
            if groups := self._grouped(slots, settings):
                return groups
            if least >= self.count:
                return self._grouped(slots, settings, drop_last=False)
            least *= 2

    def _lengths_of(self, slots: Indices) -> Indices:
        assert self.lengths is not None
        return self.lengths[slots if self.items is None else self.keys(slots)]

    def _padded(self, slots: Indices) -> int:
        return len(slots) * int(self._lengths_of(slots).max())

    def _grouped(self, slots: Indices, settings: Settings, drop_last: bool = True) -> list[Indices]:
        size = settings.batch_size or 1
        if settings.sampling not in BY_LENGTH:
            end = len(slots) - drop_last * (size - 1)
            return [slots[start : start + size] for start in range(0, end, size)]
        sampler = SAMPLERS[settings.sampling](
            (), size, drop_last, None, self._lengths_of(slots), settings.token_budget
        )
        return [slots[group] for group in sampler.group(np.arange(len(slots)), self._rng)]

    def longest_batch(self, settings: Settings) -> list[int] | None:
        """Of the batches that training could form, the one that needs the most memory."""
        if self.lengths is None or (size := settings.batch_size) is None:
            return None
        slots = np.arange(self.count)
        lengths = self._lengths_of(slots)
        if settings.token_budget:
            size = max(1, settings.token_budget // max(1, int(lengths.max())))
        if size >= self.count:
            return self.keys(slots)
        if settings.sampling in _REGROUPING:
            return self.keys(np.argpartition(lengths, -size)[-size:])
        rows = self._stretches(settings, slots[: self.count // size])
        return self.keys(rows[np.lexsort((lengths[rows].sum(1), lengths[rows].max(1)))[-1]])

    def short_token_batch(self, settings: Settings) -> int:
        """The samples in an epoch's one batch of tokens that is not full."""
        if settings.sampling != "tokens":
            return 0
        return self.count - sum(map(len, self._grouped(np.arange(self.count), settings)))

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
