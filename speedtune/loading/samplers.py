"""Batch samplers that regroup the indices of another sampler."""

import copy
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import BatchSampler, RandomSampler

from speedtune._compat.lightning import record_arguments

Indices = NDArray[np.int64]
NOISE = 0.1  # Lengths this close, as a share, may trade places.
BLOCKS_PER_WINDOW = 4


def is_plain_shuffle(sampler: Any) -> bool:
    """Whether `sampler` is what `shuffle=True` makes."""
    is_stock = type(sampler) is RandomSampler and not sampler.replacement
    return is_stock and sampler.num_samples == len(sampler.data_source)


class GroupedBatchSampler(BatchSampler):
    """Yields each index of `sampler` once an epoch, in batches chosen by `group`.

    An epoch's plan depends on the seed, the epoch and the sampler's indices. The epoch advances
    when iteration really starts, because a loader with workers calls `iter()` twice.
    """

    def __init__(
        self,
        sampler: Any,
        batch_size: int,
        drop_last: bool,
        generator: torch.Generator | None = None,
        lengths: Indices | None = None,
        token_budget: int | None = None,
    ) -> None:
        super().__init__(sampler, batch_size, drop_last)
        self.generator, self.lengths, self.token_budget = generator, lengths, token_budget
        self.epoch = self._sampler_epoch = getattr(sampler, "epoch", 0)
        kept = ("sampler", "batch_size", "drop_last", "generator", "lengths", "token_budget")
        record_arguments(self, **{name: getattr(self, name) for name in kept})
        if token_budget:  # Otherwise accelerate drops every batch of another size.
            self.batch_size = None  # type: ignore[assignment]

    @property
    def seed(self) -> int:
        """accelerate shards whole batches, so its ranks have to make the same plan. It gives
        their samplers a common seed or generator."""
        shared = getattr(self.sampler, "generator", None)
        if isinstance(seed := getattr(self.sampler, "initial_seed", None), int):
            return seed
        if isinstance(shared, torch.Generator) and shared is not self.generator:
            return shared.initial_seed()
        return self._own_seed

    @cached_property
    def _own_seed(self) -> int:
        """Drawn on first use, as RandomSampler does, so that building a loader draws nothing."""
        return int(torch.empty((), dtype=torch.int64).random_(generator=self.generator))

    def group(self, indices: Indices, rng: np.random.Generator) -> list[Indices]:
        """The batches, in the order of an epoch."""
        raise NotImplementedError

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
        self.epoch, self._sampler_epoch = epoch, getattr(self.sampler, "epoch", 0)

    def _follow_sampler(self) -> None:
        """Trainers call `set_epoch` on the inner sampler alone."""
        if (epoch := getattr(self.sampler, "epoch", 0)) != self._sampler_epoch:
            self.epoch = self._sampler_epoch = epoch

    def _plan(self, sampler: Any) -> list[Indices]:
        rng = np.random.default_rng([self.seed, self.epoch])
        if is_plain_shuffle(sampler):
            return self.group(np.arange(len(sampler)), rng)
        return self.group(np.fromiter(sampler, np.int64), rng)

    def _next_plan(self) -> list[Indices]:
        return self._plan(self.sampler)

    def __iter__(self) -> Iterator[list[int]]:
        self._follow_sampler()
        plan = self._next_plan()
        self.epoch += 1
        for batch in plan:
            yield batch.tolist()

    def _with_rest(self, rows: Indices, rest: Indices) -> list[Indices]:
        return list(rows) if self.drop_last or not len(rest) else [*rows, rest]

    def _split_rest(self, indices: Indices, rng: np.random.Generator) -> tuple[Indices, Indices]:
        """Sets a random few aside for the short batch, so that `drop_last` favours no sample."""
        rest = rng.choice(len(indices), len(indices) % self.batch_size, replace=False)
        return np.delete(indices, rest), indices[rest]


class BucketSampler(GroupedBatchSampler):
    """Batches of one size and similar lengths."""

    def group(self, indices: Indices, rng: np.random.Generator) -> list[Indices]:
        assert self.lengths is not None
        indices, rest = self._split_rest(indices, rng)
        noise = 1 + NOISE * (2 * rng.random(len(indices), dtype=np.float32) - 1)
        noisy = (self.lengths[indices] + 1).astype(np.float32) * noise
        rows = indices[np.argsort(noisy)].reshape(-1, self.batch_size)
        return self._with_rest(rng.permutation(rows), rest)


