"""A sample cache for one trial, which has two passes: one fills it, and one reads it back."""

import random
from typing import Any

from speedtune._compat.dataloader import Loader, copied
from speedtune.loading.sample_cache.cache import Cached, SampleCache, cache_of
from speedtune.measure.bench import no_workers
from speedtune.measure.survey.sample_picker import Plan

_MOST_BATCHES, _MOST_SAMPLES = 4000, 500_000
_in_child: Loader | None = None


def _cached(loader: Loader) -> Loader:
    return copied(loader, dataset=Cached(loader.dataset, True))


def _cache_of(loader: Loader | None) -> SampleCache:
    cache = None if loader is None else cache_of(loader.dataset)
    assert cache
    return cache


def load_in_child(base: Loader, is_filled: bool, *arguments: Any) -> no_workers.Loaded:
    global _in_child
    if _in_child is None or not is_filled:
        _in_child = _cached(base)
    return no_workers.load(_in_child, *arguments)


def close_in_child(base: Loader, keys: list[Any]) -> tuple[list[int], int | None]:
    """The size of each key's entry, and the index that failed a check, if one did."""
    global _in_child
    cache, _in_child = _cache_of(_in_child), None
    return cache.sizes(keys), cache.failed_at


class TrialCache:
    """`loader` is for workers. A pass without them has its cache in the reading child."""

    def __init__(self, base: Loader) -> None:
        self.loader = _cached(base)
        self.filled: Plan | None = None

    @property
    def failed_at(self) -> int | None:
        return _cache_of(self.loader).failed_at

    def note_read(self, plan: Plan, numbers: list[int]) -> None:
        if not self.filled:
            self.filled = Plan([plan.batches[n] for n in numbers], [plan.slots[n] for n in numbers])

    def again(self) -> Plan:
        """The batches of the first pass, as they would come in epoch after epoch."""
        assert self.filled
        batches, slots, luck = self.filled.batches, self.filled.slots, random.Random(0)
        order: list[int] = []
        while len(order) < min(_MOST_BATCHES, max(600, _MOST_SAMPLES / len(slots[0]))):
            order += luck.sample(range(len(batches)), len(batches))
        return Plan([batches[n] for n in order], [slots[n] for n in order])
