"""The settings that a study may choose among."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from speedtune.settings import Settings

PREFETCH = (1, 2, 4, 8, 16, 32)
_WORKERS = (0, 1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 40, 48, 64, 80, 96, 128, 160, 192, 256)


def worker_counts(cpus: float) -> tuple[int, ...]:
    """Far past the core count, since workers that wait on storage leave the CPU idle."""
    most = max(128, 2 * cpus)
    return tuple(sorted({n for n in (*_WORKERS, math.ceil(cpus)) if n <= most}))


@dataclass(frozen=True)
class Space:
    baseline: Settings
    batchings: tuple[Settings, ...]
    num_workers: tuple[int, ...]
    prefetch_factor: tuple[int, ...] = PREFETCH
    pin_memory: tuple[bool, ...] = (False,)
    persistent_workers: tuple[bool, ...] = (False,)
    in_order: tuple[bool, ...] = (True,)
    fetch_threads: tuple[int, ...] = (1,)

    def ladders(self, batching: Settings) -> Iterator[list[Settings]]:
        """Each distinct setting of a batching once, in lists that differ only in prefetch."""
        for workers, pin, persistent, in_order, threads in itertools.product(
            self.num_workers,
            self.pin_memory,
            self.persistent_workers,
            self.in_order,
            self.fetch_threads,
        ):
            # Without workers nothing overlaps, so these have nothing to gain.
            idle = (pin, persistent, in_order) != (
                min(self.pin_memory),
                min(self.persistent_workers),
                max(self.in_order),
            )
            if (not workers and idle) or (threads > 1 and batching.batch_indexing):
                continue
            yield [
                Settings(
                    *(workers, prefetch, pin, batching.batch_size, batching.sampling),
                    *(
                        batching.token_budget,
                        persistent,
                        in_order,
                        threads,
                        batching.batch_indexing,
                    ),
                )
                for prefetch in sorted(self.prefetch_factor)[: None if workers else 1]
            ]

    def searched(self) -> list[str]:
        """The names of the settings that have more than one value."""
        by_batching = {
            name: {getattr(each, name) for each in (self.baseline, *self.batchings)}
            for name in ("batch_size", "sampling", "token_budget", "batch_indexing")
        }
        return [
            name
            for name in Settings().values()
            if len(by_batching[name] if name in by_batching else getattr(self, name)) > 1
        ]

    def changes(self, settings: Settings) -> int:
        """In how many ways `settings` change what training sees."""
        names = ("batch_size", "sampling", "persistent_workers", "in_order")
        return sum(getattr(settings, name) != getattr(self.baseline, name) for name in names)

    def cost(self, settings: Settings) -> tuple[int, ...]:
        """Among settings that are equally fast, the lowest of these wins."""
        prefetch = settings.prefetch_factor or 0
        return (
            *(self.changes(settings), settings.num_workers, settings.fetch_threads),
            *(3 if prefetch == 1 else prefetch, settings.pin_memory),  # 1 leaves no slack at all.
        )
