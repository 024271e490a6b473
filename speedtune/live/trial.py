"""Judges a change from windows with the old settings and with the new."""

import enum
import math
from dataclasses import dataclass, field

from speedtune.live.model import Machine, Model, time_saved
from speedtune.live.proposals import Change
from speedtune.live.windows import Mean, Window, pooled

_CLEAR_GAIN = 0.15  # Drift does not explain more than this, so the old settings don't run again.
_CONTENDED = 1.3  # Workers that take this much longer for a batch are in each other's way.
_SPARE_READERS = 1.3  # Times as many workers as the storage serves at once.
_MARGIN = 0.02
# The gain that a change must show. Giving workers back may cost a little, and so may a change that
# is known to save work, whose gain is often smaller than the noise of a few batches.
_LEAST_GAIN = {
    Change.OWN: 0.0,
    Change.FEWER_WORKERS: -_MARGIN,
    Change.BUFFERS: -_MARGIN,
    Change.PINNING: -_MARGIN,
}


class Verdict(enum.Enum):
    WON = enum.auto()
    LOST = enum.auto()
    OPEN = enum.auto()


@dataclass
class Trial:
    change: Change
    machine: Machine
    old: list[Window]  # The first is from before the trial.
    new: list[Window] = field(default_factory=list)

    def _models(self) -> tuple[Model, Model]:
        return Model(pooled(self.old), self.machine), Model(pooled(self.new), self.machine)

    @property
    def _least_gain(self) -> float:
        return _LEAST_GAIN.get(self.change, _MARGIN)

    def gain(self) -> Mean | None:
        """As a share of the old pace. None if no batch has had the new settings."""
        before, after = self._models()
        if not after.seen.batches:
            return None
        saved = time_saved(before, after)
        return Mean(saved.value / before.pace, saved.error / before.pace)

    def verdict(self) -> Verdict:
        gain, least = self.gain(), self._least_gain
        if gain is None:
            return Verdict.LOST if len(self.new) > 1 else Verdict.OPEN
        is_harmless = self._is_harmless()
        if gain.value + 1.5 * gain.error < least and not (is_harmless and self._was_unlucky()):
            return Verdict.LOST
        if is_harmless:
            return Verdict.WON
        is_sure = gain.value - 2 * gain.error > least
        is_no_drift = len(self.old) > 1 or gain.value > _CLEAR_GAIN or least < 0
        return Verdict.WON if is_sure and is_no_drift else Verdict.OPEN

    def has_won(self) -> bool:
        """If it has to be decided now."""
        verdict, gain = self.verdict(), self.gain()
        if verdict is Verdict.OPEN:
            return gain is not None and gain.value > self._least_gain
        return verdict is Verdict.WON

    def _is_harmless(self) -> bool:
        """Rare stalls and uneven steps hide a gain for hundreds of batches. So the model is
        believed where its assumptions hold: cores are free, and nothing has become slower."""
        if self.change in (Change.BUFFERS, Change.PINNING):
            return True
        before, after = self._models()
        steps = after.seen.step.minus(before.seen.step)
        is_undisturbed = not (after.is_saturated or before.has_busy_step or self._is_contended())
        has_same_steps = steps.value < 2 * steps.error + _MARGIN * before.seen.step.value
        return self.change is Change.MORE_WORKERS and is_undisturbed and has_same_steps

    def _was_unlucky(self) -> bool:
        """Whether the new settings met slow batches, of which the old ones had seen none."""
        before, after = (each.seen for each in self._models())
        return after.load.value > _CONTENDED * before.load.value and not self._is_contended()

    def _is_contended(self) -> bool:
        before, after = (each.seen for each in self._models())
        # Sending a batch alone can double the time of a very quick one.
        is_busy = after.usual_load > 0.3 * after.settings.num_workers * after.step.value
        return is_busy and after.usual_load > _CONTENDED * before.usual_load

    def would_fewer_lose_too(self) -> bool:
        """If each worker had a core and the step still slowed, loading beside it is the cause."""
        before, after = (each.seen for each in self._models())
        steps = after.step.minus(before.step)
        is_slower = steps.value > 2 * steps.error + _CLEAR_GAIN * before.step.value
        return is_slower and after.settings.num_workers <= self.machine.cpus

    def enough_workers(self) -> float:
        """To keep the storage busy, if the new workers wait longer for it than the old ones did."""
        old, new = self._models()
        before, after = old.seen, new.seen
        is_even = after.load.value < _CONTENDED * after.usual_load
        longer = after.storage_wait - before.storage_wait
        least = max((_CONTENDED - 1) * before.storage_wait, 0.2 * after.load.value)
        # Where the system tells of no wait for a core, full cores would pass for slow storage.
        may_be_cores = new.is_saturated and not after.core_wait
        if may_be_cores or not (is_even and longer > least and self._is_contended()):
            return math.inf
        served_at_once = after.settings.num_workers * (1 - longer / after.load.value)
        return math.ceil(_SPARE_READERS * served_at_once)
