"""Whole training jobs on the simulator's machines, with fixed settings or with the live search.

The real timer and search run here, on simulated times. Steps are noisy, and the storage or the step
may change in mid-job.
"""

import heapq
import itertools
import math
import random
from collections import deque
from dataclasses import dataclass, field, replace

from simulated_search import random_world
from simulator import PAGED_BYTES_PER_SECOND, PINNED_BYTES_PER_SECOND, Shared, World

from speedtune.engine.workers.board import LoadingCosts, differ_in_switches_only
from speedtune.live.model import Machine
from speedtune.live.proposals import Change, is_worth_pinning, is_worth_reusing
from speedtune.live.search import Allowed, Learned, LiveSearch
from speedtune.live.timer import Timed, WindowTimer
from speedtune.records.measurements import BatchWeight
from speedtune.settings import Settings

BATCH = 64
CHECK_SECONDS = 0.4


@dataclass(frozen=True)
class Job:
    world: World
    own: Settings = field(default_factory=lambda: Settings(batch_size=BATCH))
    steps: int = 2000
    step_noise: float = 0.0  # The standard deviation of a step's time, as a share.
    step_threads: int = 1  # Of `step_overhead`. They wait for each other.
    changes: tuple[tuple[int, World], ...] = ()  # The world from each of these steps on.
    draws: bool = False


def random_job(seed):
    rng, world = random.Random(f"job {seed}"), random_world(seed)
    factor = rng.choice([0.25, 0.5, 2, 4])
    later = rng.choice(
        [
            world,
            replace(world, wait=(world.wait or 1e-3) * factor),
            replace(world, step=world.step * factor),
        ]
    )
    return Job(
        world,
        own=Settings(num_workers=rng.choice([0, 0, 2, 4, 8]), batch_size=BATCH),
        step_noise=rng.uniform(0.02, 0.3),
        changes=((rng.randrange(300, 1500), later),),
        draws=rng.random() < 0.5,
    )


class _Workers:
    """One set, with its pin thread."""

    def __init__(self, run, settings):
        self.run, self.settings = run, settings
        self.asked = self.taken = self.drained = 0
        self.has_ended = False

    def start(self):
        for worker in range(self.settings.num_workers):
            yield self.run.cores, self.run.world.fork_seconds
            self.run.runnable.append(self._work(worker))
        if self.settings.pin_memory:
            self.run.runnable.append(self._pin())

    def ask(self, depth, batches_left):
        while self.asked - self.taken < min(depth, batches_left):
            self.run.announce((self, "asked", self.asked))
            self.asked += 1

    def is_drained(self):
        return self.asked == self.taken or self.drained >= 2 * self.settings.num_workers

    def take(self):
        yield from self.run.until(
            (self, "pinned" if self.settings.pin_memory else "sent", self.taken)
        )
        self.taken += 1

    def _work(self, worker):
        run, first_read = self.run, self.run.world.first_read_cpu
        for task in itertools.count(worker, self.settings.num_workers):
            yield from run.until((self, "asked", task))
            if self.has_ended:
                return
            began = run.now
            sending = run.bytes / (1e10 if self.settings.reuse_buffers else 2.5e9)
            cpu, core_wait = yield from run.load(first_read + run.world.message_cpu + sending)
            seconds, first_read = run.now - began, 0.0
            costs = LoadingCosts(
                1, seconds, seconds**2, 1 / seconds, cpu, 0.0, run.job.draws, core_wait
            )
            run.costs = LoadingCosts(*map(sum, zip(run.costs, costs, strict=True)))
            run.announce((self, "sent", task))

    def _pin(self):
        run = self.run
        for task in itertools.count():
            yield from run.until((self, "sent", task))
            yield run.cores, run.world.message_cpu + run.bytes / 8e9
            run.announce((self, "pinned", task))


