"""Times the step on batches that are already loaded."""

import itertools
import pickle
import time
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from speedtune.machine.nvml import Reading
from speedtune.measure.step.compiling import TimeLimit
from speedtune.measure.step.runner import StepRunner
from speedtune.measure.step.warm_up import lone_step
from speedtune.measure.survey.sample_picker import spread
from speedtune.records.measurements import Run, Seconds

_ROUND_BYTES, _ROUND_BATCHES = 256 * 2**20, 32  # Of the copies that are made ready for a device.
Pinning = Literal["none", "ahead", "in the loop"]  # The pin thread works ahead of the step.


@dataclass(frozen=True)
class Stepped:
    seconds: Seconds
    cpu_seconds: float  # For one step.
    gpu: Reading = field(default_factory=Reading)
    queued_seconds: float = 0.0  # What the device still has to do when a step returns.

    def less_overlap(self, load_seconds: float) -> "Stepped":
        """With what the device gets done while the host loads for this long taken off."""
        hidden = min(self.queued_seconds, load_seconds)
        return replace(self, seconds=np.maximum(0.0, self.seconds - hidden))

    def added_to(self, run: Run) -> Run:
        consume, cpu = run.consume_seconds + self.seconds, run.cpu_seconds + self.cpu_seconds
        run = replace(run, consume_seconds=consume, cpu_seconds=cpu, gpu=self.gpu)
        return replace(run, estimated=run.estimated or bool(self.seconds.any()))


@dataclass(frozen=True)
class StepCosts:
    """What a probe finds out about the step."""

    ceiling: Stepped  # With no wait between batches.
    in_loop: Stepped  # What it adds to loading without workers.
    pinned: Stepped | None = None  # The ceiling on pinned batches.
    warmed: bool = True


NO_STEP = StepCosts(Stepped(np.zeros(1), 0.0), Stepped(np.zeros(1), 0.0))


def time_steps(
    runner: StepRunner,
    kept: list[bytes],
    seconds: float,
    limit: TimeLimit,
    most_steps: float,
    load_seconds: float = 0.0,
    pinning: Pinning = "none",
) -> Stepped:
    """What each step adds to a loop that waits `load_seconds` for each batch."""

    def trial() -> Stepped:
        timer = _Timer(runner, kept, seconds, limit.deadline, most_steps)
        with runner.trial():
            runner.device.synchronize()
            with runner.card.watch() as gpu:
                is_queued = runner.step and runner.device.active
                found = timer.queued(load_seconds, pinning) if is_queued else timer.lone(pinning)
        return replace(found, gpu=gpu)

    return runner.compiling.run_clear(trial)


@dataclass
class _Timer:
    """Steps for about `seconds`, and starts none that would end after `deadline`."""

    runner: StepRunner
    kept: list[bytes]
    seconds: float
    deadline: float
    most_steps: float

    def __post_init__(self) -> None:
        # A step may change its batch, so each gets a new copy.
        order = spread([len(each) for each in self.kept])
        self._source = itertools.cycle([self.kept[at] for at in order])

    def _is_enough(self, times: list[float], spent: float, next_seconds: float) -> bool:
        is_precise = len(times) > 2 and np.std(times) / np.mean(times) < 0.04 * len(times) ** 0.5
        is_long = spent > self.seconds and (spent > 3 * self.seconds or is_precise)
        return bool(is_long) or time.perf_counter() + next_seconds > self.deadline

    def lone(self, pinning: Pinning) -> Stepped:
        times, cpu, spent = list[float](), 0.0, 0.0
        while True:
            start = time.perf_counter()
            batch = pickle.loads(next(self._source))
            loaded = time.perf_counter()
            batch = batch if pinning == "none" else self.runner.device.pin(batch)
            pinned = time.perf_counter()
            step = lone_step(self.runner, batch)
            times.append(step.seconds + (pinned - loaded) * (pinning == "in the loop"))
            spent += pinned - start
            cpu, spent = cpu + step.cpu_seconds, spent + step.seconds
            if len(times) >= self.most_steps or self._is_enough(times, spent, step.seconds):
                return Stepped(np.array(times), cpu / len(times))

    def _round(
        self, packed: list[bytes], load_seconds: float, pinning: Pinning
    ) -> tuple[list[float], float, float]:
        """From an idle device to an idle device: the host's time for each step, its CPU time, and
        its wait at the end. All copies are made first, or the device would work on unseen."""
        runner, times = self.runner, []
        batches = [pickle.loads(each) for each in packed]
        batches = [runner.device.pin(each) for each in batches] if pinning == "ahead" else batches
        cpu = time.process_time()
        for at, batch in enumerate(batches):
            time.sleep(load_seconds if at else 0.0)
            start = time.perf_counter()
            start += runner.take(runner.device.pin(batch) if pinning == "in the loop" else batch)
            times.append(time.perf_counter() - start)
        start = time.perf_counter()
        runner.device.synchronize()
        return times, time.process_time() - cpu, time.perf_counter() - start

    def queued(self, load_seconds: float, pinning: Pinning) -> Stepped:
        """A device works on while the host loads. So a round of steps takes the loop's true pace
        for each of them, plus a fixed time to fill and drain the queue. A round of the first step
        alone has that fixed time too, and the difference leaves the pace, however deep the queue.
        """
        fitting = max(2, min(_ROUND_BATCHES, _ROUND_BYTES // max(map(len, self.kept))))
        added, queued = list[float](), list[float]()
        cpu, spent, steps = 0.0, 0.0, 0
        while True:
            first = next(self._source)
            (alone,), alone_cpu, tail = self._round([first], 0.0, pinning)
            queued.append(tail)
            pace = max(alone + tail, load_seconds + alone)
            wanted = max(2, round(self.seconds / pace))
            room = (self.deadline - time.perf_counter()) / pace - 1
            if (count := int(min(wanted, fitting, room, self.most_steps - steps - 2))) < 1:
                if not added:
                    added, cpu = [alone + max(0.0, tail - load_seconds)], alone_cpu
                break
            rest = itertools.islice(self._source, count)
            times, round_cpu, end = self._round([first, *rest], load_seconds, pinning)
            lag = times[0] - alone + end - tail  # How far the device fell behind the host.
            each = max(0.0, sum(times[1:]) + lag) / count
            # Where the host ran ahead, its own times say nothing of how steps vary.
            is_in_step = abs(lag) < 0.1 * sum(times[1:])
            host = [seconds * each * count / sum(times[1:]) for seconds in times[1:]]
            added += host if is_in_step else [each] * count
            cpu += round_cpu * count / (count + 1)
            spent, steps = spent + count * (each + load_seconds), steps + count + 2
            paces = [seconds + load_seconds + 1e-9 for seconds in added]
            if steps >= self.most_steps or self._is_enough(paces, 1.5 * spent, 3 * pace):
                break
        return Stepped(np.array(added), cpu / len(added), queued_seconds=float(np.median(queued)))
