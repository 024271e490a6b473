"""An epoch of a stream, which is an IterableDataset.

A stream can't be taken up in the middle, so its settings change only between epochs. Each worker
reads its own share, and torch hands out the tasks. If added workers are lost, or their copy of the
data is stale, the script reads the rest of their shares itself.
"""

import pickle
import traceback
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from speedtune._compat import dataloader, workers
from speedtune._compat.dataloader import Loader
from speedtune.engine import reasons, stream_state
from speedtune.engine.engine import Engine
from speedtune.engine.epochs.epoch import Epoch
from speedtune.engine.epochs.stream_shares import Remainder, Share
from speedtune.engine.events import Reason, StreamCounted, WorkersLost
from speedtune.engine.seeding import AddedDraws
from speedtune.engine.workers.context import start_iterator
from speedtune.engine.workers.pool import UnsendableBatch, open_answer
from speedtune.engine.workers.report import Report
from speedtune.engine.writes import DataWatch
from speedtune.errors import last_line
from speedtune.notices import ORDER_DIFFERS

# A stream may stall while it fetches a shard, and taking that for a hang costs the epoch's speed.
_PATIENCE_SECONDS = 60.0
_MOST_MARKS = 2**20  # For each worker. A stream may have no end.


class _WorkersAreOut(Exception):
    """They must not give another batch. The argument is the `Reason`."""


def _state_was_taken(engine: Engine, path: str, has_workers: bool) -> None:
    harm = ". Until then, a checkpoint from this epoch repeats samples" if has_workers else ""
    reason = reasons.state_is_used(path, "the script has called it", harm)
    is_at_stake = has_workers or engine.settings.num_workers > 0
    engine.revert_to_baseline(reason, warn=is_at_stake, scope="every run")


