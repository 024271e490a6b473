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

# Limits on the copies that are made ready for a device.
_ROUND_BYTES = 256 * 2**20
_ROUND_BATCHES = 32
_CYCLE_STEPS = 15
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
        consume = run.consume_seconds + self.seconds
        cpu = run.cpu_seconds + self.cpu_seconds
        run = replace(run, consume_seconds=consume, cpu_seconds=cpu, gpu=self.gpu)
        return replace(run, estimated=run.estimated or bool(self.seconds.any()))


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
        timer = _Timer(
            runner=runner,
            kept=kept,
            seconds=seconds,
            deadline=limit.deadline,
            most_steps=most_steps,
        )
        with runner.trial():
            runner.device.synchronize()
            with runner.card.watch() as gpu:
                is_queued = runner.step and runner.device.active
                found = timer.queued(load_seconds, pinning) if is_queued else timer.lone(pinning)
        return replace(found, gpu=gpu)

    return runner.compiling.run_clear(trial)


@dataclass(kw_only=True)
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
        times = list[float]()
        cpu = 0.0
        spent = 0.0
        while True:
            start = time.perf_counter()
            batch = pickle.loads(next(self._source))
            loaded = time.perf_counter()
            batch = batch if pinning == "none" else self.runner.pinned(batch)
            pinned = time.perf_counter()
            step = lone_step(self.runner, batch)
            pinning_seconds = pinned - loaded if pinning == "in the loop" else 0.0
            times.append(step.seconds + pinning_seconds)
            spent += pinned - start + step.seconds
            cpu += step.cpu_seconds
            if len(times) >= self.most_steps or self._is_enough(times, spent, step.seconds):
                return Stepped(np.array(times), cpu / len(times))

    def _round(
        self, packed: list[bytes], load_seconds: float, pinning: Pinning
    ) -> tuple[list[float], float, float]:
        """From an idle device to an idle device: the host's time for each step, its CPU time, and
        its wait at the end. All copies are made first, or the device would work on unseen."""
        runner = self.runner
        times = []
        batches = [pickle.loads(each) for each in packed]
        batches = [runner.pinned(each) for each in batches] if pinning == "ahead" else batches
        cpu = time.process_time()
        for at, batch in enumerate(batches):
            if at and load_seconds:
                time.sleep(load_seconds)
            start = time.perf_counter()
            start += runner.take(runner.pinned(batch) if pinning == "in the loop" else batch)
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
        added = list[float]()
        queued = list[float]()
        cpu = 0.0
        spent = 0.0
        steps = 0
        while True:
            first = next(self._source)
            (alone,), alone_cpu, tail = self._round([first], 0.0, pinning)
            queued.append(tail)
            pace = max(alone + tail, load_seconds + alone)
            # Steps may differ in a cycle, as with gradient accumulation.
            cycle = 0 if load_seconds else min(_CYCLE_STEPS, int(5 * self.seconds / pace))
            wanted = max(2, cycle, round(self.seconds / pace))
            room = (self.deadline - time.perf_counter()) / pace - 1
            if (count := int(min(wanted, fitting, room, self.most_steps - steps - 2))) < 1:
                if not added:
                    added = [alone + max(0.0, tail - load_seconds)]
                    cpu = alone_cpu
                break
            rest = itertools.islice(self._source, count)
            times, round_cpu, end = self._round([first, *rest], load_seconds, pinning)
            host = sum(times)
            behind = max(0.0, end - load_seconds)
            # The lone step may be unlike the others, so the round itself sets limits. At most, the
            # device's backlog would also have hidden the host's part of one more step.
            least = host + max(0.0, behind - times[0])
            most = host + behind
            total = min(max((host + end - alone - tail) * len(times) / count, least), most)
            # Where the host ran ahead, its own times say nothing of how steps vary.
            shares = np.divide(times, host) if total < 1.1 * host else [1 / len(times)] * len(times)
            added += [total * share for share in shares]
            cpu += round_cpu
            spent += total + count * load_seconds
            steps += count + 2
            paces = [seconds + load_seconds + 1e-9 for seconds in added]
            if steps >= self.most_steps or self._is_enough(paces, 1.5 * spent, 3 * pace):
                break
        return Stepped(np.array(added), cpu / len(added), queued_seconds=float(np.median(queued)))
