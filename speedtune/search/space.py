"""The settings that a study may choose among."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from speedtune.settings import BATCHING, TABLE, Settings


def worker_counts(cpus: float) -> tuple[int, ...]:
    """Far past the core count, since workers that wait on storage leave the CPU idle."""
    counts = {*TABLE["num_workers"].auto, math.ceil(cpus)}
    return tuple(sorted(count for count in counts if count <= max(128, 2 * cpus)))


@dataclass(frozen=True)
class Space:
    """Each of `batchings` goes with each combination of `options`, which holds values by name."""

    baseline: Settings
    batchings: tuple[Settings, ...]
    options: Mapping[str, tuple[Any, ...]]

    def __getitem__(self, name: str) -> tuple[Any, ...]:
        """The values of a setting. One with no options stays as it is in the baseline."""
        holders = (self.baseline, *self.batchings) if name in BATCHING else (self.baseline,)
        return self.options.get(name) or tuple(dict.fromkeys(getattr(s, name) for s in holders))

    def but(self, **options: tuple[Any, ...]) -> "Space":
        return replace(self, options={**self.options, **options})

    def fewest_workers(self, enough: float) -> int:
        """The lowest worker count that is `enough`, or 0 if none is."""
        return min((n for n in self["num_workers"] if n >= enough), default=0)

    def ladders(self, batching: Settings) -> Iterator[list[Settings]]:
        """Each distinct setting of a batching once, in lists that differ only in prefetch."""
        options = {name: self[name] for name in TABLE if name not in BATCHING}
        depths = sorted(options.pop("prefetch_factor"))
        for values in itertools.product(*options.values()):
            chosen = dict(zip(options, values, strict=True))
            is_wasted = not chosen["num_workers"] and any(
                row.needs_workers and row.default in options[name] and chosen[name] != row.default
                for name, row in TABLE.items()
            )
            takes_threads = not (batching.batch_indexing or batching.sample_cache)
            if not is_wasted and (takes_threads or chosen["fetch_threads"] == 1):
                ladder = depths if chosen["num_workers"] else depths[:1]
                yield [batching.but(**chosen, prefetch_factor=depth) for depth in ladder]

    def searched(self) -> list[str]:
        """The names of the settings that have more than one value."""
        return [name for name in TABLE if len(self[name]) > 1]

    def changes(self, settings: Settings) -> int:
        """In how many ways `settings` change what training sees."""
        names = (name for name, row in TABLE.items() if row.changes_training)
        return sum(getattr(settings, name) != getattr(self.baseline, name) for name in names)

    def cost(self, settings: Settings) -> tuple[int, ...]:
        """Among settings that are equally fast, the lowest of these wins."""
        prefetch = settings.prefetch_factor or 0
        depth = 3 if prefetch == 1 else prefetch  # 1 leaves no slack at all.
        extras = len(settings.non_defaults().keys() - {*BATCHING, "pin_memory"})
        extras += settings.pin_memory != self.baseline.pin_memory
        return self.changes(settings), settings.num_workers, settings.fetch_threads, depth, extras
