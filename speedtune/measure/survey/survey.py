"""Everything that is learnt about a dataset before the first trial."""

import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.multiprocessing import get_sharing_strategy

from speedtune._compat.dataloader import Loader
from speedtune.checks.batch_counts import why_count_matters
from speedtune.checks.sample_costs import (
    SampleCosts,
    heap_bytes,
    read_seconds,
    time_samples,
)
from speedtune.checks.sharding import find_cut
from speedtune.checks.worker_checks import Findings, WorkerChecks
from speedtune.errors import Unmeasurable, UsageError, WorkloadError, last_line
from speedtune.isolation import descriptors
from speedtune.isolation.processes import start_method
from speedtune.isolation.read_samples import become_worker
from speedtune.isolation.reader_process import Reader
from speedtune.loading.build import is_stream, reseeds_transforms, why_fixed
from speedtune.machine.device import accelerator_is_started
from speedtune.machine.limits import Limits
from speedtune.measure.survey.order_costs import (
    FEWEST_READS,
    READS,
    Look,
    OrderCosts,
    find_costs,
    look_at,
)
from speedtune.measure.survey.sample_picker import SamplePicker, draw
from speedtune.notices import size, warning
from speedtune.records.budget import Budget, Share
from speedtune.records.measurements import Traits
from speedtune.settings import Settings
from speedtune.state.module_state import module_state
from speedtune.state.shared_state import find_shared_state

_SURVEY_SAMPLES = 1000


@dataclass(frozen=True)
class Use:
    """How the loader is used, which decides what has to be checked."""

    workers_are_searched: bool = True  # Otherwise their effects are what the user asked for.
    had_workers: bool = False
    in_script: bool = False
    # `speedtune run` reads the sampler as the script would, and evens out a stream's batches.
    is_corrected: bool = False
    reproducible: bool = False


def _device_is_started(loader: Loader) -> bool:
    return accelerator_is_started()


