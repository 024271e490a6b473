"""Turns a request, and what the survey found, into the space to search."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from speedtune.checks.findings import Findings
from speedtune.errors import UsageError
from speedtune.isolation.unforked.user_modules import user_files
from speedtune.loading import build
from speedtune.loading.buffers.pool import can_reuse_buffers
from speedtune.loading.images.fusing import kernels
from speedtune.loading.lengths import token_budget
from speedtune.machine.graph_capture import file_that_captures
from speedtune.measure.survey.length_scan import NoLengths, scan_lengths
from speedtune.measure.survey.survey import Survey
from speedtune.notices import warning
from speedtune.search.space import Space, worker_counts
from speedtune.settings import BATCHING, BY_LENGTH, SEARCHABLE, TABLE, Settings
from speedtune.tuning.request import AUTO, Request


def safe_workers(request: Request, findings: Findings, cpus: float) -> tuple[tuple[int, ...], int]:
    """The worker counts to search, and the baseline's. Adds a warning where these are limited."""
    asked: Any = request.choices["num_workers"]
    own, shards = request.baseline.num_workers, findings.shards
    counts = {*worker_counts(cpus), own} if asked == AUTO else set(asked)
    if asked == AUTO and findings.most_workers < max(counts):
        counts.add(int(findings.most_workers))
    if asked == AUTO and shards:  # The worker with the most shards ends the epoch.
        counts = {n for n in counts if n in (0, own) or n * math.ceil(shards / n) <= 1.1 * shards}
    safe = sorted(n for n in counts if findings.least_workers <= n <= findings.most_workers)
    if not safe:
        safe = [min(counts)]
        if safe[0] > findings.most_workers and not shards:
            limit = int(findings.most_workers)
            findings.warnings.append(warning("fixed-workers-unsafe", fixed=safe[0], limit=limit))
    return tuple(safe), max((n for n in safe if n <= own), default=safe[0])


def space_of(
    request: Request, findings: Findings, cpus: float, batchings: tuple[Settings, ...]
) -> Space:
    """Each setting with the values that were given for it, or else with its automatic range."""
    own = request.baseline
    options = {n: request.values(n, TABLE[n].auto) for n in SEARCHABLE if n not in BATCHING}
    depths = request.values("prefetch_factor", (*options["prefetch_factor"], own.prefetch_factor))
    options["prefetch_factor"] = tuple(sorted({depth or 2 for depth in depths}))
    if findings.keeps_depth and request.choices["prefetch_factor"] == AUTO:
        options["prefetch_factor"] = (own.prefetch_factor or 2,)
    options["num_workers"], workers = safe_workers(request, findings, cpus)
    depth = own.prefetch_factor or (2 if 2 in depths else depths[0])
    return Space(own.but(num_workers=workers, prefetch_factor=depth), batchings, options)


def narrowed(space: Space, request: Request, findings: Findings, cpus: float) -> Space:
    """`space` within limits that were found after it was built."""
    safe = space_of(request, findings, cpus, space.batchings)
    queue = {name: safe[name] for name in ("num_workers", "prefetch_factor")}
    workers = safe.baseline.num_workers
    return replace(space.but(**queue), baseline=space.baseline.but(num_workers=workers))


