"""Decides which worker counts leave the data as it is, before any worker starts."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from speedtune._compat.dataloader import Loader
from speedtune.checks.batch_counts import CountMatters
from speedtune.checks.epoch_effects import (
    counters_of,
    depends_on_counter,
    differing,
    named_generators,
    random_states,
    try_worker_init,
)
from speedtune.checks.findings import Findings
from speedtune.checks.repeated_passes import (
    Reading,
    changing_in_worker,
    changing_leaves,
    packed_batch,
)
from speedtune.checks.sample_costs import FAST_SAMPLE_SECONDS, SampleCosts, read_seconds
from speedtune.checks.sharding import find_sharding
from speedtune.checks.shared_buffers import scratch_memory, shared_arrays
from speedtune.errors import Unmeasurable, WorkloadError, last_line
from speedtune.isolation import descriptors
from speedtune.isolation.guard.stopping import ChangesSource
from speedtune.isolation.read_samples import become_worker, pose_as_worker, seeded_digests
from speedtune.isolation.reader_process import Reader
from speedtune.loading.build import is_stream
from speedtune.settings import Settings
from speedtune.state.generators import TransformGenerators, is_librarys
from speedtune.state.module_state import ModuleState, changed, module_state
from speedtune.state.random_state import RandomState
from speedtune.state.reachable import Reachable
from speedtune.state.shared_state import SharedState, find_shared_state, reseeding_line
from speedtune.state.watch.state_watch import data_of

_COMPARED_SAMPLES = 96
_AGREEING_WORKERS = 4  # Fewer could agree by chance, on a truly random change that is rare.
_REPEAT_SECONDS = 0.05  # For each round of repeated reads.


def _lower_quartile(values: Sequence[float]) -> float:
    return sorted(values)[len(values) // 4]


class _Advanced(NamedTuple):
    """A generator of the dataset's own that reading has advanced."""

    state: object
    reseeding_line: str


def _draws_as_worker(
    loader: Loader, id: int, keys: Sequence[Any], reseeds: bool
) -> dict[str, _Advanced]:
    if reseeds:
        TransformGenerators(data_of(loader)).seed(id)
    pose_as_worker(loader, id, 2, id + 1)
    before = random_states(loader)
    read_seconds(loader, keys, math.inf)
    generators = find_shared_state(loader).generators
    after = RandomState(generators).by_name()
    advanced = differing(before, after)
    return {
        path: _Advanced(after[path], reseeding_line(path, generator))
        for path, generator in generators.items()
        if path in advanced
    }


