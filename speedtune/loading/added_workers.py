"""Keeps a loader that tuning gave its first workers close to the one that the user wrote.

Its sampler starts when it would have without workers. After a write that workers would miss, it
loads without them.
"""

import collections
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from speedtune._compat import dataloader, workers
from speedtune._compat.dataloader import Fetch, Loader
from speedtune.errors import SpeedtuneWarning
from speedtune.loading.build import has_custom_order, is_stream, order_name
from speedtune.loading.kept_batches import KeptBatches
from speedtune.notices import warning
from speedtune.state.module_state import changed, module_state
from speedtune.state.state_watch import BRIEF, StateWatch, Write, data_of

_WRITTEN, _KEPT, _IMPORTED = "_speedtune_written", "_speedtune_kept", "_speedtune_imported"


class _WatchedEpoch:
    """Stands between an epoch and its sampler, and so knows which batches the workers have."""

    def __init__(self, indices: Iterator[Any], loader: Loader) -> None:
        self._indices, self._loader, self._asked = indices, loader, collections.deque[Any]()
        self._data: StateWatch | None = StateWatch(data_of(loader), BRIEF)
        order = {"sampler": getattr(loader, order_name(loader))}
        self._order = StateWatch(order, BRIEF) if has_custom_order(loader) else None
        self._local: Iterator[Any] | None = None
        self._kept = vars(loader).setdefault(_KEPT, KeptBatches())

    def __next__(self) -> Any:
        try:
            self._asked.append(next(self._indices))
        finally:
            if self._order:
                self._order.writes()  # These are the sampler's own.
        return self._asked[-1]

    def give(self, epoch: Any, receive: Fetch) -> Any:
        if self._data:
            fed = self._order.writes() if self._order else []
            if writes := self._data.writes():
                self._give_up(epoch, writes[0], writes[0].late)
            elif writes := [each for each in fed if each.users and not each.late]:
                self._give_up(epoch, writes[0], True)
        if self._local is None:
            if self._asked:
                self._asked.popleft()
            return self._kept.release(receive(epoch))
        index = self._asked.popleft() if self._asked else next(self._indices)
        return dataloader.load_batch(self._local, index)

    def _give_up(self, epoch: Any, write: Write, some_missed_it: bool) -> None:
        loader, self._data, self._order = self._loader, None, None
        vars(loader)[_WRITTEN] = True
        effect = "The rest of this epoch misses the change, and later ones load without workers"
        if not is_stream(loader) and getattr(loader, "in_order", True):
            workers.stop_workers(epoch)
            idle = {"generator": torch.Generator(), order_name(loader): ()}
            self._local = dataloader.start_epoch(dataloader.without_workers(loader, **idle))
            dataloader.go_on_from(self._local, epoch)
            effect = "The loader goes on without workers"
            effect += ", after some batches that missed the change" * some_missed_it
        text = warning("stale-batches", path=write.path, effect=effect).text
        warnings.warn(text, SpeedtuneWarning, stacklevel=1)


def start_watched() -> Iterator[Any]:
    """Stored on a loader, and so in pickles. It holds no loader, so copies of one work too."""
    loader = dataloader.starting_loader()
    imported = vars(loader).get(_IMPORTED)
    if imported and (paths := changed(imported, module_state(loader))):
        vars(loader).update({_WRITTEN: True, _IMPORTED: None})
        text = warning("module-state", path=paths[0], limit="0 workers").text
        warnings.warn(text, SpeedtuneWarning, stacklevel=1)
    if vars(loader).get(_WRITTEN):
        return dataloader.start_epoch(dataloader.without_workers(loader))
    if not loader.num_workers or loader.persistent_workers:
        return dataloader.start_epoch(loader)
    sampler = getattr(loader, order_name(loader))
    indices = iter(sampler)
    epoch = dataloader.start_epoch(dataloader.without_subclass(loader, **{order_name(loader): ()}))
    watched = _WatchedEpoch(indices, loader)
    dataloader.read_sampler_lazily(epoch, sampler, watched, watched.give)
    return epoch


def guard_added_workers(loader: Loader, forks: bool) -> None:
    restarts_workers = loader.num_workers and not loader.persistent_workers
    if restarts_workers and not dataloader.has_own_iterator(loader):
        vars(loader)[_IMPORTED] = None if forks else module_state(loader)
        dataloader.replace_start(loader, start_watched)
