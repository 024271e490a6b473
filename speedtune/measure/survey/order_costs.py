"""How the cost of a sample changes along an order that is not shuffled.

An epoch over two joined datasets, or over sorted ones, has cheap stretches and costly ones. No
queue evens those out, so each kind of stretch is timed, and counts for its share of the epoch.
"""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from speedtune._compat.dataloader import Loader
from speedtune.isolation.read_samples import read_one
from speedtune.loading.samplers import Indices
from speedtune.records.measurements import Seconds

GOLDEN = 0.6180339887
READS = 4  # At each place. The first may have to seek.
_FEWEST_PLACES = 6
_ENOUGH_PLACES = 16
_MOST_PLACES = 256
FEWEST_READS = 2 * READS * _FEWEST_PLACES
_ALIKE = 1.6  # Costs within this factor are of one kind.
_NEGLIGIBLE_SECONDS = 5e-5
_STRETCH_SECONDS = 0.15
_SEEK_SHARE = 0.03  # Of a trial's time, what jumping from stretch to stretch may add.


class Look(NamedTuple):
    """At one place in the order."""

    seconds: float  # For a sample, as is the next.
    cpu_seconds: float
    seek_seconds: float
    unevenness: float = 1.0  # The slowest read here, against the fastest.

    @property
    def level(self) -> float:
        return math.log(self.seconds + _NEGLIGIBLE_SECONDS, _ALIKE)


def look_at(loader: Loader, keys: Sequence[Any]) -> Look:
    """Runs in the child."""
    clocks = [(time.perf_counter(), time.thread_time())]
    for key in keys:
        read_one(loader, key)
        clocks.append((time.perf_counter(), time.thread_time()))
    took = np.diff(clocks, axis=0)
    seconds, cpu = np.median(took[1:] if len(took) > 1 else took, axis=0).tolist()
    each = took[min(1, len(took) - 1) :, 0] + _NEGLIGIBLE_SECONDS
    seek = max(0.0, float(took[0, 0]) - seconds)
    return Look(seconds, min(cpu, seconds), seek, float(each.max() / each.min()))


