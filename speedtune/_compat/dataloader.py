"""Copies a DataLoader, and reaches into the way that it runs an epoch."""

import copy
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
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


def without_workers(loader: Loader, **attributes: Any) -> Loader:
    """A copy that loads in this process."""
    return without_subclass(
        loader, num_workers=0, timeout=0, persistent_workers=False, **attributes
    )


def name_of_inner_loader(loader: Loader) -> str | None:
    """The attribute that holds another loader, or a running epoch of one."""
    kinds = (DataLoader, getattr(_torch, "_BaseDataLoaderIter", DataLoader))
    names = (name for name, value in vars(loader).items() if isinstance(value, kinds))
    return next((name for name in names if name != "_iterator"), None)


@guarded()
def has_own_iterator(loader: Loader, stock: type = DataLoader) -> bool:
    names = ("_get_iterator", "_index_sampler", "_auto_collation")
    return any(getattr(type(loader), name) is not getattr(stock, name) for name in names)


@guarded()
def start_epoch(loader: Loader) -> Iterator[Any]:
    """Starts the workers, whatever `__iter__` has been replaced with."""
    return type(loader)._get_iterator(loader)


def replace_start(loader: Loader, start: Callable[[], Iterator[Any]]) -> Callable[[], object]:
    """Has `iter(loader)` call `start` in place of `start_epoch`. Returns the undo."""
    vars(loader)["_get_iterator"] = start
    return lambda: vars(loader).pop("_get_iterator")


@guarded()
def starting_loader() -> Loader:
    """Inside a function that was given to `replace_start`: the loader that is calling it."""
    frame: Any = sys._getframe(1)  # Its own would refer to itself, and keep the epoch alive.
    while not isinstance(loader := frame.f_locals.get("self"), DataLoader):
        frame = frame.f_back
    return loader


def running_epoch() -> Any:
    """The innermost epoch without workers that is loading a batch in this thread, if any."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_name != "_next_data":
        frame = frame.f_back
    return frame and frame.f_locals.get("self")


@dataclass(frozen=True)
class RunningFetch:
    """The loading of one batch. A `fetcher` lasts for one epoch."""

    fetcher: Any
    seed: int
    number: int  # The batch's place in its epoch. Without workers, those that raised don't count.
    in_worker: bool

    @property
    def collate_fn(self) -> Any:
        return self.fetcher.collate_fn

    def after_collating(self, finish: Callable[[], object]) -> None:
        fetcher, stock = self.fetcher, self.collate_fn

        def collate(samples: Any) -> Any:
            fetcher.collate_fn = stock
            try:
                return stock(samples)
            finally:
                finish()

        fetcher.collate_fn = collate


@guarded()
def running_fetch() -> RunningFetch | None:
    """For a helper of a dataset's `__getitem__`: the fetch, if a loader made that call itself."""
    frame: Any = sys._getframe(3)  # Above this are guarded(), and the helper.
    frame = frame.f_back
    if not frame or frame.f_globals.get("__name__") != _torch._utils.fetch.__name__:
        return None
    fetcher = frame.f_locals["self"]
    while frame and frame.f_code.co_name not in ("_next_data", "_worker_loop"):
        frame = frame.f_back
    names = frame.f_locals if frame else {}
    if "base_seed" in names:
        return RunningFetch(fetcher, names["base_seed"], names["idx"], True)
    epoch: Any = names.get("self")
    return RunningFetch(fetcher, seed_of(epoch), epoch._num_yielded, False) if frame else None


@guarded()
def go_on_from(epoch: Any, earlier: Any) -> None:
    """`epoch` takes the seed and the count of batches of the one whose place it takes."""
    epoch._base_seed, epoch._num_yielded = earlier._base_seed, earlier._num_yielded


@guarded()
def seed_of(epoch: Any) -> int:
    """What its workers' seeds are made from."""
    return int(epoch._base_seed)


@guarded()
def batches_given(epoch: Any) -> int:
    """It counts those before the checkpoint that it resumed from."""
    return int(epoch._num_yielded)


@guarded()
def pins(epoch: Any) -> bool:
    return bool(epoch._pin_memory)


@guarded()
def indices_of(epoch: Any) -> Iterator[Any]:
    """The running sampler. Each item is what one batch is loaded from."""
    indices: Iterator[Any] = epoch._sampler_iter
    return indices


def replace_indices(epoch: Any, indices: Any) -> None:
    """The epoch still gives the batches that it has asked its workers for, and then these."""
    epoch._sampler_iter = indices


@guarded()
def read_sampler_lazily(
    epoch: Any, sampler: Any, indices: Any, give: Callable[[Any, Fetch], Any]
) -> None:
    """For an epoch with workers and an empty sampler. It takes `indices`, which come from
    `sampler`, but only once it is asked for a batch, as an epoch without workers would.

    Each batch comes from `give(epoch, receive)`, where `receive(epoch)` is the workers' next one.
    """
    alive = weakref.ref(epoch)  # A cycle would keep its workers running after a `break`.
    stock, unasked = (
        type(epoch)._next_data,
        iter(range(epoch._prefetch_factor * epoch._num_workers)),
    )

    def next_data() -> Any:
        own: Any = alive()
        for _ in unasked:
            own._try_put_index()
        return give(own, stock)

    vars(epoch).update(_index_sampler=sampler, _sampler_iter=indices, _next_data=next_data)


def load_batch(epoch: Any, index: Any) -> Any:
    """Has an epoch without workers load this batch, leaving its sampler where it is."""
    indices = indices_of(epoch)
    replace_indices(epoch, iter([index]))
    try:
        return next(epoch)
    finally:
        replace_indices(epoch, indices)


@guarded()
def fetch_of(epoch: Any) -> Fetch:
    """What loads a batch in an epoch without workers."""
    fetch: Fetch = epoch._dataset_fetcher.fetch
    return fetch


def next_through(epoch: Any, fetch: Fetch, pin: bool) -> Any:
    """The next batch of an epoch without workers, with `fetch(index)` to load it. The epoch reads
    its sampler and keeps its counts as ever, so what it saves in a checkpoint stays true."""
    own = epoch._dataset_fetcher, epoch._pin_memory
    epoch._dataset_fetcher, epoch._pin_memory = SimpleNamespace(fetch=fetch), pin
    try:
        return next(epoch)
    finally:
        epoch._dataset_fetcher, epoch._pin_memory = own


@guarded()
def ask_for_batch(epoch: Any, index: Any) -> None:
    """Hands one batch to the workers of an epoch whose own sampler is empty."""
    replace_indices(epoch, iter([index]))
    epoch._try_put_index()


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
def worker_arguments(loop: Callable[..., object], args: tuple[Any, ...]) -> tuple[int, Any]:
    """From what a worker is about to be started with: its seed, and its dataset and collate_fn."""
    _, dataset, _, _, _, _, collate_fn, _, base_seed, _, worker, *_ = args
    is_held = "dataset_holder" in inspect.signature(loop).parameters
    return base_seed + worker, {
        "dataset": dataset[0] if is_held else dataset,
        "collate_fn": collate_fn,
    }


@guarded()
def pin_batch(batch: Any) -> Any:
    return _torch._utils.pin_memory.pin_memory(batch)
