"""Runs the step until its time has settled."""

import itertools
import pickle
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass

from speedtune.measure.step.compiling import Compiling, TimeLimit
from speedtune.measure.step.runner import StepRunner

_JITTER_SECONDS = 0.05
_AGREEING = 5  # Where there is time. The first few steps may all be slow alike.
_MOST_STEPS = 100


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
    count = runner.compiling.count
    start = time.perf_counter()
    cpu = time.process_time()
    start += runner.take(batch)
    returned = time.perf_counter()
    runner.device.synchronize()
    end = time.perf_counter()
    cpu = time.process_time() - cpu
    queued = end - returned if runner.device.active else 0.0
    return LoneStep(end - start, cpu, queued, runner.compiling.count > count)


class _Settling:
    """Tells one-time costs from a step's usual time, by running a batch again.

    A step that disagrees with the last may only have had a larger batch, so it runs again on the
    same one. What it saves then was a one-time cost, unless the same batch is slow again, as with
    gradient accumulation.
    """

    def __init__(self, compiling: Compiling) -> None:
        self._compiling = compiling
        self._before = (compiling.count, compiling.seconds)
        self._last: LoneStep | None = None
        self.same_size: list[LoneStep] = []  # The steps on batches of the current size.
        self.streak: list[LoneStep] = []  # The latest of them that agree.
        self.agreed = 0  # Steps that agreed with the last, since the latest one-time cost.
        self.recurrences = 0

    @property
    def costs(self) -> int:
        """How many one-time costs there were, if they add up to more than jitter."""
        count, seconds = self._before
        is_real = self._compiling.seconds - seconds > 4 * _JITTER_SECONDS
        return is_real * (self._compiling.count - count)

    def add(self, step: LoneStep) -> bool:
        """Whether to go on to another batch."""
        agrees = self._last is not None and step.agrees_with(self._last)
        if self.streak and not agrees:
            if any(map(step.agrees_with, self.same_size)):
                self.recurrences += 1
            elif not (step.compiled or self.streak[-1].compiled):
                self._compiling.note(sum(max(0.0, s.seconds - step.seconds) for s in self.streak))
            self.streak = []
            self.agreed = 0
        self.agreed = 0 if step.compiled else self.agreed + agrees
        self._last = step
        self.streak.append(step)
        self.same_size.append(step)
        # A pattern in the step must not keep time with the change of batches.
        return agrees and self.agreed > (self.costs > 2 and self.costs % 2)

    def change_size(self) -> None:
        self.same_size = []
        self.streak = []


@dataclass(frozen=True)
class Warm:
    step: LoneStep  # The last one.
    is_typical: bool  # Otherwise steps take turns being slow and quick.
    is_confirmed: bool  # Otherwise time ran out before two agreed.


def warm_up(
    runner: StepRunner,
    longest: list[bytes],
    usual: Iterator[bytes],
    seconds: float,
    limit: TimeLimit,
    most_steps: float,
) -> Warm:
    """Begins with the `longest` batch if there is one, and goes on with the endless `usual` ones.

    It should take about `seconds`, compiling aside.
    """
    compiling = runner.compiling
    batches = itertools.chain(longest, usual)
    seen = _Settling(compiling)
    soon = TimeLimit(seconds, compiling)
    batch = next(batches)
    with runner.trial():
        for done in range(1, _MOST_STEPS + 1):
            with compiling.first_step() if done == 1 else nullcontext():
                step = lone_step(runner, pickle.loads(batch))
            goes_on = seen.add(step)
            # The more often it was slow, the more batches it takes to trust it.
            wanted = seen.costs + (1 if step.seconds > soon.left else _AGREEING)
            is_usual = not longest or batch is not longest[0]
            if (is_usual and seen.agreed >= wanted) or seen.recurrences >= 2:
                compiling.settled()
                break
            # Only a second step can tell whether one was slow or was compiling.
            is_new = len(seen.streak) == 1 and (done == 1 or seen.costs)
            if compiling.unsettled or (step.seconds > limit.left and not (step.compiled or is_new)):
                break
            if done % most_steps == 0:  # A scheduler may end with the epoch.
                runner.snapshot.restore_for_next_trial()
            if goes_on and len(batch) != len(batch := next(batches)):
                seen.change_size()
        else:
            compiling.unsettled = True
    is_confirmed = bool(seen.agreed or seen.recurrences or compiling.unsettled)
    return Warm(step, not seen.recurrences, is_confirmed)
