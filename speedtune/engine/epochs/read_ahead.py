"""An epoch of a dataset with indices, whose baseline has workers.

That baseline asks its sampler a fixed number of batches early, and its workers see the data as it
was when they started. This epoch asks the sampler just as early, and starts its workers on the
same data.
"""

import collections
import enum
import logging
from collections.abc import Iterator, Sized
from contextlib import nullcontext, suppress
from typing import Any

from speedtune._compat import dataloader
from speedtune._compat.dataloader import Loader
from speedtune.common.ranks import own_rank
from speedtune.engine import reasons
from speedtune.engine.engine import Engine
from speedtune.engine.epochs.epoch import Epoch, MissCounter
from speedtune.engine.events import WorkersLost
from speedtune.engine.prediction.predictor import Predictor, can_fork
from speedtune.engine.prediction.replayed import can_replay
from speedtune.engine.seeding import BatchSeed, as_in_a_worker
from speedtune.engine.workers.board import differ_in_switches_only
from speedtune.engine.workers.held_objects import holds_any
from speedtune.engine.workers.pool import open_answer, used_dead_end
from speedtune.engine.workers.prefetcher import Prefetcher
from speedtune.engine.writes import DataWatch
from speedtune.isolation.processes import forks
from speedtune.loading.build import order_of
from speedtune.loading.sample_cache.cache import cache_of
from speedtune.notices import DRAWS_DIFFER
from speedtune.settings import Settings
from speedtune.state.generators import TransformGenerators
from speedtune.state.random_state import RandomState
from speedtune.state.watch.state_watch import data_of

logger = logging.getLogger(__name__)

_CLOSELY_WATCHED = 8  # So many of the batches that are loaded in place are watched closely.


class _Mode(enum.Enum):
    TORCH = "torch's own iterator reads the sampler and runs the workers"
    DRAINING = "after a switch in mid-epoch, torch's workers give what they had been asked for"
    PREFETCHER = "this epoch reads the sampler, and a Prefetcher runs the workers"
    IN_PLACE = "this epoch reads the sampler and loads, as the tuned settings have no workers"
    OVER = "its workers are kept for the next epoch"


def _can_have_other_depth(loader: Loader) -> bool:
    """With the baseline's number of workers, every draw has to stay as it is. A batch that is
    loaded in vain would shift a worker's later draws, so a longer queue is used only where that is
    unlikely: torch's own samplers, and workers that end with the epoch."""
    return can_replay(order_of(loader)) and not loader.persistent_workers


def can_apply(loader: Loader, now: Settings, wanted: Settings) -> bool:
    """Whether a running loader would ever get from `now` to `wanted`. Its own workers are replaced
    by as many only when an epoch begins, and never if they are persistent."""
    if not now.num_workers == wanted.num_workers == loader.num_workers > 0:
        return True
    if loader.persistent_workers:
        return differ_in_switches_only(now, wanted)
    return now.prefetch_factor == wanted.prefetch_factor or _can_have_other_depth(loader)


