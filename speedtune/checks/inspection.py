"""Runs the checks that decide how many workers a loader can have. Only children read samples."""

import logging
import multiprocessing
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import default_collate

from speedtune._compat import torchdata
from speedtune._compat.dataloader import Loader
from speedtune.checks.batch_counts import why_count_matters
from speedtune.checks.batched_maps import batched_maps, packing_map
from speedtune.checks.findings import Findings
from speedtune.checks.order import draw, some_slots
from speedtune.checks.sample_costs import SampleCosts, time_samples
from speedtune.checks.shared_buffers import MOST_BYTES, pinned_sizes, written_array
from speedtune.checks.side_effects import advanced_counter, shared_counters
from speedtune.checks.source_kinds import guard_for
from speedtune.checks.stream_code import removing_function
from speedtune.checks.stream_steps import find_cut
from speedtune.checks.worker_checks import WorkerChecks
from speedtune.errors import Unmeasurable, UsageError, WorkloadError, last_line
from speedtune.isolation import descriptors
from speedtune.isolation.guard.bad_samples import is_lost_connection
from speedtune.isolation.guard.file_watch import FIX
from speedtune.isolation.guard.stopping import ChangesSource
from speedtune.isolation.processes import start_method
from speedtune.isolation.read_samples import become_worker
from speedtune.isolation.reader_process import Reader
from speedtune.isolation.retries import try_twice
from speedtune.loading.build import can_index_batches, is_stream, reseeds_transforms, why_fixed
from speedtune.loading.samplers import Indices
from speedtune.machine.device import accelerator_is_started
from speedtune.machine.limits import Limits
from speedtune.records.budget import Budget, Share
from speedtune.settings import Settings
from speedtune.state.module_state import module_state
from speedtune.state.shared_state import find_shared_state

logger = logging.getLogger(__name__)

FIRST_LOOK_SAMPLES = 1000  # At most.
_FIRST_LOOK_SECONDS = 0.15  # Likewise.
_REPEATED_SAMPLES = 16  # At most. A coin falls the same way for all of them once in 65,536 times.
_REPEAT_SHARE = 1 / 100  # Of the budget, for one pass over those.


@dataclass(frozen=True, kw_only=True)
class Use:
    """How the loader is used, which decides what has to be checked."""

    workers_are_searched: bool = True  # Otherwise their effects are what the user asked for.
    had_workers: bool = False
    in_script: bool = False
    # Whether the engine will hand out the tasks and even out a stream's ends, and not torchdata.
    is_corrected: bool = False
    own_files: bool = False  # Whether any workers will get their own positions in open files.
    reproducible: bool = False


class SampleKeys(NamedTuple):
    """The keys of single samples, and the slot of each in the order, where they have one."""

    keys: Sequence[Any]
    slots: Indices | None = None

    def first(self, count: int) -> "SampleKeys":
        return SampleKeys(self.keys[:count], None if self.slots is None else self.slots[:count])


def _device_is_started(loader: Loader) -> bool:
    return accelerator_is_started()


