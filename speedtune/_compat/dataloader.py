"""Copies a DataLoader, and reaches into the way that it runs an epoch."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, dataloader

from speedtune._compat.contracts import guarded

Loader = DataLoader[Any]
Fetch = Callable[[Any], Any]
_torch: Any = dataloader


def copied(loader: Loader, **attributes: Any) -> Loader:
    """A copy with other attributes, those that DataLoader freezes included, and no workers."""
    if "multiprocessing_context" in attributes:
        context = attributes.pop("multiprocessing_context")
        attributes["_DataLoader__multiprocessing_context"] = context
    twin = copy.copy(loader)
    vars(twin).update(attributes, _iterator=None)
    return twin


def without_subclass(loader: Loader, **attributes: Any) -> Loader:
    """A copy that runs only DataLoader's own part of an epoch."""
    twin = object.__new__(DataLoader)
    vars(twin).update(vars(loader), _iterator=None, **attributes)
    return twin


def name_of_inner_loader(loader: Loader) -> str | None:
    """The attribute that holds another loader, or a running epoch of one."""
    kinds = (DataLoader, getattr(_torch, "_BaseDataLoaderIter", DataLoader))
    names = (name for name, value in vars(loader).items() if isinstance(value, kinds))
    return next((name for name in names if name != "_iterator"), None)


@guarded()
def has_own_iterator(loader: Loader) -> bool:
    names = ("_get_iterator", "_index_sampler", "_auto_collation")
    return any(getattr(type(loader), name) is not getattr(DataLoader, name) for name in names)


@guarded()
def start_epoch(loader: Loader) -> Iterator[Any]:
    """Starts the workers, whatever `__iter__` has been replaced with."""
    return type(loader)._get_iterator(loader)


def replace_start(loader: Loader, start: Callable[[], Iterator[Any]]) -> Callable[[], object]:
    """Has `iter(loader)` call `start` in place of `start_epoch`. Returns the undo."""
    vars(loader)["_get_iterator"] = start
    return lambda: vars(loader).pop("_get_iterator")


@guarded()
def take_over_sampler(epoch: Any) -> tuple[Iterator[Any], int]:
    """The indices that a running epoch has not asked for, and its seed. It ends without them."""
    indices, seed = epoch._sampler_iter, epoch._base_seed
    epoch._sampler_iter = iter(())
    return indices, seed


def end_persistent_workers(loader: Loader) -> None:
    vars(loader)["_iterator"] = None


@guarded()
def wrap_next_fetcher(wrap: Callable[[Any, Any, Fetch], tuple[Any, Fetch]]) -> Callable[[], None]:
    """`wrap(dataset, source, fetch)` replaces the last two in this process's next epoch.

    `fetch` loads one batch from `source`, which is the dataset or a stream's iterator. A loader
    inside the dataset starts later, and is left alone. Returns the undo.
    """
    stock = _torch._DatasetKind.create_fetcher

    @guarded()
    def create_fetcher(*args: Any, **kwargs: Any) -> Any:
        undo()
        fetcher = stock(*args, **kwargs)
        name = "dataset_iter" if isinstance(fetcher.dataset, IterableDataset) else "dataset"
        source, fetcher.fetch = wrap(fetcher.dataset, getattr(fetcher, name), fetcher.fetch)
        setattr(fetcher, name, source)
        return fetcher

    def undo() -> None:
        _torch._DatasetKind.create_fetcher = staticmethod(stock)

    _torch._DatasetKind.create_fetcher = staticmethod(create_fetcher)
    return undo


@guarded()
def pin_batch(batch: Any) -> Any:
    return _torch._utils.pin_memory.pin_memory(batch)