@dataclass(frozen=True)
class OrderCosts:
    """The order, cut into stretches. Kinds are numbered from the cheapest up."""

    ends: Indices
    kinds: Indices  # Of each stretch.
    seconds: Seconds  # Of a sample of each kind, as is the next.
    cpu_seconds: Seconds
    seek_seconds: float

    @property
    def shares(self) -> Seconds:
        return np.asarray(np.bincount(self.kinds, np.diff(self.ends, prepend=0)) / self.ends[-1])

    def kind_at(self, slots: Any) -> Indices:
        return np.asarray(self.kinds[np.searchsorted(self.ends, slots, side="right")])

    def tour(self, size: int, readers: int, most: int, start: float, each: int = 1) -> Indices:
        """The numbers of up to `most` batches of `size` slots, in rounds from all over the order.

        The first round is of the kind that an epoch starts with. Then each kind has a round, the
        one that takes most of the epoch first, and the rest are spread evenly from `start` on.
        A slot holds `each` samples.
        """
        total = int(self.ends[-1]) // size
        lengths = np.diff(self.ends, prepend=0)
        between_seeks = self.seek_seconds / _SEEK_SHARE / float(self.shares @ self.seconds)
        # Quick batches of one kind follow each other for long enough to fill the queue.
        settled = min(8, int(_STRETCH_SECONDS / (size * each * self.seconds.max() + 1e-9)))
        in_a_row = max(1, settled, math.ceil(between_seeks / size / each))
        length = min(total, most, readers * in_a_row)
        kinds = [self.kinds[0], *np.argsort(-self.shares * self.seconds)]
        rounds = []
        for turn, kind in enumerate(kinds if len(self.seconds) > 1 else []):
            at = np.argmax(lengths * (self.kinds == kind))
            first = math.ceil((self.ends[at] - lengths[at]) / size)
            end = self.ends[at] // size
            offset = int((start + GOLDEN * turn) % 1 * max(1, end - first))
            rounds.append(first + (offset + np.arange(length)) % max(1, end - first))
        count = math.ceil(total / length)
        places = (start + GOLDEN * np.arange(min(count, math.ceil(most / length)))) % 1
        firsts = places.argsort().argsort() if len(places) == count else (places * count // 1)
        rounds.append((firsts.astype(int)[:, None] * length + np.arange(length)).ravel())
        numbers = np.concatenate(rounds)
        numbers = numbers[np.sort(np.unique(numbers, return_index=True)[1])]
        return np.asarray(numbers[numbers < total][:most])


def _kinds(looks: dict[int, Look]) -> dict[int, int]:
    """Each place's kind, counted in steps from the usual cost."""
    usual = statistics.median_low(each.level for each in looks.values())
    return {slot: math.trunc(looks[slot].level - usual) for slot in sorted(looks)}


def _stretches(looks: dict[int, Look], count: int, span: int) -> OrderCosts:
    slots, levels = map(np.array, zip(*_kinds(looks).items(), strict=True))
    kinds = np.unique(levels, return_inverse=True)[1]
    changes = np.flatnonzero(np.diff(kinds))
    ends = np.append((slots[changes] + slots[changes + 1] + span) // 2, count).clip(0, count)
    seen = np.array([looks[slot] for slot in slots])
    costs = np.array([seen[kinds == kind].mean(axis=0) for kind in range(kinds.max() + 1)])
    seek = float(np.median(seen[:, 2]))
    return OrderCosts(
        ends=ends,
        kinds=kinds[np.append(changes, -1)],
        seconds=costs[:, 0],
        cpu_seconds=costs[:, 1],
        seek_seconds=seek,
    )


def find_costs(
    look: Callable[[int], Look], count: int, hints: Sequence[int], seconds: float, span: int = READS
) -> OrderCosts | None:
    """Looks at places among `count` slots, and at the `hints`. None if `seconds` are too few.

    One look reads `span` slots.
    """
    looks = dict[int, Look]()
    began = time.perf_counter()
    last = max(0, count - span)

    def spent() -> float:
        return (time.perf_counter() - began) / seconds

    most = min(_MOST_PLACES, max(_FEWEST_PLACES, count // (16 * span)))
    places = [0, last, *hints, *(int(GOLDEN * n % 1 * last) for n in range(1, most - 1))]
    for slot in dict.fromkeys(min(each, last) for each in places):
        if spent() > (
            1 if len(looks) < _FEWEST_PLACES else 0.6 if len(looks) < _ENOUGH_PLACES else 0.1
        ):
            break
        looks[slot] = look(slot)
    if len(looks) < _FEWEST_PLACES:
        return None
    # A few odd samples, or a pause of the machine, make no stretch.
    usual = sorted(looks.values(), key=lambda each: each.level)[(len(looks) - 1) // 2]

    def unless_mixed(seen: Look) -> Look:
        is_mixed = math.log(seen.unevenness, _ALIKE) > 0.7 * abs(seen.level - usual.level) > 0.7
        return usual if is_mixed else seen

    looks = {slot: unless_mixed(seen) for slot, seen in looks.items()}
    for slot in [slot for slot, kind in _kinds(looks).items() if kind]:
        if spent() < 0.8:
            again = unless_mixed(look(slot + span if slot + span <= last else slot - span))
            looks[slot] = min(looks[slot], again, key=lambda each: abs(each.level - usual.level))
    while spent() < 1:
        epoch = count * statistics.mean(each.seconds for each in looks.values())
        doubts = {
            (low + high) // 2: (high - low) * abs(looks[high].seconds - looks[low].seconds)
            for (low, one), (high, other) in itertools.pairwise(_kinds(looks).items())
            if abs(looks[high].level - looks[low].level) > 1 and one != other and high > low + span
        }
        if max(doubts.values(), default=0) < 0.02 * epoch:
            break
        middle = max(doubts, key=doubts.__getitem__)
        looks[middle] = unless_mixed(look(middle))
    return _stretches(looks, count, span)