class Survey:
    """Starts the reading child, which lasts as long as `stack`, and runs the checks."""

    def __init__(
        self, stack: ExitStack, loader: Loader, own: Settings, budget: Budget, use: Use
    ) -> None:
        self.loader, self.own, self.budget, self.use = loader, own, budget, use
        self._stack, self.method = stack, start_method(loader.multiprocessing_context)
        self.findings, self._init_seconds = Findings(), 0.0
        if own.num_workers and (loader.worker_init_fn or own.persistent_workers or use.in_script):
            self.findings.least_workers = 1

    def new_reader(self) -> Reader:
        reader = Reader(self.loader, self.method, self.inherited, self.budget.deadline)
        reader.on_device = self.on_device("a tensor in loading")
        return reader

    def check(self, limits: Limits, may_persist: bool) -> None:
        """Fills in `findings`."""
        self._start()
        self.order = self.reader.call(draw)
        if self.order.epoch_samples == 0:
            raise UsageError("The loader gives no samples. Check the dataset and the sampler.")
        self.picker = SamplePicker(self.order)
        seen, keys = self._first_sample_costs()
        self.seen, samples = seen, self.order.epoch_samples
        if seen.on_device:
            raise self.on_device("a sample")

        state = self.loader, self.own, self.shared
        checks = WorkerChecks(*state, seen, keys, self.reader, self.new_reader, self.findings)
        if self.method == "fork":
            self._twice_if_need_be(checks.handles)
        else:
            checks.module_state(self._imported, self.use.had_workers)
        use = self.use
        if is_stream(self.loader) and (cut := find_cut(self.loader)):
            self.findings.stay(self.own.num_workers, "stream-cut", cut=cut)
        elif is_stream(self.loader):
            count = why_count_matters(self.loader, use.is_corrected and self.own.num_workers <= 1)
            if count and not use.workers_are_searched and not self.loader.drop_last:
                count = None
            seconds = Share.STREAM_CHECK * self.budget.seconds
            self._twice_if_need_be(lambda: checks.stream(seconds, samples is not None, count))
            if use.reproducible and use.workers_are_searched:
                own = int(min(self.own.num_workers, self.findings.most_workers))
                self.findings.least_workers = self.findings.most_workers = own
        checks.generators(use.reproducible or reseeds_transforms(self.loader))
        if use.workers_are_searched:
            if self.loader.worker_init_fn and not use.had_workers:
                checks.worker_init()
            self._twice_if_need_be(checks.carried_state)
            if not (use.is_corrected or is_stream(self.loader)):
                checks.sampler()
        self.picker.warms_up = checks.repeats(samples, limits.memory_bytes, may_persist)

    def run(self, limits: Limits, may_persist: bool) -> Traits:
        self.check(limits, may_persist)
        seen, samples = self.seen, self.order.epoch_samples
        if self.own.sampling in ("sequential", None) and not is_stream(self.loader):
            self.picker.costs = self._order_costs()

        grown = seen
        steep = seen.leak_bytes > 1024 or seen.copy_bytes > 2**15
        growth = (seen.leak_bytes + seen.copy_bytes) * (samples or 0)
        if steep and growth > min(2**27, limits.memory_bytes / 10):
            # Believe steady growth only after a longer look: many caches have a cap.
            grown = self._sample_costs(
                Share.GROWTH_CHECK * self.budget.seconds, 8 * _SURVEY_SAMPLES
            )[0]
        leak = grown.leak_bytes if grown.leak_bytes > 1024 else 0.0
        if samples and leak * samples > limits.memory_bytes / 4:
            amounts = {"per_sample": size(leak), "per_epoch": size(leak * samples)}
            self.findings.warnings.append(warning("growing-memory", **amounts))
        return Traits(
            epoch_samples=samples,
            worker_start_seconds=self.reader.start_seconds,
            first_read_seconds=self._init_seconds
            + max(0.0, seen.seconds[0] - seen.typical_seconds),
            worker_memory_bytes=grown.memory_bytes,
            leak_bytes_per_sample=leak,
            copy_bytes_per_sample=grown.copy_bytes if self.method == "fork" else 0.0,
            heap_bytes=heap_bytes(),
            tensors_hold_descriptors=get_sharing_strategy() == "file_descriptor",
            warms_up=self.picker.warms_up,
        )

    def _twice_if_need_be(self, check: Callable[[], None]) -> None:
        """For checks that start children of their own, in which a read may fail once."""
        try:
            check()
        except WorkloadError as error:
            check()
            self.reader.passed.append(last_line(error))

    def _start(self) -> None:
        if reason := why_fixed(self.loader):
            raise Unmeasurable(reason)
        if multiprocessing.current_process().daemon:
            raise Unmeasurable("a daemon process can't start workers. Tune outside the pool.", True)
        self.shared = find_shared_state(self.loader)
        forks = self.method == "fork"
        self.inherited = descriptors.inherited(self.shared.connections) if forks else {}
        self._start_reader()

    def _start_reader(self) -> None:
        self.reader = self._stack.enter_context(self.new_reader())
        self.reader.retries = not self.shared.connections  # Those fail once, and connect anew.
        self._device_was_started = self.reader.call(_device_is_started)
        self._imported = {} if self.method == "fork" else self.reader.call(module_state)
        if self.loader.worker_init_fn and self.own.num_workers:
            began = time.perf_counter()
            self.reader.call(become_worker)
            self._init_seconds = time.perf_counter() - began

    def on_device(self, seen: str) -> Unmeasurable:
        return Unmeasurable(
            f"{next(iter(self.shared.on_device), seen)} is on a device, which forked workers can't "
            "use. Load and collate with CPU tensors, and move the batch in the step."
        )

    def refuse_if_device_started(self) -> None:
        """Loading that uses the accelerator works in a child only until the caller starts it."""
        if not self._device_was_started and self.reader.call(_device_is_started):
            raise self.on_device("a tensor in loading")

    def fresh_keys(self, most: int) -> tuple[Sequence[Any], Any]:
        """Keys of single samples, unread if possible, and their slots where they have any."""
        keys: Sequence[Any] = range(most)
        slots = None
        if not is_stream(self.loader):
            slots = self.picker.take(most, self.own.sampling != "sequential", 1)
            keys = self.picker.keys(slots)
            if self.own.batch_size is None and self.loader.batch_sampler is not None:
                keys, slots = [key for batch in keys[:most] for key in batch][:most], None
        return keys, slots

    def _sample_costs(self, seconds: float, most: int) -> tuple[SampleCosts, Sequence[Any]]:
        keys, slots = self.fresh_keys(most)
        at_most = Share.SLOWEST_LOOK * self.budget.seconds
        arguments, first = (keys, seconds, at_most, list(self.inherited)), self.reader
        first.submit(time_samples, *arguments)
        try:
            seen = first.collect()
        except WorkloadError as error:
            if not first.retries:
                raise
            self._start_reader()  # What the first reads changed is evidence, so it starts anew.
            self.reader.submit(time_samples, *arguments)
            seen = self.reader.collect()
            self.reader.passed += [*first.passed, last_line(error)]
        if slots is not None:
            self.picker.mark_read([slots[: len(seen.seconds)]])
        return seen, keys[: len(seen.seconds)]

    def _first_sample_costs(self) -> tuple[SampleCosts, Sequence[Any]]:
        seconds = min(0.15, Share.FIRST_LOOK * self.budget.seconds)
        connection = next(iter(self.shared.connections.values()), None)
        severed = Unmeasurable(
            f"reading needs the open connection {connection}, which no other process may use. "
            "Connect on first use inside the dataset."
        )
        try:
            seen, keys = self._sample_costs(seconds, _SURVEY_SAMPLES)
        except WorkloadError as error:
            if connection and self.method == "fork":
                raise severed from None
            if not self.own.num_workers or "NoneType" not in str(error):
                raise
            # It may be written for workers only, and count on get_worker_info().
            self.reader.call(become_worker)
            seen, keys = self._sample_costs(seconds, _SURVEY_SAMPLES)
            self.findings.least_workers = 1
        if not seen.seconds:
            raise severed if connection else UsageError("The stream is empty. Check its source.")
        return seen, keys

    def _order_costs(self) -> OrderCosts | None:
        picker, seconds = self.picker, Share.ORDER_LOOK * self.budget.seconds
        if self.seen.typical_seconds * READS > seconds / 4 or picker.count < FEWEST_READS:
            return None
        has_batches = self.own.batch_size is None and self.loader.batch_sampler is not None
        span = -(-READS // picker.typical_item_size) if has_batches else READS

        def look(slot: int) -> Look:
            slots = np.arange(slot, slot + span)
            keys = picker.keys(slots)
            if has_batches:
                keys = [key for batch in keys for key in batch][:READS]
            else:
                picker.mark_read([slots])
            return self.reader.call(look_at, keys)

        ends = [0, *getattr(self.loader.dataset, "__dict__", {}).get("cumulative_sizes", ())]
        joined = [(a + b) // 2 for a, b in itertools.pairwise(ends[:: 1 + len(ends) // 32])]
        return find_costs(look, picker.count, [] if picker.items else joined, seconds, span)

    @property
    def sample_seconds(self) -> float:
        """What a typical sample takes, in the costliest stretch of the order that matters."""
        costs = self.picker.costs
        if not costs or len(costs.seconds) == 1:
            return self.seen.typical_seconds
        spent = costs.shares * costs.seconds
        return float(costs.seconds[spent > 0.05 * spent.sum()].max())

    def lengths_vary(self) -> bool:
        return statistics.pstdev(self.seen.lengths) > 0.1 * statistics.mean(self.seen.lengths)

    def padding_in_samples(self) -> float:
        """The share of padding, where samples come padded to one length."""
        shares = self.seen.padding
        padded = len(set(self.seen.lengths)) == 1 and len(set(shares)) > len(shares) / 4 > 1
        return statistics.mean(shares) if padded else 0.0

    def neighbours_are_faster(self) -> bool:
        """Whether reading in order clearly beats reading at random."""
        if self.picker.items is not None and not isinstance(self.picker.items[0], int):
            return False
        first = int(np.random.default_rng().integers(max(1, len(self.loader.dataset) - 64)))  # type: ignore
        keys = range(first, min(first + 64, len(self.loader.dataset)))  # type: ignore[arg-type]
        in_order = statistics.median(self.reader.call(read_seconds, keys, 0.1))
        scattered = self.picker.keys(self.picker.take(64, True, 1))
        at_random = statistics.median(self.reader.call(read_seconds, scattered, 0.1))
        return at_random > max(5e-5, 1.5 * in_order)
