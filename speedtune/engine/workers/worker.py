"""What runs in a worker process, around torch's own loop.

That loop takes an index from one queue, loads the batch, and puts it on another. `Worker` stands at
those two queues: it prepares each task on its way in, and reports on each batch on its way out.
"""

import array
import functools
import logging
import math
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

from speedtune._compat.fork_server import forget_server
from speedtune._compat.workers import (
    LoopArguments,
    is_batch,
    is_error,
    is_task,
    starts_another_epoch,
)
from speedtune.common.identity import hashed
from speedtune.common.stand_in import innermost
from speedtune.engine.seeding import BatchSeed, seed_batch
from speedtune.engine.workers.board import Board
from speedtune.engine.workers.log_records import LogRecords
from speedtune.engine.workers.observer import Observer
from speedtune.engine.workers.report import Report
from speedtune.engine.workers.sample_rows import SampleRows
from speedtune.isolation.clean_start import CleanStart, allow_children
from speedtune.isolation.reader_process import dumps
from speedtune.state.digests import sample_marks
from speedtune.state.generators import TransformGenerators
from speedtune.state.random_state import RandomState, global_states, seed_globals

logger = logging.getLogger(__name__)

_DIGEST_SHARE = 0.05
_FREE_DIGEST_SECONDS = 0.1
_OWN_REFERENCES = 3  # To a batch: torch's loop, its message, and the call that counts them.


class Task(NamedTuple):
    """What a `WorkerPool` asks of a worker."""

    index_list: Any  # What the sampler named for one batch: usually a list of indices.
    seed: BatchSeed | None
    is_spot_check: bool = False  # Whether the script will load it too.


@dataclass(frozen=True, kw_only=True)
class SeedsByPosition:
    """For `reproducible` where torch hands out the tasks, so that they carry no seed."""

    rank: int
    seed_uses: Mapping[int, int]  # The earlier epochs that had each seed.
    first_batch: int = 0  # Where an epoch resumes from a checkpoint, torch counts from 0 again.


@dataclass(frozen=True, kw_only=True)
class WorkerSetup:
    """How the workers of one epoch differ from torch's own. By default they don't."""

    reuse_buffers: bool = False
    native_threads: int | None = None
    fuse_transforms: bool = False
    board: Board | None = None  # Its switches then hold, in place of those three.
    runs_script: bool = True  # Whether one that is not forked imports the script again.
    reseeds_transforms: bool = False
    epoch_seed: int | None = None  # Replaces the one that torch drew for them.
    salt: tuple[int, ...] = ()  # Unless it is all zeros, they draw otherwise than that seed says.
    seeds_by_position: SeedsByPosition | None = None
    are_added: bool = False  # Whether they are not the baseline's. They then start clean.
    are_kept: bool = False  # Whether that is known at their start. Others may come to be kept.
    reports: bool = False  # Whether a batch arrives as `[batch, Report]`.
    watches_writes: bool = False  # Whether an `Observer` adds to each report.
    rows: SampleRows | None = None
    whole_batch: int = 0  # A stream's batch of fewer samples is sent uncollated, as `Report.rest`.


class ProcessSetup:
    """What is done once in a worker's process, however many epochs it serves."""

    def __init__(self, setup: WorkerSetup, clean_start: CleanStart | None) -> None:
        self.clean_start = clean_start
        self.dead_ends = clean_start.leave_script() if clean_start else None
        if clean_start and not setup.runs_script:  # The baseline's own workers could not either.
            forget_server()
            allow_children()
        self.log = LogRecords() if setup.are_added and setup.watches_writes else None