class Inspection:
    """`check` fills in `findings`. It starts the child `reader`, which lasts as long as `stack`.

    `own` are the user's settings.
    """

    def __init__(
        self, stack: ExitStack, loader: Loader, own: Settings, budget: Budget, use: Use
    ) -> None:
        self.loader = loader
        self.own = own
        self.budget = budget
        self.use = use
        self.method = start_method(loader.multiprocessing_context)
        # In a child that is not forked, as the baseline's workers do. Those from a flag don't.
        self.runs_script = use.had_workers if use.in_script else own.num_workers > 0
        self.findings = Findings()
        self.passed_errors: list[str] = []  # Of reads that worked when they were tried again.
        self.init_seconds = 0.0  # What the worker_init_fn took.
        self._stack = stack
        if own.num_workers and (loader.worker_init_fn or own.persistent_workers or use.in_script):
            self.findings.least_workers = 1

    def check(self, limits: Limits, may_persist: bool) -> None:
        """Raises `Unmeasurable` if no child can read the dataset."""
        self._start()
        self.order = self.reader.call(draw)
        if self.order.epoch_samples == 0:
            raise UsageError("The loader gives no samples. Check the dataset and the sampler.")
        self._refuse_shared_writes()
        self._refuse_pinned_writes()
        self.seen, self.samples_read = self._first_look()
        if self.seen.on_device:
            raise self.on_device("a sample")

        checks = WorkerChecks(
            loader=self.loader,
            own=self.own,
            shared=self.shared,
            seen=self.seen,
            keys=self.samples_read.keys,
            reader=self.reader,
            new_reader=self.new_reader,
            findings=self.findings,
        )
        use = self.use
        if self.method == "fork":
            own_files = use.own_files and not self.guard.in_order
            made_files = bool(self.guard.journal.first("made"))
            self._try_twice(partial(checks.handles, own_files, made_files))
        else:
            checks.module_state(self._imported, use.had_workers)
        if is_stream(self.loader):
            self._check_stream(checks)
        reseeds = use.reproducible or reseeds_transforms(self.loader)
        checks.generators(reseeds)
        if use.workers_are_searched:
            if self.loader.worker_init_fn and not use.had_workers:
                checks.worker_init()
            checks.buffered_writes()
            self._try_twice(checks.scratch_memory)
            is_torchdatas = torchdata.is_stateful(self.loader) or not use.is_corrected
            rewinds = is_torchdatas and hasattr(self.loader.dataset, "load_state_dict")
            self._try_twice(partial(checks.carried_state, *self._repeated_keys(), reseeds, rewinds))
        # Whether a sample that one process has read is then quicker in every other.
        self.warms_up = checks.repeats(self.order.epoch_samples, limits.memory_bytes, may_persist)
        logger.debug("Checked %s: %s", type(self.loader.dataset).__name__, self.findings)

    def _check_stream(self, checks: WorkerChecks) -> None:
        use = self.use
        if cut := find_cut(self.loader):
            self.findings.stay(self.own.num_workers, "stream-cut", cut=cut)
            return
        if use.workers_are_searched and (function := removing_function(self.loader.dataset)):
            # Tuning may never get that far, and workers would before the loop has had the samples.
            raise ChangesSource(f"remove or move files, in {function}. {FIX}")
        count_matters = None
        if use.workers_are_searched or self.loader.drop_last:
            ends_are_merged = use.is_corrected and self.own.num_workers <= 1
            count_matters = why_count_matters(
                self.loader, ends_are_merged, self._packing_map(), self.own.num_workers
            )
        seconds = Share.STREAM_CHECK * self.budget.seconds
        is_sized = self.order.epoch_samples is not None
        self._try_twice(partial(checks.stream, seconds, is_sized, count_matters))
        if use.reproducible and use.workers_are_searched:  # A stream's order follows its workers.
            workers = int(min(self.own.num_workers, self.findings.most_workers))
            self.findings.least_workers = self.findings.most_workers = workers

    def _packing_map(self) -> str | None:
        if not batched_maps(self.loader):
            return None
        with self.new_reader() as reader:
            return reader.call(packing_map)

    def _refuse_shared_writes(self) -> None:
        """A stream may keep its place, or a cache, in memory that all processes share."""
        if self.guard.in_order and self.shared.writable:
            act = f"be able to write to {self.shared.writable[0]}"
            raise ChangesSource(f"{act}. Open it with readonly=True, or set num_workers yourself")
        if self.guard.in_order and not self.guard.divides and shared_counters(self.loader):
            with self.new_reader() as reader:
                path = reader.call(advanced_counter, self._first_keys().keys[:1])
            if path:
                act = f"advance {path}, which all processes share"
                raise ChangesSource(f"{act}. Set num_workers yourself")

    def _refuse_pinned_writes(self) -> None:
        """A child's write to pinned memory would reach the script, and every other worker."""
        sizes = {} if self.use.had_workers else pinned_sizes(self.loader)
        if not sizes or can_index_batches(self.loader):  # The second only slices its tensors.
            return
        path: str | None = max(sizes, key=sizes.__getitem__)
        if sum(sizes.values()) <= MOST_BYTES:
            with self.new_reader() as reader:
                path = reader.call(written_array, self._first_keys().keys, set(sizes))
        if path:
            raise Unmeasurable(
                f"{path} is in pinned memory, which workers would share. Keep it in ordinary "
                "memory, and give the loader pin_memory=True."
            )

    def _repeated_keys(self) -> tuple[Sequence[Any], Sequence[Any]]:
        """As many samples as there is time to read again and again, and a batch to collate."""
        affordable = int(_REPEAT_SHARE * self.budget.seconds / (self.seen.typical_seconds + 1e-9))
        count = min(_REPEATED_SAMPLES, max(affordable, min(4, 3 * affordable), 1))
        size = self.own.batch_size or 0
        batch: Sequence[Any] = range(size)
        if not is_stream(self.loader):
            slots = np.arange(min(size or self.has_own_batches, self.order.slot_count))
            batch = self.keys_in(slots, FIRST_LOOK_SAMPLES).keys
        is_whole = size <= len(batch) < FIRST_LOOK_SAMPLES
        collates = is_whole and len(batch) <= 3 * affordable
        if not collates or self.loader.collate_fn is default_collate:
            batch = ()
        keys = range(count) if is_stream(self.loader) else self.samples_read.keys[:count]
        return keys, batch

    @property
    def flaky_read(self) -> str:
        """The error of a read that worked when it was tried again, if there was one."""
        return self.guard.journal.first("flaky") or max(self.passed_errors, default="")

    def _try_twice(self, check: Callable[[], None]) -> None:
        """For checks that start children of their own."""
        try_twice(check, self.passed_errors)

    def _start(self) -> None:
        if reason := why_fixed(self.loader):
            raise Unmeasurable(reason)
        if multiprocessing.current_process().daemon:
            raise Unmeasurable("a daemon process can't start workers. Tune outside the pool.", True)
        self.shared = find_shared_state(self.loader)
        self.inherited = descriptors.inherited(()) if self.method == "fork" else {}
        self.guard = self._stack.enter_context(guard_for(self.loader))
        self._start_reader()

    def new_reader(self, loader: Loader | None = None) -> Reader:
        reader = Reader(
            self.loader if loader is None else loader,
            self.method,
            self.inherited,
            self.budget.deadline,
            runs_script=self.runs_script,
            guard=self.guard,
        )
        reader.on_device = self.on_device("a tensor in loading")
        return reader

    def _start_reader(self) -> None:
        self.reader = self._stack.enter_context(self.new_reader())
        self.reader.retries = True
        self.reader.passed = self.passed_errors
        self._device_was_started = self.reader.call(_device_is_started)
        self._imported = {} if self.method == "fork" else self.reader.call(module_state)
        if self.loader.worker_init_fn and self.own.num_workers:
            began = time.perf_counter()
            self.reader.call(become_worker)
            self.init_seconds = time.perf_counter() - began

    def on_device(self, seen: str) -> Unmeasurable:
        return Unmeasurable(
            f"{next(iter(self.shared.on_device), seen)} is on a device, which forked workers can't "
            "use. Load and collate with CPU tensors, and move the batch in the step."
        )

    def refuse_if_device_started(self) -> None:
        """Loading that uses the accelerator works in a child only until the caller starts it."""
        if not self._device_was_started and self.reader.call(_device_is_started):
            raise self.on_device("a tensor in loading")

    @property
    def has_own_batches(self) -> bool:
        """Whether the slots of `order` hold batches."""
        return self.own.batch_size is None and self.loader.batch_sampler is not None

    def keys_in(self, slots: Indices, most: int) -> SampleKeys:
        """Up to `most` of the samples in these slots of `order`."""
        keys = self.order.keys(slots[:most])
        if self.has_own_batches:
            return SampleKeys([key for batch in keys for key in batch][:most])
        return SampleKeys(keys, slots[:most])

    def look_at(self, samples: SampleKeys, seconds: float) -> SampleCosts:
        """Reads `samples` for about `seconds`."""
        at_most = Share.SLOWEST_LOOK * self.budget.seconds

        def attempt() -> SampleCosts:
            self.reader.submit(time_samples, samples.keys, seconds, at_most, list(self.inherited))
            seen: SampleCosts = self.reader.collect()
            return seen

        # What the first reads change is evidence, so a second try needs a child that made none.
        return try_twice(attempt, self.passed_errors, between=self._start_reader)

    def _first_keys(self) -> SampleKeys:
        if is_stream(self.loader):
            return SampleKeys(range(FIRST_LOOK_SAMPLES))
        # A sampler's own order is read as it comes.
        shuffled = self.own.sampling != "sequential" and not self.order.items
        rng = np.random.default_rng()
        slots = some_slots(rng, self.order.slot_count, 2 * FIRST_LOOK_SAMPLES, shuffled=shuffled)
        return self.keys_in(slots, FIRST_LOOK_SAMPLES)

    def _first_look(self) -> tuple[SampleCosts, SampleKeys]:
        """What the first reads show, and the samples that they got to."""
        samples = self._first_keys()
        seconds = min(_FIRST_LOOK_SECONDS, Share.FIRST_LOOK * self.budget.seconds)
        try:
            seen = self.look_at(samples, seconds)
        except WorkloadError as error:
            if self.shared.connections or is_lost_connection(last_line(error)):
                raise self._severed(last_line(error)) from None
            if not self.own.num_workers or "NoneType" not in str(error):
                raise
            logger.debug("Reading as a worker, since the dataset may count on get_worker_info().")
            self.reader.call(become_worker)
            seen = self.look_at(samples, seconds)
            self.findings.least_workers = 1
        if not seen.seconds:
            if self.shared.connections or self.use.in_script:
                raise self._severed("the stream is empty there")
            raise UsageError("The stream is empty. Check its source.")
        return seen, samples.first(len(seen.seconds))

    def _severed(self, evidence: str) -> Unmeasurable:
        name = next(iter(self.shared.connections.values()), None)
        connection = f"the open connection {name}" if name else "a connection that is open"
        return Unmeasurable(
            f"reading seems to need {connection}, which no other process may use ({evidence}). "
            "Connect on first use in each process."
        )
