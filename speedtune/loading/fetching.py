"""Faster ways to fetch a batch, as stand-ins for the user's dataset."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset, default_collate

from speedtune.common.stand_in import StandIn


def fetches_singly(dataset: Any) -> bool:
    """Whether a batch is just its samples one by one, with no `__getitems__` to respect."""
    if type(dataset) is Subset:
        return fetches_singly(dataset.dataset)
    return not isinstance(dataset, IterableDataset) and not getattr(dataset, "__getitems__", None)


class Threaded(StandIn):
    """`Threaded(dataset, threads)` fetches a batch's samples side by side, in order."""

    _self_pool: tuple[int | None, Any] = (None, None)

    @property
    def threads(self) -> int:
        return int(self._self_options[0])

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        owner, pool = self._self_pool
        if owner != os.getpid():  # A fork copies the pool, but not its threads.
            pool = ThreadPoolExecutor(self.threads, thread_name_prefix="speedtune-fetch")
            self._self_pool = os.getpid(), pool
            # Alone at first, so that threads don't race to open a lazy client or file.
            return [self[indices[0]], *pool.map(self.__wrapped__.__getitem__, indices[1:])]
        return list(pool.map(self.__wrapped__.__getitem__, indices))


def holds_plain_tensors(dataset: Any) -> bool:
    """Subclasses are out: they may read samples in their own way."""
    if type(dataset) is Subset:
        return holds_plain_tensors(dataset.dataset)
    return type(dataset) is TensorDataset and all(
        type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.is_cpu
        for tensor in dataset.tensors
    )


class _Rows(Sequence[Any]):
    """A batch's samples, not yet read. Any collate function can use it as a list."""

    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return [self.dataset[index] for index in self.indices[at]]
        return self.dataset[self.indices[at]]


class BatchIndexed(StandIn):
    """With `collate_rows`, reads a batch of a TensorDataset in one operation a tensor."""

    def __getitems__(self, indices: Sequence[int]) -> _Rows:
        return _Rows(self.__wrapped__, indices)


def collate_rows(samples: Any) -> Any:
    """Gives what `default_collate` gives."""
    if not isinstance(samples, _Rows):
        return default_collate(samples)
    dataset, indices = samples.dataset, samples.indices
    while isinstance(dataset, Subset):
        indices = [dataset.indices[i] for i in indices]
        dataset = cast(Any, dataset.dataset)
    rows = np.fromiter(indices, np.int64, len(indices))
    rows[rows < 0] += len(dataset)
    index = torch.from_numpy(rows)
    return [tensor.index_select(0, index).contiguous() for tensor in dataset.tensors]
