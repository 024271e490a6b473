"""Decides which worker counts leave the data as it is, before any worker starts."""

import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from speedtune._compat.dataloader import Loader
from speedtune.checks.batch_counts import CountMatters
from speedtune.checks.epoch_effects import (
    counters_of,
    depends_on_counter,
    differing,
    first_digests,
    named_generators,
    openings,
    random_states,
    try_worker_init,
)
from speedtune.checks.sample_costs import FAST_SAMPLE_SECONDS, SampleCosts, read_seconds
from speedtune.checks.sharding import MOST_SHARDS, Sharding, find_sharding
from speedtune.errors import Unmeasurable, WorkloadError, last_line
from speedtune.isolation import descriptors
from speedtune.isolation.read_samples import become_worker, pose_as_worker, seeded_digests
from speedtune.isolation.reader_process import Reader
from speedtune.loading.build import has_custom_order, is_stream
from speedtune.notices import Notice, warning
from speedtune.settings import Settings
from speedtune.state.generators import TransformGenerators, is_librarys
from speedtune.state.module_state import ModuleState, changed, module_state
from speedtune.state.random_state import RandomState
from speedtune.state.shared_state import SharedState, find_shared_state, reseeding_line
from speedtune.state.state_watch import data_of


@dataclass
class Findings:
    """Worker counts outside `least_workers` to `most_workers` would change the training."""

    least_workers: int = 0
    most_workers: float = math.inf
    shards: int | None = None
    warnings: list[Notice] = field(default_factory=list)
    keeps_depth: bool = False  # Whether the sampler may be read no further ahead than it is.
    pinned: set[str] = field(default_factory=set)  # Generators that a dormant worker_init_fn fixes.
    init_limit: int = 0  # The workers to keep to, if the data draws from one of those.
    order_moves: bool = False  # Whether the sampler's order depends on how workers read it.
    reseeded: bool = False  # Whether workers need speedtune to reseed a library's transforms.
    unseeded: str | None = None  # A generator whose draws depend on workers, even if reproducible.

    def limit(self, workers: int, code: str, **values: object) -> None:
        self.most_workers = min(self.most_workers, workers)
        count = f"{workers} worker" + "s" * (workers != 1)
        self.warnings.append(warning(code, limit=count, **values))

    def stay(self, workers: int, code: str, **values: object) -> None:
        """Fewer workers would change the training too."""
        self.least_workers = workers
        self.limit(workers, code, **values)

    def note_draws(self, drawn: set[str]) -> None:
        if frozen := self.pinned & drawn:
            self.pinned = set()
            effect = f"gives {min(frozen)} the same seed in every epoch, so its draws would repeat"
            fix = "Seed it from torch.initial_seed() % 2**32, or leave worker_init_fn out"
            self.stay(self.init_limit, "dormant-init", effect=effect, fix=fix)

    def limit_stream(self, sharding: Sharding, own: int, count: CountMatters | None) -> None:
        if count and own > 1 and not sharding.repeats and sharding.shards != 1:
            self.least_workers = own
        if sharding.shards is None:
            limit = 1 if sharding.repeats else max(1, own)
            self.limit(limit, "unsharded-stream", evidence=sharding.evidence)
        elif count and sharding.shards > 1:
            self.limit(max(1, own), count.code, cause=count.cause, fix=count.fix)
        elif sharding.exact:
            self.shards = self.most_workers = int(min(sharding.shards, self.most_workers))
        elif sharding.shards < MOST_SHARDS:
            self.most_workers = min(self.most_workers, max(own, sharding.shards))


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


