"""A discrete-event simulation of a DataLoader, as a bench that the real search can run on.

It shares no code with the search's own model. Workers, the pinning thread and the training loop are
processes that take turns on shared cores and shared storage, and each batch draws its own costs.
"""

import heapq
import itertools
import math
import random
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from speedtune.machine.limits import Limits
from speedtune.records.measurements import Probe, Run, Traits, TrialFailed
from speedtune.settings import Settings

PINNED_BYTES_PER_SECOND, PAGED_BYTES_PER_SECOND = 20e9, 6e9  # To the device.


@dataclass(frozen=True)
class World:
    """A machine and a workload. Times are in seconds, and for one sample unless named otherwise."""

    cores: int
    samples: int
    cpu: float = 0.0
    wait: float = 0.0
    unevenness: float = 0.0  # The standard deviation of a sample's cost, as a share.
    slow_share: float = 0.0
    slow_seconds: float = 0.0
    readers: float = math.inf  # How many the storage serves at full speed.
    collapse: float = 0.0  # How fast its throughput falls beyond that.
    first_read_cpu: float = 0.0
    sample_bytes: float = 256
    step: float = 0.0  # On the device.
    step_overhead: float = 0.0  # For each batch, on the CPU.
    bucket_gain: float = 1.0  # What less padding saves in the step.
    accelerator: bool = False
    fork_seconds: float = 0.012  # These two are for each worker.
    exit_cpu: float = 0.025
    message_cpu: float = 0.0012  # For each batch, on each side of the queue.
    hyperthreading: float = 0.0  # What a core loses when all are busy.
    noise: float = 0.0  # How much CPU speed varies from run to run.


class Shared:
    """A resource that serves all its users at once, each at `speed(users)`."""

    def __init__(self, speed: Callable[[int], float]) -> None:
        self.speed, self.jobs, self.served = speed, [], 0.0

    def until_next(self) -> float:
        jobs = self.jobs
        return (jobs[0][0] - self.served) / self.speed(len(jobs)) if jobs else math.inf

    def advance(self, seconds: float) -> None:
        if self.jobs:
            self.served += seconds * self.speed(len(self.jobs))


@dataclass
class Epoch:
    """One pass, cut short after `seconds` once every worker has delivered two batches."""

    world: World
    settings: Settings
    rng: random.Random
    seconds: float = math.inf
    now: float = 0.0
    fetches: list[list[float]] = field(default_factory=list)
    consumes: list[float] = field(default_factory=list)
    slow: list[float] = field(default_factory=list)
    launched: float = 0.0
    closed: float = 0.0

    def __post_init__(self) -> None:
        world, self.size = self.world, self.settings.batch_size
        self.batches = math.ceil(world.samples / self.size)
        pace = self.rng.lognormvariate(0, world.noise)
        self.cores = Shared(
            lambda n: (
                pace
                * min(1, world.cores / n)
                * (1 - world.hyperthreading * min(1, n / world.cores))
            )
        )
        self.storage = Shared(lambda n: min(1, world.readers / n) ** (1 + world.collapse))
        self.timers = Shared(lambda n: 1.0)
        self.bytes, self.fetch_cpu = world.sample_bytes * self.size, 0.0  # Of finished batches.
        self.fetches = [[] for _ in range(max(1, self.settings.num_workers))]
        self.runnable, self.parked, self.ready = deque([self.train()]), {}, set()
        self.run()

    def run(self) -> None:
        resources, order = (self.cores, self.storage, self.timers), itertools.count()
        while True:
            while self.runnable:
                process = self.runnable.popleft()
                resource, work = next(process, (None, None))
                if resource == "end":
                    return
                if resource == "until":
                    self.parked[work] = process
                elif resource is not None:
                    heapq.heappush(resource.jobs, (resource.served + work, next(order), process))
            waits = [resource.until_next() for resource in resources]
            self.now += (wait := min(waits))
            for resource in resources:
                resource.advance(wait)
            self.runnable.append(heapq.heappop(resources[waits.index(wait)].jobs)[2])

    def announce(self, event: tuple[str, int]) -> None:
        self.ready.add(event)
        if event in self.parked:
            self.runnable.append(self.parked.pop(event))

    def until(self, event: tuple[str, int]) -> Iterator:
        if event not in self.ready:
            yield "until", event

    def fetch(self, worker: int, start: float, extra_cpu: float) -> Iterator:
        world = self.world
        size = self.size * max(0.2, self.rng.gauss(1, world.unevenness / math.sqrt(self.size)))
        # Samples alternate between waiting and work. A few uneven slices stand for that.
        mixed = 0.05 * world.wait < world.cpu < 20 * world.wait
        cuts = sorted(self.rng.random() for _ in range(3 * mixed))
        for low, high in itertools.pairwise([0, *cuts, 1]):
            if world.wait:
                yield self.storage, world.wait * size * (high - low) / self.settings.fetch_threads
            yield self.cores, (world.cpu * size + extra_cpu) * (high - low)
        self.fetches[worker].append(self.now - start)
        self.fetch_cpu += world.cpu * size + extra_cpu
        at = self.rng.expovariate(world.slow_share) if world.slow_share else math.inf
        delay = 0.0
        while at < self.size:
            self.slow.append(world.slow_seconds)
            delay += world.slow_seconds
            at += self.rng.expovariate(world.slow_share)
        if delay:
            yield self.timers, delay

    def work(self, worker: int) -> Iterator:
        yield self.cores, self.world.first_read_cpu
        for batch in range(worker, self.batches, self.settings.num_workers):
            yield from self.until(("asked", batch))
            start = self.launched if batch == worker else self.now
            yield from self.fetch(worker, start, self.world.message_cpu + self.bytes / 2.5e9)
            self.announce(("sent", batch))

    def pin(self) -> Iterator:
        for batch in range(self.batches):
            yield from self.until(("sent", batch))
            yield self.cores, self.world.message_cpu + self.bytes / 8e9
            self.announce(("pinned", batch))

    def step(self) -> Iterator:
        world, settings = self.world, self.settings
        gain = world.bucket_gain if settings.sampling == "bucket" else 1.0
        pinned = settings.pin_memory and settings.num_workers
        speed = PINNED_BYTES_PER_SECOND if pinned else PAGED_BYTES_PER_SECOND
        copy = self.bytes / speed if world.accelerator else 0.0
        yield self.cores, world.step_overhead
        yield self.timers, copy + world.step * self.size / gain

    def train(self) -> Iterator:
        world, workers, pin = self.world, self.settings.num_workers, self.settings.pin_memory
        for worker in range(workers):
            yield self.cores, world.fork_seconds
            self.runnable.append(self.work(worker))
        self.launched, depth, opened = self.now, self.settings.queue_depth, None
        self.runnable.extend([self.pin()] if pin and workers else [])
        for batch in range(depth):
            self.announce(("asked", batch))
        for batch in range(self.batches):
            if workers:
                yield from self.until(("pinned" if pin else "sent", batch))
            else:
                yield from self.fetch(0, self.now, 0.0)
            start = self.now
            if workers and not pin:
                yield self.cores, world.message_cpu
            self.announce(("asked", batch + depth))
            yield from self.step()
            self.consumes.append(self.now - start)
            opened = opened or self.now
            if self.now - opened >= self.seconds and min(map(len, self.fetches)) >= 2:
                break
        self.closed = self.now
        self.now += world.exit_cpu * workers / min(world.cores, max(1, workers))
        yield "end", None


