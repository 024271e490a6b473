"""A stream's epoch under tuned settings, in as many batches as the script's own loader gives."""

import pickle
import weakref
from dataclasses import replace
from typing import Any

import torch

from speedtune._compat import dataloader, workers
from speedtune._compat.dataloader import Loader
from speedtune.script import worker_safety
from speedtune.script.epochs import Epoch, Iterate
from speedtune.script.monitor import LoaderMonitor
from speedtune.script.worker_side import reporting
from speedtune.state.state_watch import BRIEF, THOROUGH, StateWatch, data_of


class _EvenBatches:
    """Each worker ends on a few samples. They are batched together, as one reader would have.

    It is no generator, since a script may catch a batch's error and go on.
    """

    def __init__(self, epoch: Any, loader: Loader, monitor: LoaderMonitor) -> None:
        self._epoch, self._loader, self._monitor = epoch, loader, monitor
        self._rest: list[Any] = []
        self.drew = False

    def __next__(self) -> Any:
        monitor, size = self._monitor, self._loader.batch_size or 1
        while len(self._rest) < size:
            try:
                batch, report = next(self._epoch)
            except StopIteration:
                if self._rest and not self._loader.drop_last:
                    break
                raise
            self.drew |= report.drew
            if report.wrote and not report.is_first and monitor.settings != monitor.own:
                monitor.keep(worker_safety.loading_writes(report.wrote[0]), warn=True)
            if report.rest is None:
                return monitor.received(batch, report)
            self._rest += pickle.loads(monitor.received(report.rest, report))
        samples, self._rest = self._rest[:size], self._rest[size:]
        return self._loader.collate_fn(samples)


class StreamEpoch(Epoch):
    """A stream can't be taken up in the middle, so new settings wait for the next epoch."""

    def __init__(self, loader: Loader, monitor: LoaderMonitor) -> None:
        super().__init__(loader, monitor)
        self._tuned: Loader | None = None
        self._watch: StateWatch | None = None
        self._batches: Any = None
        self.stock = None

    def restart(self, loader: Loader, iterate: Iterate) -> None:
        monitor, self._given = self._monitor, 0
        resumes = loader.persistent_workers and self.stock is not None
        is_new = resumes and not self.took_over and monitor.settings != monitor.own
        if is_new and not self._watch:
            monitor.keep("its persistent workers were running before speedtune looked at its data")
        elif is_new and self._watch and (writes := self._watch.writes(everything=True)):
            monitor.keep(worker_safety.frozen_in_workers(writes[0].path))
        if not self.took_over and monitor.settings == monitor.own:
            self.stock = self._batches = iterate(loader)
            if loader.persistent_workers and not (resumes or self.is_adopted):
                self._watch = StateWatch(data_of(loader), BRIEF)
            return
        if not self.took_over:
            self.settings, self._tuned, self.took_over = monitor.settings, self._copy(), True
            dataloader.end_persistent_workers(loader)
            if resumes:  # The script's own workers would have gone on without drawing a seed.
                self._tuned.generator = torch.Generator().manual_seed(
                    dataloader.seed_of(self.stock)
                )
        assert self._tuned is not None
        with monitor.handles.hidden():
            self.stock = iterate(self._tuned)
        if self._tuned.num_workers:
            workers.end_workers_at_exit(self.stock)
        self._tuned.generator = loader.generator
        self._batches = _EvenBatches(self.stock, self._loader, monitor)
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
        try:
            batch = next(self._batches)
        except StopIteration:
            self._compare_count()
            raise
        self._given += 1
        if writes and monitor.settings != monitor.own:
            monitor.keep(worker_safety.loop_writes(writes[0].path, late=True), warn=True)
        return batch

    def _compare_count(self) -> None:
        monitor, log, stream = self._monitor, self._monitor.log, self._loader.dataset
        if not self.took_over:
            monitor.own_epoch = None if self.is_adopted else (weakref.ref(stream), self._given)
            if log.earlier.pick and monitor.own_epoch:
                log.remember(replace(log.earlier, own_batches=self._given))
        elif monitor.settings != monitor.own and not self._batches.drew:
            earlier, count = monitor.own_epoch or (weakref.ref(stream), log.earlier.own_batches)
            is_evened = monitor.own.num_workers <= 1 < self.settings.num_workers
            if is_evened and earlier() is stream and count and count != self._given:
                monitor.keep(worker_safety.other_count(count, self._given), warn=True)