class Worker:
    """Changes the arguments of torch's loop, in the process that is about to run it.

    A process that is kept makes a new one for each epoch.
    """

    def __init__(self, setup: WorkerSetup, arguments: LoopArguments, process: ProcessSetup) -> None:
        self._setup = setup
        self._clean_start = process.clean_start
        self._dead_ends = process.dead_ends
        self._log = process.log
        self.is_set_up = False  # Whether the user's worker_init_fn has returned.
        self.init_has_seeded = False  # Whether that has changed a global generator.
        self._data = {"dataset": innermost(arguments.dataset), "collate_fn": arguments.collate_fn}
        self._worker_init_fn: Callable[[int], None] | None = arguments.worker_init_fn
        self._collate_fn = arguments.collate_fn
        self._report = Report(is_first=True)
        self._worker_id = arguments.worker_id
        self._fetched = 0
        self._began = time.perf_counter()
        self._digest_seconds = 0.0
        self._finished_epochs = 0  # Of a persistent worker.
        # These two are set once the user's worker_init_fn has run.
        self._random_state = RandomState()
        self._observer: Observer | None = None

        if setup.epoch_seed is not None:
            arguments.epoch_seed = setup.epoch_seed
        self._epoch_seed = arguments.epoch_seed
        arguments.worker_init_fn = self._start
        if setup.whole_batch:
            arguments.collate_fn = self._collate_if_whole

    def _start(self, worker_id: int) -> None:
        """torch calls this once it has seeded the global generators."""
        setup = self._setup
        info: Any = get_worker_info()
        seed = info.seed
        if self._clean_start:
            self._clean_start.ignore_handled_signals()  # Now that torch has set its own.
        observer = Observer(self._data, setup.rows) if setup.watches_writes else None
        if any(setup.salt):
            seed = int(hashed([seed, setup.salt])[:8], 16)
            seed_globals(seed)
        if setup.reseeds_transforms:
            TransformGenerators(self._data).seed(seed)
        self._random_state = RandomState()
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker_id)
            self.init_has_seeded = bool(self._random_state.changed())
            self._random_state = RandomState()
        if setup.reports and isinstance(self._data["dataset"], IterableDataset):
            self._report.random_states = global_states()
        if observer:
            observer.start()
            self._observer = observer
        self.is_set_up = True

    def stop(self) -> None:
        """For a process that goes on after this epoch."""
        if self._observer:
            self._observer.stop()

    @functools.cached_property
    def _transforms(self) -> TransformGenerators:
        """Finding them takes a walk through the data, which most workers never need."""
        return TransformGenerators(self._data)

    def before_loading(self, message: Any) -> Any:
        """Takes a message from the training process. Gives it as torch's loop expects it."""
        if starts_another_epoch(message):
            self._finished_epochs += 1
            self._fetched = 0
            if self._setup.reports:
                self._report.random_states = global_states()
        if not is_task(message):
            return message
        task_id, task = message
        if type(task) is not Task:
            task = Task(task, self._seed_by_position(task_id))
        if self._setup.rows:
            self._report.rows = self._setup.rows.digests(task.index_list)
        if task.seed:
            seed_batch(task.seed, self._transforms)
            self._random_state = self._random_state.now()  # Seeding is no draw of the data's.
        if task.is_spot_check:
            self._report.random_states = global_states()
        if self._observer:
            self._observer.before_loading()
        if self._clean_start:
            self._clean_start.ignored.clear()
        self._fetched += 1
        return task_id, task.index_list

    def _seed_by_position(self, task_id: int) -> BatchSeed | None:
        seeds = self._setup.seeds_by_position
        if seeds is None:
            return None
        return BatchSeed(
            epoch_seed=self._epoch_seed,
            rank=seeds.rank,
            seed_reuses=seeds.seed_uses.get(self._epoch_seed, 0) + self._finished_epochs,
            batch_index=task_id + (0 if self._finished_epochs else seeds.first_batch),
        )

    def _collate_if_whole(self, samples: list[Any]) -> Any:
        """The script collates a short batch with others, and one that fails for its error."""
        self._note_samples(samples)
        if len(samples) < self._setup.whole_batch and self._send_uncollated(samples):
            return None
        try:
            return self._collate_fn(samples)
        except Exception:
            if self._setup.watches_writes and self._send_uncollated(samples):
                return None
            raise

    def _send_uncollated(self, samples: list[Any]) -> bool:
        try:
            self._report.rest = dumps(samples)
        except Exception as error:  # Pickling hooks raise errors of every kind.
            logger.debug("a stream's samples can't be sent uncollated: %r", error)
        return self._report.rest is not None

    def _note_samples(self, samples: list[Any]) -> None:
        """It gives up for good where that would slow a quick stream down."""
        start = time.perf_counter()
        if self._digest_seconds <= _DIGEST_SHARE * (start - self._began) + _FREE_DIGEST_SECONDS:
            self._report.marks = array.array(
                "Q", [m for each in samples for m in sample_marks(each)]
            )
            self._digest_seconds += time.perf_counter() - start
        else:
            self._digest_seconds = math.inf

    def after_loading(self, message: Any) -> Any:
        """Takes what torch's loop would send to the training process. Adds the report."""
        used_dead_end = bool(self._dead_ends and self._dead_ends.were_used())
        if not self._setup.reports or not is_batch(message):
            if self._log and is_error(message):  # The script will load it again.
                self._log.take()
            elif self._log:
                self._log.handle_here()
            return message
        is_shared = sys.getrefcount(message[1]) > _OWN_REFERENCES
        task_id, batch = message
        report = self._report
        report.worker_id = self._worker_id
        report.fetched = self._fetched
        report.used_dead_end = used_dead_end
        report.was_signalled = bool(self._clean_start and self._clean_start.ignored)
        report.log_records = self._log.take() if self._log else None
        report.drew |= self._random_state.changed()
        if self._observer:
            self._observer.after_loading(report)
            if self._setup.are_added:  # A trial's batches are not the script's.
                batch = self._observer.make_sendable(batch, report, is_shared)
        self._report = Report(drew=report.drew)
        return task_id, [batch, report]
