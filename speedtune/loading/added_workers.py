"""Keeps a loader that tuning gave its first workers close to the one that the user wrote.

Its sampler starts when it would have without workers, and a write that workers miss is reported.
"""

import warnings
from collections.abc import Iterator
from typing import Any

from speedtune._compat import dataloader
from speedtune._compat.dataloader import Loader
from speedtune.errors import SpeedtuneWarning
from speedtune.loading.build import order_name
from speedtune.loading.state_watch import BRIEF, StateWatch, data_of
from speedtune.notices import warning

_WRITTEN = "_speedtune_written"


class _CheckedIndices:
    """A loader with workers asks its sampler once for each batch that it hands out."""

    def __init__(self, indices: Iterator[Any], loader: Loader) -> None:
        self._indices, self._state = indices, vars(loader)
        self._watch: StateWatch | None = StateWatch(data_of(loader), BRIEF)

    def __next__(self) -> Any:
        if self._watch and (writes := self._watch.writes()):
            self._watch, self._state[_WRITTEN] = None, True
            text = warning("stale-batches", path=writes[0].path).text
            warnings.warn(text, SpeedtuneWarning, stacklevel=1)
        return next(self._indices)


def start_watched() -> Iterator[Any]:
    """Stored on a loader, and so in pickles. It holds no loader, so copies of one work too."""
    loader = dataloader.starting_loader()
    if vars(loader).get(_WRITTEN):
        return dataloader.start_epoch(dataloader.without_workers(loader))
    if not loader.num_workers or loader.persistent_workers:
        return dataloader.start_epoch(loader)
    sampler = getattr(loader, order_name(loader))
    indices = iter(sampler)
    epoch = dataloader.start_epoch(dataloader.without_subclass(loader, **{order_name(loader): ()}))
    dataloader.read_sampler_lazily(epoch, sampler, _CheckedIndices(indices, loader))
    return epoch


def guard_added_workers(loader: Loader) -> None:
    restarts_workers = loader.num_workers and not loader.persistent_workers
    if restarts_workers and not dataloader.has_own_iterator(loader):
        dataloader.replace_start(loader, start_watched)