@dataclass
class SpaceBuilder:
    """`space()` also leaves notes on what was left out of the search, and why."""

    request: Request
    survey: Survey
    cpus: float
    progress: Callable[[str], None]
    notes: list[str] = field(default_factory=list)

    def _samplings(self) -> list[str | None]:
        request, survey = self.request, self.survey
        auto = request.choices["sampling"] == AUTO
        kinds = list(request.values("sampling", (request.baseline.sampling,)))
        groups = request.baseline.batch_size and not build.is_stream(request.base)
        groups = groups and not build.saves_position(request.base)
        if auto and groups and survey.order.epoch_samples:
            if request.lengths is not None or survey.lengths_vary():
                kinds.append("bucket")  # Not `tokens`, which can cost accuracy.
            if survey.neighbours_are_faster():
                kinds.append("block")
        if auto and len(kinds) == 1:
            self.notes.append("sampling was not searched: no other order suits this data.")
        if request.lengths is not None or set(kinds) & set(BY_LENGTH):
            try:
                given, cache = request.lengths, request.cache
                survey.picker.lengths = scan_lengths(survey, given, self.cpus, cache, self.progress)
            except NoLengths as reason:
                if request.baseline.sampling in BY_LENGTH:
                    raise UsageError(
                        f"sampling={request.baseline.sampling!r} needs lengths, and {reason}. "
                        "Pass lengths=, or raise budget."
                    ) from None
                survey.findings.warnings.append(warning("no-lengths", reason=reason))
                kinds = [kind for kind in kinds if kind not in BY_LENGTH]
        return kinds

    def _with_budget(self, settings: Settings) -> Settings:
        lengths = self.survey.picker.lengths
        if settings.sampling != "tokens" or lengths is None or not settings.batch_size:
            return settings
        budget = token_budget(lengths, settings.batch_size)  # It grows to fit the longest sample.
        size = max(settings.batch_size, int(budget / max(1.0, 1.05 * float(lengths.mean())) - 0.5))
        return settings.but(token_budget=budget, batch_size=size)

    def _batchings(self) -> tuple[Settings, ...]:
        request, own = self.request, self.request.baseline.batch_size
        samples = self.survey.order.epoch_samples or math.inf
        auto: list[int | None] = [own]
        if own and not (build.is_stream(request.base) and request.base.drop_last):
            auto += [size for size in (own // 2, 2 * own, 4 * own) if 0 < size <= samples / 4]
        sizes = request.values("batch_size", tuple(auto))
        if request.base.drop_last:
            sizes = tuple(size for size in sizes if size is None or size <= samples)
        threads = request.values("fetch_threads", (1,))
        indexed = build.can_index_batches(request.base) and 1 in threads
        batchings = []
        for sampling in self._samplings():
            each = sizes
            is_named = request.choices["sampling"] != AUTO
            if sampling == "tokens" and own and len(sizes) == 1 and is_named:
                each = (own, max(1, own // 2), 2 * own)  # Asking for tokens opens the budget.
            kind = Settings(sampling=sampling, batch_indexing=indexed)
            batchings += [self._with_budget(kind.but(batch_size=size)) for size in each]
        caches = request.values("sample_cache", (False, True))
        if True in caches and not (build.can_cache(request.base) and can_reuse_buffers()):
            self.notes.append("sample_cache was not searched: it can't serve this dataset here.")
            caches = (request.baseline.sample_cache,)
        elif True in caches and 1 not in threads:
            self.notes.append("sample_cache was not searched: it can't be used with fetch_threads.")
            caches = (False,)
        cached = [each.but(sample_cache=True, batch_indexing=False) for each in batchings]
        return tuple(dict.fromkeys(batchings * (False in caches) + cached * (True in caches)))

    def _with_kernels(self, space: Space) -> Space:
        """`fuse_transforms` stays open only for images. Compiling its kernels costs no budget."""
        request, findings = self.request, self.survey.findings
        is_automatic = request.choices["fuse_transforms"] == AUTO
        may_fuse = self.survey.seen.has_images if is_automatic else True in space["fuse_transforms"]
        if may_fuse and not kernels.load():
            self.progress("compiling the image kernels, once for this machine")
            began = request.budget.clock()
            may_fuse = kernels.prepare(wait=True)
            request.budget.refund(request.budget.clock() - began)
            if not may_fuse:
                findings.warnings.append(warning("no-kernels", problem=kernels.problem))
        return space if may_fuse else space.but(fuse_transforms=(request.baseline.fuse_transforms,))

    def space(self) -> Space:
        request, own = self.request, self.request.baseline
        space = space_of(request, self.survey.findings, self.cpus, self._batchings())
        if len(space["pin_memory"]) > 1 and not request.device.can_pin:
            space = space.but(pin_memory=(own.pin_memory,))
            self.notes.append("pin_memory was not searched: there is no accelerator that it helps.")
        has_own_pinning = request.own.pin_memory and request.choices["pin_memory"] == AUTO
        if has_own_pinning and not callable(request.step):
            # Only the real step shows how much of a pinned copy it hides, as on another stream.
            space = space.but(pin_memory=(True,))
        would_add_pinning = len(space["pin_memory"]) > 1 and not request.own.pin_memory
        if would_add_pinning and (file := file_that_captures(user_files())):
            space = space.but(pin_memory=(own.pin_memory,))
            self.notes.append(
                f"pin_memory was not searched: it could break the graph capture in {file}."
            )
        if not can_reuse_buffers():
            space = space.but(reuse_buffers=(own.reuse_buffers,))
        space = self._with_kernels(space)
        most = (own.batch_size or math.inf) if build.can_thread(request.base) else 1
        if request.reproducible and request.choices["fetch_threads"] == AUTO:
            most = 1
            self.notes.append("fetch_threads was not searched: reproducible can't hold with them.")
        threads = tuple(count for count in space["fetch_threads"] if count <= most)
        space = space.but(fetch_threads=request.values("fetch_threads", threads))
        return replace(space, baseline=self._with_budget(space.baseline))