def mix_blocks(blocks: Indices, rng: np.random.Generator) -> Indices:
    """Deals each few rows into as many batches, sorted so that a batch opens each chunk once."""
    size, whole = blocks.shape[1], len(blocks) - len(blocks) % BLOCKS_PER_WINDOW
    mixed = rng.permuted(blocks[:whole].reshape(-1, BLOCKS_PER_WINDOW * size), axis=1).ravel()
    return np.sort(np.append(mixed, rng.permutation(blocks[whole:].ravel())).reshape(-1, size))


class BlockSampler(GroupedBatchSampler):
    """Shuffles blocks of neighbours, one batch long, and mixes a few blocks at a time."""

    def group(self, indices: Indices, rng: np.random.Generator) -> list[Indices]:
        indices, rest = self._split_rest(np.sort(indices), rng)
        shifted = np.roll(indices, rng.integers(self.batch_size))
        blocks = rng.permutation(shifted.reshape(-1, self.batch_size))
        return self._with_rest(mix_blocks(blocks, rng), rest)


class TokenSampler(GroupedBatchSampler):
    """Batches of similar lengths, each as large as fits `token_budget` once it is padded.

    Lengths fall into classes, and only the size of each class decides where batches end. So the
    number of batches is the same in every epoch that draws the same indices.
    """

    _planned: tuple[tuple[int, int], list[Indices]] | None = None
    _running: int | None = None

    def group(self, indices: Indices, rng: np.random.Generator) -> list[Indices]:
        assert self.lengths is not None and self.token_budget is not None
        if not len(indices):
            return []
        indices = rng.permutation(indices)
        lengths = np.maximum(self.lengths[indices], 1)
        classes = -(np.log(lengths) / math.log1p(NOISE)).astype(np.int16)
        order = np.argsort(classes, kind="stable")  # Longest first.
        indices, lengths = indices[order], lengths[order]
        firsts = np.flatnonzero(np.diff(classes[order], prepend=1))
        starts, end = list[int](), 0
        for longest, stop in zip(
            np.maximum.reduceat(lengths, firsts), [*firsts[1:], len(indices)], strict=True
        ):
            if end < stop:
                rows = max(1, self.token_budget // int(longest))
                starts.extend(range(end, stop, rows))
                end = starts[-1] + rows
        if self.drop_last and end > len(indices):
            # Drop as many at random; the rest move up into batches that have room for them.
            short = len(indices) - starts.pop()
            indices = np.delete(indices, rng.choice(len(indices), short, replace=False))
        edges = [*starts, len(indices)]
        return [indices[edges[i] : edges[i + 1]] for i in rng.permutation(len(starts)).tolist()]

    def _peers(self) -> Iterator[Any]:
        """The other ranks' samplers, where the sampler is shaped like DistributedSampler."""
        if hasattr(self.sampler, "rank"):
            for rank in range(getattr(self.sampler, "num_replicas", 1)):
                if rank != self.sampler.rank:
                    peer: Any = copy.copy(self.sampler)
                    peer.rank = rank
                    yield peer

    def _next_plan(self) -> list[Indices]:
        if self._planned is None or self._planned[0] != (self.seed, self.epoch):
            most = max((len(self._plan(peer)) for peer in self._peers()), default=0)
            plan = self._plan(self.sampler)
            while 0 < len(plan) < most:  # Ranks with unequal batch counts would deadlock.
                largest = sorted(range(len(plan)), key=lambda i: -len(plan[i]))[: most - len(plan)]
                if len(plan[largest[0]]) < 2:
                    break
                for i in (i for i in largest if len(plan[i]) > 1):
                    plan[i], half = np.array_split(plan[i], 2)
                    plan.append(half)
            self._planned = (self.seed, self.epoch), plan
        return self._planned[1]

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._planned = None

    def __iter__(self) -> Iterator[list[int]]:
        for batch in super().__iter__():
            self._running = len(self._planned[1]) if self._planned else None
            try:
                yield batch
            finally:
                self._running = None

    def __len__(self) -> int:
        """The batches of the running epoch, or else of the next."""
        if self._running is not None:
            return self._running
        self._follow_sampler()
        return len(self._next_plan())


SAMPLERS = {"bucket": BucketSampler, "tokens": TokenSampler, "block": BlockSampler}
