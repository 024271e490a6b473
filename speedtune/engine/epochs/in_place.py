"""An epoch of a dataset with indices, whose baseline has no workers.

That baseline asks its sampler for one batch at a time, and loads it *in place*, in the training
process, from the data as it is at that moment. So does this epoch, except that workers may have
loaded the batch already. Theirs is used only if the sampler named the predicted indices and the
data is not seen to have changed. Otherwise the batch is loaded again.
"""

import logging
import time
import traceback
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from speedtune._compat import dataloader, workers
from speedtune.common.nested import leaves
from speedtune.engine import reasons
from speedtune.engine.epochs.epoch import Epoch, MissCounter
from speedtune.engine.events import BatchesDiscarded, Reason
from speedtune.engine.prediction.predictor import Predictor
from speedtune.engine.seeding import AddedDraws, as_in_a_worker
from speedtune.engine.workers.pool import open_answer
from speedtune.engine.workers.prefetcher import Prefetcher
from speedtune.engine.workers.sample_rows import SampleRows
from speedtune.engine.writes import DataWatch
from speedtune.errors import last_line
from speedtune.isolation.processes import forks
from speedtune.isolation.signals import is_from_signal_handler
from speedtune.notices import ROUNDING_DIFFERS
from speedtune.state.generators import TransformGenerators
from speedtune.state.state_watch import data_of

logger = logging.getLogger(__name__)

_NO_BATCH = object()  # None can be a batch.
_ROUNDING_TOLERANCE = 1e-3
_SLOWEST_WORKER = 10  # In times as long as the same batch takes in place.


class _LoadingRaised(Exception):
    """A worker has answered with an error in place of the batch."""


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {last_line(error)}"


@dataclass(frozen=True, kw_only=True)
class _AddedWorkers:
    """Workers, and the watches on the data that they took a copy of when they started."""

    prefetcher: Prefetcher
    watch: DataWatch
    rows: SampleRows
    draws: AddedDraws
    are_forked: bool