class Run:
    """With `fixed` settings, or else tuned. `history` has each step's end and settings."""

    def __init__(self, job, fixed=None, seed=0, first=None, learned=None, budget=30):
        self.job, self.world, self.now = job, job.world, 0.0
        self.bytes, self.costs = job.world.sample_bytes * BATCH, LoadingCosts()
        self.wanted = self.settings = fixed or first or job.own
        self.history, self.workers, self.search = [], None, None
        self._data, self._steps = random.Random(seed), random.Random(seed + 1)
        self._speed, self._has_checked = 1.0, False
        self.cores = Shared(self._core_speed)
        self.storage = Shared(lambda n: min(1, self.world.readers / n) ** (1 + self.world.collapse))
        self.timers = Shared(lambda n: 1.0)
        if not fixed:
            self.timer = WindowTimer(lambda: self.costs)
            self.search = LiveSearch(
                own=job.own,
                first=self.wanted,
                machine=Machine(cpus=job.world.cores),
                allow=self._allow,
                budget=budget,
                learned=learned or Learned(),
            )
            self._requests = self.search.run()
            self.timer.begin(next(self._requests))
        self.runnable, self._parked, self._ready = deque([self._train()]), {}, set()
        self._simulate()

    def _core_speed(self, users):
        world = self.world
        sharing = 1 - world.hyperthreading * min(1, users / world.cores)
        return self._speed * min(1, world.cores / users) * sharing

    def _simulate(self):
        resources, order = (self.cores, self.storage, self.timers), itertools.count()
        while True:
            while self.runnable:
                process = self.runnable.popleft()
                resource, work = next(process, (None, None))
                if resource == "end":
                    return
                if resource == "until":
                    self._parked[work] = process
                elif resource is not None:
                    heapq.heappush(resource.jobs, (resource.served + work, next(order), process))
            waits = [resource.until_next() for resource in resources]
            self.now += (wait := min(waits))
            for resource in resources:
                resource.advance(wait)
            self.runnable.append(heapq.heappop(resources[waits.index(wait)].jobs)[2])

    def announce(self, event):
        self._ready.add(event)
        if event in self._parked:
            self.runnable.append(self._parked.pop(event))

    def until(self, event):
        if event not in self._ready:
            yield "until", event
        self._ready.remove(event)

    def _compute(self, seconds):
        """Gives the CPU time that it was charged, which a slower or a shared core raises."""
        users = len(self.cores.jobs) + 1
        charged = seconds * min(1, self.world.cores / users) / self._core_speed(users)
        yield self.cores, seconds
        return charged

    def load(self, extra_cpu):
        """Gives its CPU time, and how long it has waited for a core."""
        world, rng = self.world, self._data
        size = BATCH * max(0.2, rng.gauss(1, world.unevenness / math.sqrt(BATCH)))
        cpu, computing, cut = 0.0, 0.0, rng.random()
        for share in (cut, 1 - cut):
            if world.wait:
                yield self.storage, world.wait * size * share
            began = self.now
            cpu += yield from self._compute((world.cpu * size + extra_cpu) * share)
            computing += self.now - began
        at = rng.expovariate(world.slow_share) if world.slow_share else math.inf
        while at < BATCH:
            yield self.timers, world.slow_seconds
            at += rng.expovariate(world.slow_share)
        return cpu, max(0.0, computing - cpu)

    def _step(self):
        world, threads = self.world, self.job.step_threads
        pinned = self.settings.pin_memory and self.settings.num_workers
        speed = PINNED_BYTES_PER_SECOND if pinned else PAGED_BYTES_PER_SECOND
        size = max(0.2, self._steps.gauss(1, self.job.step_noise))
        for _ in range(threads - 1):
            self.runnable.append(iter([(self.cores, world.step_overhead * size)]))
        # A thread that has lost its core holds up the others.
        is_disturbed = threads > 1 and len(self.cores.jobs) + threads > world.cores
        cpu = yield from self._compute(world.step_overhead * size * (1.6 if is_disturbed else 1))
        yield self.timers, self.bytes / speed * world.accelerator + world.step * BATCH * size
        return cpu * threads

    def _end_workers(self):
        if self.workers:
            self.workers.has_ended = True
            count, self.workers = self.workers.settings.num_workers, None
            yield self.timers, self.world.exit_cpu * count / min(self.world.cores, count)

    def _take_up_settings(self, is_first):
        """As the engine does."""
        wanted, now, own = self.wanted, self.settings, self.job.own.num_workers
        has_own_workers = wanted.num_workers == now.num_workers == own
        same_depth = now if has_own_workers else now.but(prefetch_factor=wanted.prefetch_factor)
        if self.workers and differ_in_switches_only(same_depth, wanted):
            self.settings = self.workers.settings = wanted
        elif is_first or not self.workers or (not has_own_workers and self.workers.is_drained()):
            yield from self._end_workers()
            self.settings = wanted
        if self.settings.num_workers and not self.workers:
            self.workers = _Workers(self, self.settings)
            yield from self.workers.start()

    def _fetch(self, left, is_first):
        if self.wanted != self.settings or (self.settings.num_workers and not self.workers):
            yield from self._take_up_settings(is_first)
        if not self.workers:
            cpu, _ = yield from self.load(0.0 if self.history else self.world.first_read_cpu)
            return cpu
        counts = {self.wanted.num_workers, self.settings.num_workers, self.job.own.num_workers}
        is_draining = self.wanted != self.settings and len(counts) > 1
        depth = 0 if is_draining else self.settings.queue_depth
        self.workers.drained = self.workers.drained + 1 if is_draining else 0
        self.workers.ask(depth, left)
        yield from self.workers.take()
        self.workers.ask(depth, left - 1)
        if self.settings.pin_memory:
            return 0.0
        return (yield from self._compute(self.world.message_cpu))

    def _allow(self, proposal, seen):
        settings, seconds = proposal.settings, 0.0
        if proposal.change is Change.INDEXING:
            return Allowed(self.search.settings)
        weight = BatchWeight(shared_bytes=int(self.bytes), tensors=2)
        may_pin = self.world.accelerator and is_worth_pinning(weight, seen)
        if not (seen.settings.pin_memory or may_pin):
            settings = settings.but(pin_memory=False)
        if not (seen.settings.reuse_buffers or is_worth_reusing(weight, seen)):
            settings = settings.but(reuse_buffers=False)
        if proposal.change is Change.MORE_WORKERS and not self._has_checked:
            self._has_checked, seconds = True, CHECK_SECONDS
        self._pause += seconds
        return Allowed(settings, self.job.draws, seconds)

    def _train(self):
        job, changes, speeds = self.job, dict(self.job.changes), random.Random(2)
        length = math.ceil(job.world.samples / BATCH)
        step, step_cpu = None, 0.0
        for number in range(job.steps):
            self.world = changes.get(number, self.world)
            if number % 50 == 0:
                self._speed = speeds.lognormvariate(0, self.world.noise)
            position, began = number % length, self.now
            if self.search and not position:
                self.timer.begin_epoch(began)
            left = min(length - position, job.steps - number)
            cpu = yield from self._fetch(left, position == 0)
            if self.search:
                timed = Timed(step if position else None, step_cpu, self.now - began, cpu)
                yield from self._tune(timed, length, length - position - 1)
            began = self.now
            step_cpu = yield from self._step()
            step = self.now - began
            self.history.append((self.now, self.settings))
            if position == length - 1 and not self.settings.keep_workers:
                began = self.now
                yield from self._end_workers()
                if self.search:
                    self.timer.end_epoch(self.now - began)
        yield "end", None

    def _tune(self, timed, length, remaining):
        self.timer.add(self.settings, timed)
        if self.timer.left == 0:
            self._pause = 0.0
            request = self._requests.send(self.timer.close(length, remaining))
            self.wanted = request.settings
            self.timer.begin(request)
            yield self.timers, self._pause

    def seconds(self, first, last):
        """From the end of one step to the end of another."""
        return self.history[last][0] - self.history[first][0]

    @property
    def switches(self):
        settings = [each for _, each in self.history]
        return [at for at in range(1, len(settings)) if settings[at] != settings[at - 1]]


def best_fixed(job):
    """The run of the fastest settings that DataLoader itself has, by a descent over a grid."""
    counts = [0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256]
    runs = {}

    def run(settings):
        if settings not in runs:
            runs[settings] = Run(job, settings)
        return runs[settings].now

    best = job.own.but(num_workers=job.world.cores, prefetch_factor=8, pin_memory=True)
    for _ in range(2):
        best = min((best.but(num_workers=count) for count in counts), key=run)
        best = min((best.but(pin_memory=pin) for pin in (False, True)), key=run)
        best = min((best.but(prefetch_factor=depth) for depth in (2, 8, 32)), key=run)
    return runs[best]