@dataclass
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
        found = self.findings
        try:
            with self.new_reader() as reader:
                effect = reader.call(try_worker_init, self.keys[:4])
        except WorkloadError as error:
            cause = f"raises an error ({last_line(error)})"
            return found.stay(0, "dormant-init", effect=cause, fix="Mend it, or leave it out")
        found.pinned, found.init_limit = effect.pinned, int(effect.is_needed)
        if effect.changes_samples and not self.own.num_workers:
            fix = "Leave it out, or set num_workers yourself if it is meant to"
            return found.stay(0, "dormant-init", effect="changes the samples", fix=fix)
        return found.note_draws(self.seen.drawn or named_generators(self.loader))

    def carried_state(self) -> None:
        """Whether reading leaves something behind that the next epoch goes on from."""
        for name in counters_of(self.loader):
            with self.new_reader() as reader:
                if self.findings.least_workers:
                    reader.call(become_worker)
                if reader.call(depends_on_counter, name, self.keys[:8]):
                    path = f"dataset.{name}"
                    return self.findings.stay(self.own.num_workers, "carried-state", path=path)
        if not self.seen.wrote or self.seen.drew:
            return
        keys, passes = self.keys[:8], []
        for count in (2, 1):
            with self.new_reader() as reader:
                if self.findings.least_workers:
                    reader.call(become_worker)
                passes += [reader.call(first_digests, keys) for _ in range(count)]
            if passes[0] == passes[1]:
                return
        if passes[0] == passes[2]:  # Otherwise the samples are never the same twice.
            self.findings.stay(self.own.num_workers, "carried-state", path=self.seen.wrote)

    def sampler(self) -> None:
        """Workers call iter() on it twice, and read it ahead."""
        if not has_custom_order(self.loader):
            return
        with self.new_reader() as one, self.new_reader() as other:
            one.submit(openings, 2 if self.findings.least_workers else 1, 2)
            other.submit(openings, 2, 6)
            plain, ahead = one.collect(), other.collect()
        if plain.second == ahead.first[2:] != ahead.second and not ahead.draws_on:
            self.findings.keeps_depth = True
            self.findings.stay(self.own.num_workers, "sampler-resumes")
        self.findings.order_moves = plain.first != ahead.first[:2] or ahead.draws_on

    def handles(self) -> None:
        """Only forked workers inherit handles."""
        shared, found = self.shared, self.findings
        names = shared.files | shared.connections
        # Even one worker is unsafe: it moves the position behind the back of the caller's buffer.
        safe = min(self.own.num_workers, 1) if self.own.num_workers == 1 else found.least_workers
        if used := self.seen.moved or (set(shared.files) if is_stream(self.loader) else ()):
            fd = min(used, key=lambda fd: fd not in names)
            handle = f"{names.get(fd, 'A file')} ({descriptors.name_of(fd)})"
            evidence = "workers would share its position and read each other's data"
            found.limit(safe, "shared-handle", handle=handle, evidence=evidence)
        elif (shared.databases or shared.files) and not is_stream(self.loader):
            handle = (shared.databases or list(shared.files.values()))[0]
            agree = self._workers_agree()
            if agree is False:
                evidence = "workers returned other data than a single reader"
                found.limit(safe, "shared-handle", handle=handle, evidence=evidence)
            elif shared.databases and agree is None:
                evidence = "its samples never repeat, so workers can't be checked"
                found.limit(self.own.num_workers, "shared-handle", handle=handle, evidence=evidence)
            elif shared.databases:
                count = len(self.keys[:96])
                found.warnings.append(warning("inherited-handle", handle=handle, count=count))

    def module_state(self, imported: ModuleState, had_workers: bool) -> None:
        """For workers that are not forked. `imported` is the reader's, before it read a sample."""
        paths = changed(module_state(self.loader), imported, self.reader.call(module_state))
        if paths and had_workers:
            self.findings.least_workers = 1
        elif paths:
            self.findings.limit(0, "module-state", path=paths[0])

    def _workers_agree(self) -> bool | None:
        keys = self.keys[:96]
        truth = self.reader.call(seeded_digests, keys)
        with ExitStack() as stack:
            readers = [stack.enter_context(self.new_reader()) for _ in range(3)]
            for id, reader in enumerate(readers):
                reader.submit(_digests_as_worker, id, keys)
            try:
                if all(reader.collect() == truth for reader in readers):
                    return True
            except (WorkloadError, Unmeasurable):
                return False
        with self.new_reader() as reader:
            return False if reader.call(seeded_digests, keys) == truth else None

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
        again = self.reader.call(read_seconds, self.keys[:32], 0.05)
        first = statistics.median(self.seen.seconds[1 : len(again)])
        factor = first / max(1e-7, statistics.median(again[1:]))
        if first < FAST_SAMPLE_SECONDS or factor < 3:
            return first > FAST_SAMPLE_SECONDS and factor > 1.5
        with self.new_reader() as reader:
            elsewhere = reader.call(read_seconds, self.keys[: len(again)], 0.05)
        if statistics.median(elsewhere[1:]) < first / 2:
            return True
        read, last = {key for key in self.keys if type(key) is int}, (epoch_samples or 0) - 1
        neighbours = [key + 1 for key in read if key + 1 not in read and key < last][:16]
        # Quartiles, since some neighbours lie across a shard's edge.
        near = self.reader.call(read_seconds, neighbours, 0.05) if neighbours else []
        if near and _lower_quartile(near) < _lower_quartile(self.seen.seconds) / 2:
            return False  # What was kept is an open shard or chunk, which a worker soon has too.
        count = epoch_samples or math.inf
        growth = self.seen.leak_bytes + self.seen.copy_bytes
        capacity = max(self.shared.cache_sizes, default=10**8)
        holds_all = count * growth < memory_bytes and count <= capacity
        if holds_all and not persists:
            self.findings.limit(self.own.num_workers, "own-cache", factor=factor)
        return False
