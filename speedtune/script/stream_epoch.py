"""A stream's epoch under tuned settings, in as many batches as the script's own loader gives."""

import pickle
from collections.abc import Iterator
from typing import Any

import torch

from speedtune._compat import dataloader
from speedtune._compat.dataloader import Loader
from speedtune.loading.state_watch import BRIEF, THOROUGH, StateWatch, data_of
from speedtune.script import worker_safety
from speedtune.script.epochs import Epoch, Iterate
from speedtune.script.monitor import LoaderMonitor
from speedtune.script.worker_side import reporting


def _batches(epoch: Any, loader: Loader, monitor: LoaderMonitor) -> Iterator[Any]:
    """Each worker ends on a few samples. They are batched together, as one reader would have."""
    rest: list[Any] = []
    size = loader.batch_size or 1
    for batch, report in epoch:
        if report.wrote and monitor.settings != monitor.own:
            monitor.keep(worker_safety.loading_writes(report.wrote), warn=True)
        if report.rest is None:
            yield monitor.received(batch, report)
            continue
        rest += pickle.loads(monitor.received(report.rest, report))
        if len(rest) >= size:
            yield loader.collate_fn(rest[:size])
            del rest[:size]
    if rest and not loader.drop_last:
        yield loader.collate_fn(rest)


class StreamEpoch(Epoch):
    """A stream can't be taken up in the middle, so new settings wait for the next epoch."""

    def __init__(self, loader: Loader, monitor: LoaderMonitor) -> None:
        super().__init__(loader, monitor)
        self._tuned: Loader | None = None
        self._watch: StateWatch | None = None
        self.stock = None

    def restart(self, loader: Loader, iterate: Iterate) -> None:
        monitor = self._monitor
        resumes = loader.persistent_workers and self.stock is not None
        is_new = resumes and not self._tuned and monitor.settings != monitor.own
        if is_new and self._watch and (writes := self._watch.writes(everything=True)):
            monitor.keep(worker_safety.frozen_in_workers(writes[0].path))
        if not self._tuned and monitor.settings == monitor.own:
            self.stock = self._batches = iterate(loader)
            if loader.persistent_workers and not resumes:
                self._watch = StateWatch(data_of(loader), BRIEF)
            return
        if not self._tuned:
            self.settings, self._tuned = monitor.settings, self._copy()
            dataloader.end_persistent_workers(loader)
            if resumes:  # The script's own workers would have gone on without drawing a seed.
                self._tuned.generator = torch.Generator().manual_seed(
                    dataloader.seed_of(self.stock)
                )
        with monitor.handles.hidden():
            self.stock = iterate(self._tuned)
        self._tuned.generator = loader.generator
        self._batches = _batches(self.stock, self._loader, monitor)
        self._watch = None if monitor.own.num_workers else StateWatch(data_of(loader), THOROUGH)

    def _copy(self) -> Loader:
        monitor, loader = self._monitor, self._loader
        salt = None if monitor.own.num_workers else monitor.new_salt()
        if monitor.own.num_workers > 1 or not loader.batch_size:
            return reporting(monitor.tuned(loader), salt)
        return reporting(monitor.tuned(loader), salt, loader.batch_size, drop_last=False)

    def __next__(self) -> Any:
        monitor = self._monitor
        writes = self._watch.writes() if self._watch and not monitor.own.num_workers else []
        batch = next(self._batches)
        if writes and monitor.settings != monitor.own:
            monitor.keep(worker_safety.loop_writes(writes[0].path, late=True), warn=True)
        return batch
