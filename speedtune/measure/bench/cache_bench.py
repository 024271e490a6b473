"""Times settings with a sample cache, by running the same settings without one twice over it."""

import time
from dataclasses import replace

from speedtune.loading.sample_cache.store import is_worth_disk, room_bytes
from speedtune.machine.limits import Limits
from speedtune.measure.bench.loader_bench import LoaderBench
from speedtune.measure.bench.trial_cache import TrialCache, close_in_child
from speedtune.records.measurements import CacheUse, Probe, Run, Traits, TrialFailed
from speedtune.settings import Settings


def cache_use(bench: LoaderBench, sizes: list[int], saved_seconds: float) -> CacheUse:
    """From the sizes of some samples' entries, and the time that one saves."""
    limits = bench.limits
    count = len(bench.survey.loader.dataset)  # type: ignore[arg-type]
    samples = min(count, (bench.traits.epoch_samples or count) * limits.local_ranks)
    kept = sum(map(bool, sizes)) / len(sizes)
    each = sum(sizes) / len(sizes)
    wanted = round(each * samples)
    memory_room, disk_room = room_bytes(limits.node_memory_bytes)
    memory = min(memory_room, wanted)
    disk = min(disk_room, wanted - memory) if is_worth_disk(each, saved_seconds) else 0
    return CacheUse(kept, wanted, memory, disk)


class CacheBench:
    """A `Bench`. Settings without a cache go straight to `inner`.

    Once a spot check has failed, a cache that `is_optional` is ruled out. Any other gains nothing.
    """

    def __init__(self, inner: LoaderBench, is_optional: bool) -> None:
        self._inner = inner
        self._is_optional = is_optional
        self._probes: dict[Settings, Probe] = {}
        self.failed_at: int | None = None  # The index of a sample that failed its check.
        self.limits: Limits = inner.limits

    @property
    def traits(self) -> Traits:
        return self._inner.traits

    @traits.setter
    def traits(self, traits: Traits) -> None:
        self._inner.traits = traits

    def _note(self, failed_at: int | None) -> None:
        self.failed_at = failed_at if self.failed_at is None else self.failed_at

    def _joined(self, settings: Settings, first: Run, later: Run) -> Run:
        if self.failed_at is not None:
            if self._is_optional:
                raise TrialFailed("cache", "a sample was not what the cache had kept")
            later = first
        first = replace(first, settings=settings)
        return replace(later, settings=settings, first_epoch=first, cold=first.cold)

    def probe(self, batching: Settings, seconds: float, limit: float) -> Probe:
        began = time.perf_counter()
        plain = batching.but(sample_cache=False)
        probe = self._inner.probe(plain, seconds, limit)
        if batching == plain or batching in self._probes:
            return self._probes.get(batching, probe)
        cache = TrialCache(self._inner.survey.loader)
        runs = []
        for _ in range(2):
            loaded = self._inner.load_alone(plain, seconds, cache)
            stepping = probe.run.cpu_seconds - probe.load_cpu_seconds
            cpu = loaded.load_cpu_seconds + stepping
            runs.append(replace(loaded, consume_seconds=probe.run.consume_seconds, cpu_seconds=cpu))
        assert cache.filled
        keys = cache.filled.batches
        if self._inner.survey.loader.batch_sampler is not None:
            keys = [key for batch in keys for key in batch[:: probe.stride]]
        sizes, failed_at = self._inner.survey.reader.call(close_in_child, keys[:256])
        self._note(failed_at)
        run = self._joined(batching, *runs)
        saved = float(probe.run.fetch_seconds.mean() - run.fetch_seconds.mean())
        self._probes[batching] = replace(
            probe,
            run=run,
            load_cpu_seconds=run.load_cpu_seconds,
            seconds=time.perf_counter() - began,
            cache=cache_use(self._inner, sizes, saved / run.samples_per_batch),
        )
        return self._probes[batching]

    def run(self, settings: Settings, seconds: float, rate: float, limit: float) -> Run:
        inner = self._inner
        plain = settings.but(sample_cache=False)
        if settings == plain:
            return inner.run(settings, seconds, rate, limit)
        cache = TrialCache(inner.survey.loader)
        end = time.perf_counter() + limit
        runs = [inner.run(plain, seconds, rate, end - time.perf_counter(), cache) for _ in range(2)]
        self._note(cache.failed_at)
        if not settings.num_workers:
            self._note(inner.survey.reader.call(close_in_child, [])[1])
        return self._joined(settings, *runs)
