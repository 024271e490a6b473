"""Runs the step until its time has settled."""

import itertools
import pickle
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass

from speedtune.measure.step.compiling import TimeLimit
from speedtune.measure.step.runner import StepRunner

_JITTER_SECONDS = 0.05
_MOST_STEPS = 60


@dataclass(frozen=True)
class LoneStep:
    """One step that has the device to itself, from its start until the device is idle again."""

    seconds: float
    cpu_seconds: float
    queued: float  # The seconds of it that came after the step had returned.
    compiled: bool  # Whether torch.compile says that it did.

    def agrees_with(self, other: "LoneStep") -> bool:
        quicker, slower = sorted((self.seconds, other.seconds))
        is_close = slower - quicker < max(_JITTER_SECONDS, quicker / 2)
        return is_close and not (self.compiled or other.compiled)


def lone_step(runner: StepRunner, batch: object) -> LoneStep:
    count, start, cpu = runner.compiling.count, time.perf_counter(), time.process_time()
    start += runner.take(batch)
    returned = time.perf_counter()
    runner.device.synchronize()
    end, cpu = time.perf_counter(), time.process_time() - cpu
    queued = end - returned if runner.device.active else 0.0
    return LoneStep(end - start, cpu, queued, runner.compiling.count > count)


def warm_up(
    runner: StepRunner,
    longest: list[bytes],
    usual: Iterator[bytes],
    seconds: float,
    limit: TimeLimit,
    most_steps: float,
) -> tuple[LoneStep, bool]:
    """The last step, and whether any two agreed. It should take about `seconds`, compiling aside.

    It begins with the `longest` batch if there is one, and goes on with the endless `usual` ones.
    A step that disagrees with the last may only have had a larger batch, so it runs again on the
    same one. What it saves then was a one-time cost, and more batches have to pass without one.
    """
    compiling, soon = runner.compiling, TimeLimit(seconds, runner.compiling)
    refunded, count, batches = compiling.seconds, compiling.count, itertools.chain(longest, usual)
    batch, calm, last = next(batches), 0, None
    alike: list[LoneStep] = []  # The latest steps that agree, on batches of this one's size.
    with runner.trial():
        for done in range(1, _MOST_STEPS + 1):
            with nullcontext() if last else compiling.first_step():
                step = lone_step(runner, pickle.loads(batch))
            agrees = last is not None and step.agrees_with(last)
            if alike and not agrees:
                if not (step.compiled or alike[-1].compiled):
                    compiling.note(sum(max(0.0, each.seconds - step.seconds) for each in alike))
                alike, calm = [], 0
            calm = 0 if step.compiled else calm + agrees
            last, alike = step, [*alike, step]

            was_costly = compiling.seconds - refunded > 4 * _JITTER_SECONDS
            is_usual = not longest or batch is not longest[0]
            # The more often it was slow, the more batches it takes to trust it.
            wanted = 2 + was_costly * (compiling.count - count) - (step.seconds > soon.left)
            if is_usual and calm >= wanted:
                compiling.settled()
                break
            # Only a second step can tell whether one was slow or was compiling.
            may_be_compiling = step.compiled or (len(alike) == 1 and (done == 1 or was_costly))
            if compiling.unsettled or (step.seconds > limit.left and not may_be_compiling):
                break
            if done % most_steps == 0:  # A scheduler may end with the epoch.
                runner.snapshot.restore_for_next_trial()
            if agrees and len(batch) != len(batch := next(batches)):
                alike = []
        else:
            compiling.unsettled = True
    return step, calm > 0 or compiling.unsettled