def _digests_as_worker(loader: Loader, id: int, keys: Sequence[Any]) -> list[bytes]:
    pose_as_worker(loader, id, 3, id)
    return seeded_digests(loader, keys, id * len(keys) // 3)


@dataclass(kw_only=True)
class WorkerChecks:
    """`reader` has read `keys` already, and `new_reader` starts another child."""

    loader: Loader
    own: Settings
    shared: SharedState
    seen: SampleCosts
    keys: Sequence[Any]
    reader: Reader
    new_reader: Callable[[], Reader]
    findings: Findings

    def stream(self, seconds: float, sized: bool, count: CountMatters | None) -> None:
        with self.new_reader() as reader:
            sharding = reader.call(find_sharding, seconds, sized)
        self.findings.limit_stream(sharding, self.own.num_workers, count)

    def worker_init(self) -> None:
        """For a worker_init_fn that has never run, since the loader had no workers."""
        findings = self.findings
        try:
            with self.new_reader() as reader:
                effect = reader.call(try_worker_init, self.keys[:4])
        except WorkloadError as error:
            cause = f"raises an error ({last_line(error)})"
            findings.stay(0, "dormant-init", effect=cause, fix="Mend it, or leave it out")
            return
        findings.pinned = effect.pinned
        findings.init_matters = effect.is_needed or effect.changes_samples
        findings.init_limit = 1 if effect.is_needed else 0
        if effect.changes_samples and not self.own.num_workers:
            fix = "Leave it out, or set num_workers yourself if it is meant to"
            findings.stay(0, "dormant-init", effect="changes the samples", fix=fix)
        else:
            findings.note_draws(self.seen.drawn or named_generators(self.loader))

    @contextmanager
    def _reader_as_in_training(self) -> Iterator[Reader]:
        """A new child, which poses as a worker if the dataset is only ever read by one."""
        with self.new_reader() as reader:
            if self.findings.least_workers:
                reader.call(become_worker)
            yield reader

    def buffered_writes(self) -> None:
        if self.seen.unflushed and not self.own.num_workers:
            self.findings.stay(0, "buffered-writes", path=self.seen.unflushed)

    def scratch_memory(self) -> None:
        if not shared_arrays(self.loader):
            return
        with self._reader_as_in_training() as reader:
            if path := reader.call(scratch_memory, self.keys):
                reason = (
                    f"loading overwrites {path}, which all processes share, so workers could mix "
                    "up their batches. To use workers, make a new array for each batch"
                )
                self.findings.stay(self.own.num_workers, "own-settings", reason=reason)

    def carried_state(
        self, keys: Sequence[Any], batch: Sequence[Any], reseeds: bool, rewinds: bool
    ) -> None:
        """Whether reading leaves something behind that the next epoch goes on from."""
        stay = partial(self.findings.stay, self.own.num_workers)
        if any(each.code == "own-generator" for each in self.findings.warnings):
            return
        if path := self._counter_that_matters():
            return stay("carried-state", path=path)
        packed = self.reader.call(packed_batch, batch) if batch else None
        wrote = None if self.seen.drew else self.seen.wrote
        part = self._part_that_workers_repeat(Reading(keys, packed, not wrote, rewinds), reseeds)
        if part == "dataset" and wrote:
            stay("carried-state", path=wrote)
        elif part:
            stay("hidden-generator", part=part, fix=self._reseeding_fix(part))

    def _counter_that_matters(self) -> str | None:
        for name in counters_of(self.loader):
            with self._reader_as_in_training() as reader:
                if reader.call(depends_on_counter, name, self.keys[:8]):
                    return f"dataset.{name}"
        return None

    def _part_that_workers_repeat(self, reading: Reading, reseeds: bool) -> str | None:
        """The dataset or the collate function, if it goes the same way in each new worker."""
        # The reader has been here before, so it may be past what only a first pass changes.
        if reading.every_pass and not self.reader.call(changing_leaves, reading):
            return None
        common = None
        for seed in range(1, _AGREEING_WORKERS + 1):
            with self.new_reader() as reader:
                history = reader.call(changing_in_worker, reading, seed, reseeds, self.seen.drew)
            common = set(history.items()) if common is None else common & history.items()
            if not common:
                return None
        return max(part for (part, _), _ in common or ())

    def _reseeding_fix(self, part: str) -> str:
        held = [each for each in self.shared.generators.items() if each[0].startswith(part)]
        if held:
            line = reseeding_line(*held[0])
        elif "cv2" in Reachable(data_of(self.loader)).names:
            line = "cv2.setRNGSeed(torch.initial_seed() % 2**31)"
        else:
            return "seed that one from torch.initial_seed() in a worker_init_fn"
        return f"give the loader worker_init_fn=reseed, with `def reseed(_): {line}`"

    def handles(self, own_files: bool, made_files: bool) -> None:
        """Only forked workers inherit handles. With `own_files`, they share no positions."""
        shared = self.shared
        limit = partial(self.findings.limit, code="shared-handle")
        # Even one worker is unsafe: it moves the position behind the back of the caller's buffer.
        safe_workers = 1 if self.own.num_workers == 1 else self.findings.least_workers
        used = self.seen.moved
        if is_stream(self.loader):  # It may get to any of them later, and goes on where they are.
            used = used or {*shared.files, *shared.pipes}
        elif used and own_files:
            self.findings.own_files = True
            used = set()
        handles = [*shared.databases, *shared.files.values(), *["A new file"] * made_files]
        if used:
            names = shared.files | shared.connections
            fd = min(used, key=lambda fd: fd not in names)  # One with a name, if there is any.
            handle = f"{names.get(fd, 'A file')} ({descriptors.name_of(fd)})"
            evidence = "workers would share its position and read each other's data"
            limit(safe_workers, handle=handle, evidence=evidence)
        elif handles and not is_stream(self.loader) and self._workers_disagree():
            evidence = "workers returned other data than a single reader"
            limit(safe_workers, handle=handles[0], evidence=evidence)

    def module_state(self, imported: ModuleState, had_workers: bool) -> None:
        """For workers that are not forked. `imported` is the reader's, before it read a sample."""
        paths = changed(module_state(self.loader), imported, self.reader.call(module_state))
        if paths and had_workers:
            self.findings.least_workers = 1
        elif paths:
            self.findings.limit(0, "module-state", path=paths[0])

    def _workers_disagree(self) -> bool:
        """With a single reader, where two of those agree."""
        keys = self.keys[:_COMPARED_SAMPLES]
        truth = self.reader.call(seeded_digests, keys)
        with ExitStack() as stack:
            readers = [stack.enter_context(self.new_reader()) for _ in range(3)]
            for id, reader in enumerate(readers):
                reader.submit(_digests_as_worker, id, keys)
            try:
                if all(reader.collect() == truth for reader in readers):
                    return False
            except ChangesSource:
                raise
            except (WorkloadError, Unmeasurable):
                return True
        with self.new_reader() as reader:
            return reader.call(seeded_digests, keys) == truth

    def generators(self, reseeds: bool) -> None:
        """Two workers with different seeds must not end up in the same state.

        `reseeds` is whether they will reseed the transforms of known libraries.
        """
        if not self.seen.drew:
            return
        if reseeds and not self.loader.worker_init_fn:
            self.findings.reseeded = bool(TransformGenerators(data_of(self.loader)))

        def draws(id: int, keys: Sequence[Any]) -> dict[str, _Advanced]:
            with self.new_reader() as reader:
                return reader.call(_draws_as_worker, id, keys, reseeds)

        keys = self.keys[:8]
        first = draws(0, keys)
        second = draws(1, keys)
        # A generator that is seeded for each index ends up there after the last index alone too.
        last_alone = draws(1, keys[-1:])
        varying = (path for path, advanced in first.items() if second.get(path) != advanced)
        self.findings.unseeded = next((path for path in varying if not is_librarys(path)), None)
        for path, advanced in first.items():
            is_seeded_by_index = not is_stream(self.loader) and last_alone.get(path) == advanced
            if second.get(path) == advanced and not is_seeded_by_index:
                line = advanced.reseeding_line
                self.findings.limit(self.own.num_workers, "own-generator", path=path, line=line)
                return

    def repeats(self, epoch_samples: int | None, memory_bytes: float, persists: bool) -> bool:
        """Times repeat reads. Returns whether they are faster in other processes too."""
        if is_stream(self.loader) or len(self.keys) < 4:
            return False
        again = self.reader.call(read_seconds, self.keys[:32], _REPEAT_SECONDS)
        first = statistics.median(self.seen.seconds[1 : len(again)])
        factor = first / max(1e-7, statistics.median(again[1:]))
        if first < FAST_SAMPLE_SECONDS:
            return False
        if factor < 3:  # Too little for a cache of the dataset's own.
            return factor > 1.5
        with self.new_reader() as reader:
            elsewhere = reader.call(read_seconds, self.keys[: len(again)], _REPEAT_SECONDS)
        if statistics.median(elsewhere[1:]) < first / 2:
            return True
        if not self._neighbours_are_quick(epoch_samples or 0):
            count = epoch_samples or math.inf
            growth = self.seen.leak_bytes + self.seen.copy_bytes
            capacity = max(self.shared.cache_sizes, default=10**8)
            holds_all = count * growth < memory_bytes and count <= capacity
            if holds_all and not persists:
                self.findings.limit(self.own.num_workers, "own-cache", factor=factor)
        return False

    def _neighbours_are_quick(self, epoch_samples: int) -> bool:
        """Then what reading kept is an open shard or chunk, which a worker soon has too."""
        read = {key for key in self.keys if type(key) is int}
        unread = [key + 1 for key in read if key + 1 not in read and key + 1 < epoch_samples]
        if not unread:
            return False
        near = self.reader.call(read_seconds, unread[:16], _REPEAT_SECONDS)
        # Quartiles, since some neighbours lie across a shard's edge.
        return _lower_quartile(near) < _lower_quartile(self.seen.seconds) / 2