def epoch_rate(world: World, settings: Settings) -> float:
    """Over several epochs where slow samples make one a matter of luck."""
    seeds = range(4 if world.slow_share else 1)
    seconds = sum(Epoch(world, settings, random.Random(seed)).now for seed in seeds)
    return len(seeds) * world.samples / seconds


class SimulatedBench:
    """Trials take simulated time, so a whole study runs in a moment."""

    def __init__(self, world: World, seed: int, limits: Limits | None = None) -> None:
        self.world, self.rng, self.now = world, random.Random(seed), 0.3
        self.limits = limits or Limits(world.cores, world.cores * 4 * 2**30)
        self.traits = Traits(world.samples, 2 * world.fork_seconds, world.first_read_cpu, 2**25)

    def clock(self) -> float:
        return self.now

    def probe(self, batching: Settings, seconds: float, limit: float) -> Probe:
        began = self.now
        run, size = self.run(batching, seconds, 0, limit), batching.batch_size
        cpu = self.world.cpu / (self.world.cpu + self.world.wait) * float(run.fetch_seconds.mean())
        steps, weight = run.consume_seconds, int(self.world.sample_bytes * size)
        probe = Probe(
            run=run,
            load_cpu_seconds=cpu,
            step_seconds=steps,
            step_cpu_seconds=self.world.step_overhead,
            batch_bytes=weight,
            shared_bytes=weight,
            tensors=2,
            seconds=self.now - began,
            trial_step_seconds=steps.mean(),
        )
        if not self.world.accelerator:
            return probe
        self.now += max(seconds, 2 * steps.mean())
        pinned = steps - weight / PAGED_BYTES_PER_SECOND + weight / PINNED_BYTES_PER_SECOND
        return replace(probe, pinned_step_seconds=pinned, pinned_bytes=1 << weight.bit_length())

    def run(self, settings: Settings, seconds: float, rate: float, limit: float) -> Run:
        epoch = Epoch(self.world, settings, self.rng, seconds)
        if epoch.now > limit:
            self.now += limit
            raise TrialFailed("time", "it was too slow to finish in its time")
        self.now += epoch.now + 0.03
        fetches = [each for each in epoch.fetches if each]
        rounds = min(map(len, fetches))
        steady = [seconds for each in fetches for seconds in each[1:rounds] or each[-1:]]
        fetched, world = sum(map(len, fetches)), self.world
        receiving = world.message_cpu + epoch.bytes / 8e9 * settings.pin_memory
        stepping = world.step_overhead + receiving * bool(settings.num_workers)
        return Run(
            settings,
            settings.batch_size,
            np.array(steady),
            np.array(epoch.consumes) + 1e-9,
            (epoch.fetch_cpu / fetched + stepping) / epoch.cores.speed(1),
            np.array([each[0] for each in fetches]),
            epoch.launched + epoch.now - epoch.closed,
            fetched * settings.batch_size,
            np.array(epoch.slow),
        )