class InPlaceEpoch(Epoch):
    def start(self) -> None:
        self.adopt(self._start_torch_iterator(self._engine.baseline))

    def adopt(self, running: Any) -> None:
        self.torch_iterator = running
        self._fetch = dataloader.fetch_of(running)  # Loads a batch in place.
        self._pins = dataloader.pins(running)  # Whether that batch has to be pinned.
        self._batch_index = dataloader.batches_given(running)  # Of the batch that is due next.
        self._seed = self._first_batch_seed(self._batch_index)
        self._transforms = TransformGenerators(data_of(self._loader) if self._seed else {})
        self._predictor = Predictor(self._loader)
        self._workers: _AddedWorkers | None = None
        self._misses = MissCounter()

    def __next__(self) -> Any:
        engine = self._engine
        if self._batch_index == 0 and (engine.may_switch or engine.settings.num_workers):
            self._predictor.note_start()
        if self.settings is not engine.settings:
            self._switch_settings()
        try:
            if self.settings is engine.baseline and not engine.reproducible:
                engine.has_loaded_in_place = True
                return next(self.torch_iterator)
            # torch's iterator asks the real sampler, and calls `_batch_for` with its answer.
            return dataloader.next_through(self.torch_iterator, self._batch_for)
        except StopIteration:
            self._stop_workers()
            raise
        finally:
            self._batch_index += 1

    def _switch_settings(self) -> None:
        self._stop_workers()
        self.settings = self._engine.settings
        idle_iterator = self._start_idle_iterator(
            self._engine.baseline if self.settings.num_workers else self.settings
        )
        self._fetch = dataloader.fetch_of(idle_iterator)
        self._pins = dataloader.pins(idle_iterator)

    def _batch_for(self, index_list: Any) -> Any:
        if not self.settings.num_workers:
            return self._load_in_place(index_list)
        try:
            batch = self._from_workers(index_list)
        except _LoadingRaised as raised:  # The workers are well, and go on with the next batches.
            failure = str(raised)
        except BaseException as error:
            self._stop_workers()
            is_for_the_script = workers.is_timeout(error) or is_from_signal_handler(error)
            if is_for_the_script or not isinstance(error, Exception):
                raise
            failure = _describe(error)
        else:
            return self._load_in_place(index_list) if batch is _NO_BATCH else batch
        batch = self._load_in_place(index_list)  # If the data is at fault, this raises its error.
        self._stop_workers()
        self._engine.revert_to_baseline(reasons.worker_failed(failure))
        return batch

    def _load_in_place(self, index_list: Any) -> Any:
        self._engine.has_loaded_in_place = True
        seeded: Any = nullcontext()
        if self._seed:
            seeded = as_in_a_worker(self._seed.at(self._batch_index), self._transforms)
        with self._engine.handles.noting(self._loader.dataset), seeded:
            batch = self._fetch(index_list)
        return dataloader.pin_batch(batch) if self._pins else batch

    def _from_workers(self, index_list: Any) -> Any:
        """The batch that the sampler has just named, or `_NO_BATCH` if it is to be loaded here."""
        self._stop_workers_if_stale()
        added = self._set_workers_to(index_list)
        if added is None:
            return _NO_BATCH
        patience = self._engine.first_batch_patience
        if added.are_forked and not added.prefetcher.pool.shows_life(patience):
            return self._load_for_silent_workers(index_list, added)
        added.prefetcher.wait()
        answer = added.prefetcher.take()
        try:
            batch, report = open_answer(answer)
        except Exception as error:
            # torch's frames refer to the error, and that cycle would keep this epoch's workers.
            traceback.clear_frames(error.__traceback__)
            raise _LoadingRaised(_describe(error)) from None

        # The watch may be late for a large table, so this batch's own rows are compared too.
        changed_table = added.rows.changed(index_list, report.rows)
        if changed_table:
            self._stop_workers()
            self._record_miss(reasons.loop_writes(changed_table))
            return _NO_BATCH
        # See `Report` for the kinds of write.
        known = self._engine.setup_writes if report.is_first else set()
        wrote = [path for path in report.wrote if path not in known]
        if wrote:
            return self._load_again_for_writes(index_list, added, wrote, report.is_first)

        self._misses.record_hit()
        if not self._engine.reproducible:
            added.draws.record(report.drew)
        if report.filled and not self._engine.has_loaded_in_place:
            self._load_here_too(index_list, added)  # The script may look at what a first read sets.
        if not report.drew and not self._engine.has_checked_rounding:
            self._check_rounding(index_list, added, batch)
        return self._hand_over(batch, report)

    def _load_for_silent_workers(self, index_list: Any, added: _AddedWorkers) -> Any:
        """A fork has none of the script's threads, and may wait for one for ever. Loading the batch
        here tells that from data that is only slow."""
        start = time.perf_counter()
        batch = self._load_here_too(index_list, added)
        patience = _SLOWEST_WORKER * (time.perf_counter() - start)
        if added.prefetcher.pool.shows_life(patience):
            self._engine.first_batch_patience += patience
            added.prefetcher.wait()
            added.prefetcher.take()
        else:
            workers.terminate_workers(added.prefetcher.pool.worker_host)
            self._stop_workers()
            self._engine.revert_to_baseline(reasons.WORKERS_HANG)
        return batch

    def _stop_workers_if_stale(self) -> None:
        writes = self._workers.watch.take_writes() if self._workers else []
        if writes:
            self._stop_workers()
            seen_late = all(write.late for write in writes)
            reason = reasons.loop_writes(writes[0].path, seen_late=seen_late)
            self._record_miss(reason, is_final=seen_late)

    def _set_workers_to(self, index_list: Any) -> _AddedWorkers | None:
        """Sees to it that workers are running, and that their next batch is this one.

        Gives None if the baseline's settings are back instead.
        """
        engine = self._engine
        if self._workers is None:  # This is the first batch, or the last workers were stale.
            engine.check_globals(self._loader)
            if not engine.is_tuned:
                return None
            self._workers = self._start_workers()
            self._workers.prefetcher.reconcile([index_list])
        elif self._workers.prefetcher.reconcile([index_list]):  # The guess was right.
            return self._workers
        else:  # The guess was wrong, and the real batch has taken its place.
            self._predictor.forget_start()
            self._record_miss(reasons.UNPREDICTABLE)
            if not engine.is_tuned:
                return None
        prefetcher = self._workers.prefetcher
        prefetcher.submit_more()  # So that they have work while the prediction starts.
        sampler = dataloader.indices_of(self.torch_iterator)
        prefetcher.set_guesses(self._predictor.predict(sampler, named_count=self._batch_index + 1))
        return self._workers

    def _start_workers(self) -> _AddedWorkers:
        engine = self._engine
        watch = DataWatch(self._loader, thorough=True)
        rows = SampleRows(self._loader.dataset, watch.reached.objects)
        epoch_seed = dataloader.seed_of(self.torch_iterator)
        draws = AddedDraws(self._loader, epoch_seed, first_batch=self._batch_index)
        with engine.handles.hidden():
            prefetcher = self._start_prefetcher(salt=draws.salt, watches_writes=True, rows=rows)
        # The script can do without these workers, so a death must not raise in its step.
        workers.stop_torch_watching(prefetcher.pool.worker_host)
        prefetcher.next_seed = self._seed and self._seed.at(self._batch_index)
        return _AddedWorkers(
            prefetcher=prefetcher,
            watch=watch,
            rows=rows,
            draws=draws,
            are_forked=forks(self._loader.multiprocessing_context),
        )

    def close(self) -> None:
        self._stop_workers()

    def _stop_workers(self) -> None:
        added, self._workers = self._workers, None
        if added:
            added.prefetcher.close()

    def _record_miss(self, reason: Reason, *, is_final: bool = False) -> None:
        """Too many misses in quick succession, or a final one, restore the baseline's settings."""
        logger.debug("Batch %d was not loaded ahead: %s", self._batch_index, reason.text)
        self._misses.record_miss()
        if is_final or self._misses.are_too_many:
            self._engine.revert_to_baseline(reason)
        self._engine.on_event(BatchesDiscarded())
        if not self._engine.is_tuned:
            self._stop_workers()

    def _load_again_for_writes(
        self, index_list: Any, added: _AddedWorkers, wrote: list[str], is_first: bool
    ) -> Any:
        """The script has to see what loading this batch writes, so it loads the batch itself."""
        batch = self._load_in_place(index_list)
        wrote_here = added.watch.take_all_writes()
        if is_first and not wrote_here:  # That was only the worker setting itself up.
            self._engine.setup_writes.update(wrote)
        else:
            self._stop_workers()
            self._record_miss(reasons.loading_writes(wrote[0]))
        return batch

    def _load_here_too(self, index_list: Any, added: _AddedWorkers) -> Any:
        """Loads a batch that a worker has given already, for the sake of what that shows."""
        batch = self._load_in_place(index_list)
        if self._engine.leaves_handles_closed:
            self._engine.handles.drop()
        added.watch.take_all_writes()  # So that the next check does not blame the loop for them.
        return batch

    def _check_rounding(self, index_list: Any, added: _AddedWorkers, from_worker: Any) -> None:
        """Sums round differently on a worker's one thread than on several."""
        self._engine.has_checked_rounding = True
        theirs = _float_tensors(from_worker)
        if not theirs or torch.get_num_threads() == 1:
            return
        try:
            pairs = zip(theirs, _float_tensors(self._load_here_too(index_list, added)), strict=True)
            if any(_differ_by_rounding(one, other) for one, other in pairs):
                self._engine.note(ROUNDING_DIFFERS)
        except Exception as error:  # The worker's batch is good, whatever this one does.
            logger.debug("a batch could not be loaded again to compare its rounding: %r", error)


def _float_tensors(batch: Any) -> list[torch.Tensor]:
    tensors = (leaf for leaf in leaves(batch) if type(leaf) is torch.Tensor)
    return [tensor for tensor in tensors if tensor.is_floating_point() and not tensor.is_sparse]


def _differ_by_rounding(one: torch.Tensor, other: torch.Tensor) -> bool:
    return not one.equal(other) and one.allclose(other, _ROUNDING_TOLERANCE, _ROUNDING_TOLERANCE)