class ReadAheadEpoch(Epoch):
    _offers_workers = True
    _may_offer = False  # Not before it has started, nor after an error.

    def __init__(self, loader: Loader, engine: Engine) -> None:
        super().__init__(loader, engine)
        self._prefetcher: Prefetcher | None = None
        # Workers that get tasks once the present ones have given all that they were asked for.
        self._successor: tuple[Settings, Prefetcher] | None = None
        self._idle_iterator: Any = None  # Loads in place.
        self._watch: DataWatch | None = None  # None once new workers would see other data.
        self._mode = _Mode.TORCH
        self._sampler: Iterator[Any] = iter(())
        self._pending = collections.deque[Any]()  # Named by the sampler, and not yet given.
        self._given = 0  # To the script, in this epoch.
        self._epochs = 1
        self._seed: BatchSeed | None = None
        self._predictor = Predictor(loader)
        self._misses = MissCounter()
        self._losses = MissCounter()

    def start(self) -> None:
        engine = self._engine
        loads_in_place = not engine.settings.num_workers
        if engine.may_switch or self._loader.persistent_workers or loads_in_place:
            self._watch = DataWatch(self._loader, thorough=loads_in_place)
        if self._needs_prefetcher():
            # With workers, torch calls iter(sampler), draws the seed, and calls it again.
            # This iterator does the first two, and `_start_sampler` the third.
            no_workers = dataloader.without_workers(self._loader, pin_memory=False)
            self.torch_iterator = dataloader.start_epoch(no_workers)
            self._seed = self._first_batch_seed()
            self._start_sampler()
            self._start_loading()
        else:
            self.settings = engine.settings
            same_depth = self.settings.but(prefetch_factor=engine.baseline.prefetch_factor)
            seeds = self._seeds_by_position()
            with engine.handles.hidden():  # Those that an epoch without workers has opened.
                self.torch_iterator = self._start_torch_iterator(
                    same_depth, seeds_by_position=seeds
                )
            self._seed = self._first_batch_seed()
        self._may_offer = True

    def _needs_prefetcher(self) -> bool:
        engine = self._engine
        if engine.changes_workers:
            return True
        has_other_depth = engine.settings.prefetch_factor != engine.baseline.prefetch_factor
        return has_other_depth and _can_have_other_depth(self._loader)

    def restart(self, loader: Loader) -> None:
        self._epochs += 1
        self._given = 0
        self._misses = MissCounter()
        self._seed = self._first_batch_seed()
        if self._mode is _Mode.TORCH:
            super().restart(loader)
            return
        self._start_sampler()
        if self._successor:
            return self._take_over()
        if self.settings is not self._engine.settings and self._data_is_unchanged():
            self._start_loading()
            return
        cache = cache_of(self._engine.copy_with(self._loader, self.settings).dataset)
        if cache:
            cache.resume()
        self._predict()

    def _start_sampler(self) -> None:
        self._pending.clear()
        self._sampler = iter(order_of(self._loader))
        self._predictor.note_start()
        for _ in range(self._engine.baseline.queue_depth):
            self._ask_sampler()

    def _ask_sampler(self) -> None:
        with suppress(StopIteration):
            self._pending.append(next(self._sampler))

    def _start_loading(self) -> None:
        """With the engine's settings, from the first batch that is named and not yet given."""
        self._end_prefetchers()
        self.settings = self._engine.settings
        if not self.settings.num_workers:
            self._mode = _Mode.IN_PLACE
            self._idle_iterator = self._start_idle_iterator(self.settings)
            self._transforms = TransformGenerators(data_of(self._loader) if self._seed else {})
            self._start_standby()
            return
        self._mode = _Mode.PREFETCHER
        self._prefetcher = self._new_prefetcher()
        self._predict()

    def _new_prefetcher(self) -> Prefetcher:
        # Workers that start late must not repeat the draws of those that they replace.
        is_late = self._given > 0 or self._epochs > 1
        salt = (own_rank(), self._epochs, self._given) if is_late else ()
        return self._start_prefetcher(self._engine.settings, salt=salt)

    def _start_standby(self) -> None:
        """One idle worker keeps the data as it is now, in case the loop writes to it. One that
        is not forked would take seconds to start, and run the script again."""
        if not forks(self._loader.multiprocessing_context):
            return
        try:
            with self._engine.handles.hidden():
                self._prefetcher = self._start_prefetcher(self._engine.baseline.but(num_workers=1))
        except Exception as error:  # That may be why the loader has lost its workers.
            logger.debug("No worker stands by: %r", error)

    def _predict(self) -> None:
        assert self._prefetcher
        first = self._given
        self._prefetcher.drop_from(0)
        self._prefetcher.next_seed = self._seed and self._seed.at(first)
        self._prefetcher.reconcile(self._pending)
        self._prefetcher.submit_more()
        self._prefetcher.set_guesses(
            self._predictor.predict(self._sampler, first + len(self._pending))
        )

    def _next_batch(self) -> Any:
        """Some loops never ask for more than the last batch, so the workers are offered then."""
        if self._is_exhausted():  # The setting may have come only now.
            self._offer()
        try:
            batch = self._load_next()
        except BaseException:  # It may have cut a worker's message in half.
            self._may_offer = False
            raise
        if self._is_exhausted():
            self._offer()
        return batch

    def _is_exhausted(self) -> bool:
        if not self._engine.settings.keep_workers:
            return False
        if self._mode is _Mode.TORCH:
            return not dataloader.batches_under_way(self.torch_iterator)
        return self._mode is _Mode.PREFETCHER and not self._pending

    def _offer(self) -> None:
        """Lets the next epoch have the workers, if they are to be kept. This one is then over."""
        if self._successor or not self._may_offer:
            return
        if self._mode is _Mode.TORCH:
            is_busy = dataloader.batches_under_way(self.torch_iterator) > 0
            ended = self._offer_workers(self.torch_iterator, is_busy=is_busy)
            if ended is not None:
                self.torch_iterator = ended
                self._mode = _Mode.OVER
        elif self._mode is _Mode.PREFETCHER:
            assert self._prefetcher
            if self._offer_pool(self._prefetcher):
                self._mode = _Mode.OVER

    def _load_next(self) -> Any:
        if self._mode is _Mode.OVER:
            raise StopIteration
        if self.settings is not self._engine.settings:
            self._switch_if_safe()
        if self._mode is _Mode.TORCH:
            self._given += 1
            return next(self.torch_iterator)
        if self._mode is _Mode.DRAINING:
            if dataloader.batches_under_way(self.torch_iterator):
                self._count_batch()
                return next(self.torch_iterator)
            self._take_over()
        elif self._successor and self._prefetcher and self._prefetcher.is_drained:
            self._take_over()
        if not self._pending:
            self._end()
            raise StopIteration
        return self._load_in_place() if self._mode is _Mode.IN_PLACE else self._from_workers()

    def _count_batch(self) -> None:
        """torch asks the sampler for one more batch each time that it gives one, or its error."""
        self._given += 1
        self._ask_sampler()

    def _switch_if_safe(self) -> None:
        """The baseline's own workers stay to the epoch's end, unless another number is wanted."""
        engine, wanted = self._engine, self._engine.settings
        if self._successor or self._set_switches(wanted):
            return
        has_own_workers = self.settings.num_workers == engine.baseline.num_workers
        if has_own_workers and not engine.changes_workers:
            return
        with_depth = self.settings.but(prefetch_factor=wanted.prefetch_factor)
        if self._prefetcher and self._has_board and differ_in_switches_only(with_depth, wanted):
            self._prefetcher.set_depth(wanted.queue_depth)
            self.settings = with_depth
            self._set_switches(wanted)
            return
        is_worth_it = wanted.num_workers > 0 and (engine.changes_workers or engine.may_switch)
        if not is_worth_it or not can_fork() or not self._data_is_unchanged():
            return
        if self._mode is _Mode.IN_PLACE:
            return self._start_loading()
        # They start now, while the data is known to be the same. Two workers with one id must not
        # load at once, since they may share a scratch file.
        self._successor = wanted, self._new_prefetcher()
        if self._prefetcher:
            self._prefetcher.drain(self.settings.num_workers)
        else:  # Without its sampler, torch's iterator only finishes what it has queued.
            self._sampler = dataloader.indices_of(self.torch_iterator)
            dataloader.replace_indices(self.torch_iterator, iter(()))
            self._mode = _Mode.DRAINING

    def _take_over(self) -> None:
        assert self._successor
        dataloader.end_workers(self.torch_iterator)
        former = self._prefetcher
        self.settings, self._prefetcher = self._successor
        self._successor = None
        self._mode = _Mode.PREFETCHER
        if former:
            former.close()
        self._predict()

    def _end_prefetchers(self) -> None:
        successor = self._successor[1] if self._successor else None
        for prefetcher in filter(None, [self._prefetcher, successor]):
            prefetcher.close()
        self._prefetcher = self._successor = None

    def _data_is_unchanged(self) -> bool:
        """Whether new workers would get the same data as the baseline's have."""
        writes = self._watch.take_all_writes() if self._watch else []
        if writes:
            self._watch = None
            is_endless = not isinstance(order_of(self._loader), Sized)
            if (self._loader.persistent_workers or is_endless) and self._mode is _Mode.TORCH:
                reason = reasons.frozen_in_workers(writes[0].path)
                self._engine.revert_to_baseline(reason)
        return self._watch is not None

    def _from_workers(self) -> Any:
        prefetcher, engine = self._prefetcher, self._engine
        assert prefetcher
        if not prefetcher.reconcile(self._pending) and engine.is_tuned:
            self._misses.record_miss()
            self._predictor.forget_start()
            if self._misses.are_too_many:  # These workers finish the epoch, without guesses.
                engine.revert_to_baseline(reasons.UNPREDICTABLE)
            else:
                named = self._given + len(self._pending)
                prefetcher.set_guesses(self._predictor.predict(self._sampler, named))
        try:
            prefetcher.wait()
        except WorkersLost as lost:
            return self._from_new_workers(lost)
        self._misses.record_hit()
        self._losses.record_hit()
        answer = prefetcher.take()
        if used_dead_end(answer):
            engine.revert_to_baseline(reasons.NEEDS_CONNECTION)
            self._start_loading()
            return self._from_workers()
        self._pending.popleft()
        self._count_batch()
        has_own_count = self.settings.num_workers == engine.baseline.num_workers
        draws_differ = not has_own_count or prefetcher.has_wasted_work
        return self._hand_over(*open_answer(answer), draws_differ=draws_differ)

    def _from_new_workers(self, lost: WorkersLost) -> Any:
        """If they keep being lost, the baseline's own take over, to fare as they would have."""
        engine = self._engine
        engine.record_loss(lost)
        self._losses.record_miss()
        if engine.is_tuned and (self._losses.are_too_many or not engine.settings.num_workers):
            engine.revert_to_baseline(reasons.workers_lost(lost))
        self._start_loading()
        return self._from_workers()

    def _load_in_place(self) -> Any:
        engine = self._engine
        writes = self._watch.take_writes() if self._watch else []
        changes = [write for write in writes if not (write.fills or write.shared)]
        if changes:
            self._watch = None
            seen_late = self._prefetcher is None
            reason = reasons.unseen_by_own_workers(changes[0].path, seen_late=seen_late)
            engine.revert_to_baseline(reason)
            if not seen_late:
                return self._from_standby()
        seeded: Any = nullcontext()
        if self._seed:
            seeded = as_in_a_worker(self._seed.at(self._given), self._transforms)
        is_early = self._given < _CLOSELY_WATCHED
        random_state = RandomState() if is_early else None
        try:
            with engine.handles.noting(self._loader.dataset), seeded:
                batch = dataloader.load_batch(self._idle_iterator, self._pending[0])
        except Exception:
            self._pending.popleft()
            self._count_batch()
            raise
        if random_state and random_state.changed():
            engine.note(DRAWS_DIFFER)
        if self._given == 0 and self._prefetcher and self._holds_own_objects(batch):
            engine.revert_to_baseline(reasons.HOLDS_OWN_OBJECTS)
            return self._from_standby()
        self._pending.popleft()
        self._count_batch()
        return batch

    def _holds_own_objects(self, batch: Any) -> bool:
        return holds_any(batch, data_of(self._loader), is_sample=self._loader.batch_sampler is None)

    def _from_standby(self) -> Any:
        self._mode = _Mode.PREFETCHER
        self._predict()
        return self._from_workers()

    def close(self) -> None:
        super().close()
        if self._successor:
            self._successor[1].close()
        if self._prefetcher:
            self._prefetcher.close()

    def _end(self) -> None:
        if self._prefetcher and self._loader.persistent_workers:
            self._prefetcher.drop_from(0)
        else:
            self.close()