class StreamEpoch(Epoch):
    def __init__(self, loader: Loader, engine: Engine) -> None:
        super().__init__(loader, engine)
        self._has_other_workers = False  # If so, each batch comes with a report.
        self._watch: DataWatch | None = None
        self._draws: AddedDraws | None = None
        self._given: int | None = None  # It is unknown for an epoch that was adopted.
        self._drew = False
        self._rest: list[tuple[Share, Any]] = []  # What workers have ended on, not yet batched.
        self._shares: list[Share] = []
        self._in_place: Iterator[Any] | None = None  # What is left of those, once workers are out.

    def start(self) -> None:
        engine = self._engine
        self._given = 0
        self.settings = engine.settings
        if max(1, self.settings.num_workers) != max(1, engine.baseline.num_workers):
            engine.note(ORDER_DIFFERS)
        if engine.changes_workers and self.settings.num_workers:
            self._start_other_workers()
        else:
            settings = self.settings
            if settings.persistent_workers:  # What they read ahead of a `break` may be lost.
                settings = settings.but(prefetch_factor=engine.baseline.prefetch_factor)
            self.torch_iterator = self._start_torch_iterator(settings)
            if self._loader.persistent_workers and engine.may_switch:
                self._watch = DataWatch(self._loader, thorough=False)
        part = stream_state.unfollowed_part(self._loader)
        if part:
            taken = partial(_state_was_taken, engine, part.path, self._has_other_workers)
            with suppress(TypeError):  # It allows no weak reference.
                stream_state.watch(part.thing, taken)

    def restart(self, loader: Loader) -> None:
        engine = self._engine
        self._given = 0
        self._rest = []
        self._shares = [Share() for _ in self._shares]
        if self._in_place is not None:
            return self._replace_workers()
        if engine.changes_workers and not self._has_other_workers:
            if self._watch is None:
                engine.revert_to_baseline(reasons.UNWATCHED_WORKERS)
            elif writes := self._watch.take_all_writes():
                engine.revert_to_baseline(reasons.frozen_in_workers(writes[0].path))
        if self._has_other_workers or not engine.changes_workers:
            super().restart(loader)
            return
        self._replace_workers()

    def _replace_workers(self) -> None:
        """Begins the epoch anew with the engine's settings, and draws no other seed for that."""
        generator = torch.Generator().manual_seed(dataloader.seed_of(self.torch_iterator))
        dataloader.end_workers(self.torch_iterator)
        self._loader = dataloader.copied(self._loader, generator=generator)
        self._has_other_workers = False
        self._in_place = None
        self._rest = []
        self.start()

    def _start_other_workers(self) -> None:
        engine = self._engine
        loader = self._loader
        are_added = engine.baseline.num_workers == 0
        tuned = engine.copy_with(loader, self.settings)
        # One reader ends on one short batch, so the samples that several end on are put together.
        whole_batch = (loader.batch_size or 0) if engine.baseline.num_workers <= 1 else 0
        if whole_batch:
            tuned = dataloader.copied(tuned, drop_last=False)
        self._draws = AddedDraws(loader, dataloader.peek_seed(loader)) if are_added else None
        setup = self._worker_setup(
            self.settings,
            salt=self._draws.salt if self._draws else (),
            reports=True,
            watches_writes=are_added,
            whole_batch=whole_batch,
        )
        self._watch = DataWatch(loader, thorough=True) if are_added else None
        engine.patience.seconds = max(engine.patience.seconds, _PATIENCE_SECONDS)
        with engine.handles.hidden():
            self.torch_iterator = start_iterator(tuned, setup, engine.patience)
        self._has_other_workers = True
        self._shares = [Share() for _ in range(self.settings.num_workers)]

    def _next_batch(self) -> Any:
        try:
            batch = self._uncounted_batch()
        except StopIteration:
            self._compare_count()
            raise
        if self._given is not None:
            self._given += 1
        return batch

    def _uncounted_batch(self) -> Any:
        if self._in_place is not None:
            return next(self._in_place)
        if not self._has_other_workers:
            return next(self.torch_iterator)
        try:
            return self._whole_batch()
        except WorkersLost as lost:
            self._engine.record_loss(lost)
            reason = None if self._given else reasons.workers_lost(lost)
            if self._given:
                self._engine.note(f"A worker {lost}, so the rest of that epoch has none.")
        except UnsendableBatch as error:
            reason = reasons.unsendable(error.cause)
        except _WorkersAreOut as out:
            reason = out.args[0]
        self._go_on_without_workers(reason)
        return self._uncounted_batch()

    def _go_on_without_workers(self, reason: Reason | None) -> None:
        """With a `reason`, later epochs have the baseline's settings."""
        if reason and self._engine.is_tuned:
            self._engine.revert_to_baseline(reason)
        if not self._given:
            return self._replace_workers()
        dataloader.end_workers(self.torch_iterator)
        self._watch = None
        remainder = Remainder(self._loader, self._shares, dataloader.seed_of(self.torch_iterator))
        loader = dataloader.without_workers(
            self._loader, dataset=remainder, generator=torch.Generator()
        )
        self._in_place = dataloader.start_epoch(loader)

    def _whole_batch(self) -> Any:
        writes = self._watch.take_writes() if self._watch else []
        if writes:
            raise _WorkersAreOut(reasons.stale_after(writes))
        size = self._loader.batch_size or 1
        while len(self._rest) < size:
            try:
                batch, report = self._from_workers()
            except StopIteration:
                if self._rest and not self._loader.drop_last:
                    break
                raise
            share = self._shares[report.worker_id]
            if len(share.marks) < _MOST_MARKS:
                share.marks.extend(report.marks)
            if report.rest is None:
                share.batches = report.fetched
                return batch
            samples = pickle.loads(report.rest)
            if len(samples) == size:  # Collating them has failed in the worker.
                share.batches = report.fetched
                return self._collated(samples)
            share.batches = report.fetched - 1
            self._rest += [(share, sample) for sample in samples]
        taken, self._rest = self._rest[:size], self._rest[size:]
        for share, _ in taken:
            share.last_samples += 1
        return self._collated([sample for _, sample in taken])

    def _collated(self, samples: list[Any]) -> Any:
        batch = self._loader.collate_fn(samples)
        return dataloader.pin_batch(batch) if dataloader.pins(self.torch_iterator) else batch

    def _from_workers(self) -> tuple[Any, Report]:
        try:
            answer = next(self.torch_iterator)
        except Exception as error:
            # torch can't pass on the error itself, and only that worker's share would end with it.
            if self._engine.baseline.num_workers or not workers.is_from_worker(error):
                raise
            traceback.clear_frames(error.__traceback__)
            raise _WorkersAreOut(reasons.stream_raised(last_line(error))) from None
        if self._watch:
            self._watch.note_loading()
        batch, report = open_answer(answer)
        share = self._shares[report.worker_id]
        share.random_states = share.random_states or report.random_states
        reason = self._fault_in(report)
        if reason:
            raise _WorkersAreOut(reason)
        self._drew |= bool(report.drew)
        if self._draws:
            self._draws.record(report.drew)
        return self._hand_over(batch, report), report

    def _fault_in(self, report: Report) -> Reason | None:
        if report.used_dead_end:
            return reasons.NEEDS_CONNECTION
        if report.scratch_file:
            return reasons.scratch_file(report.scratch_file)
        if report.sent:
            return reasons.loading_writes(report.sent)
        if report.wrote and not report.is_first:
            return reasons.loading_writes(report.wrote[0])
        if report.has_references:
            return reasons.HOLDS_OWN_OBJECTS
        path = self._engine.file_changes.changed(report, self.settings.queue_depth)
        return reasons.loop_writes(path) if path else None

    def _compare_count(self) -> None:
        """A stream that packs its samples into blocks drops what is left over in each worker."""
        engine, stream = self._engine, self._loader.dataset
        if self._given is None:
            return
        if self.settings.num_workers == engine.baseline.num_workers:
            engine.stream_batches = self._given
            engine.counted_stream = weakref.ref(stream)
            engine.on_event(StreamCounted(self._given))
            return
        is_same_stream = engine.counted_stream is None or engine.counted_stream() is stream
        should_match = engine.baseline.num_workers <= 1 < self.settings.num_workers
        own = engine.stream_batches
        differs = is_same_stream and should_match and own is not None and own != self._given
        if own and differs and engine.is_tuned and not self._drew:
            engine.revert_to_baseline(reasons.other_batch_count(own=own, tuned=self._given))
