"""Finds the part of a sample that is the same on every read, and makes the sample from it again.

A read runs with the dataset's transforms under watch. What a random stage is given goes into the
entry, and so does the sample, with a `Hole` where that stage's result belongs. The read can be
replayed only if the dataset's own code drew nothing, wrote no attribute, and touched no hole.
Holes are used only once a read with real results has shown that the dataset passes those on.
"""

import functools
import operator
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from speedtune.loading.reuse import entries
from speedtune.loading.reuse.digests import digest
from speedtune.loading.reuse.draws import GENERATORS, Draws
from speedtune.loading.reuse.entries import Uncacheable, values_of
from speedtune.loading.reuse.holes import Hole, Holes, Place, Touched, outline, replaced
from speedtune.loading.reuse.pipelines import Stage, run_stages, stages_of
from speedtune.loading.reuse.transform_sites import (
    Watched,
    compares_identities,
    datasets_in,
    transforms_of,
)
from speedtune.loading.state_watch import BRIEF, StateWatch, Write

# What reads have shown: (RANDOM, transform, stage), (WRITES, path), or (WHOLE,), which says that
# the dataset goes on working with what its random transforms give.
Fact = tuple[Any, ...]
RANDOM, WRITES, WHOLE = "random", "writes", "whole"
_CAREFUL_READS = 8  # Later ones don't look after each fixed stage, unless one of them varies.
_Split = tuple[str, int]


def _run(stages: list[Stage], args: Any, kwargs: dict[str, Any]) -> Any:
    if len(args) == 1 and not kwargs:
        return run_stages(stages, args[0])
    for stage in stages:
        args = stage(*args, **kwargs)
    return args


def _is_passed_on(result: Any, *into: Any) -> bool:
    """Whether `result`, or a part of it, is among these values."""
    parts = result.values() if type(result) is dict else result if type(result) is tuple else ()
    wanted, found = {id(each) for each in (result, *parts)}, []

    def note(part: Any) -> Any:
        found.append(id(part) in wanted)
        return part

    replaced(into, note)
    return any(found)


def _answers_in_place(args: Any, kwargs: Any, result: Any, before: Callable[[], Any]) -> bool:
    """Whether a transform has edited an argument that it does not return, such as the boxes."""
    given = [*args, *kwargs.values()]
    is_single = len(given) == 1 and not isinstance(given[0], dict | list)
    if is_single or (isinstance(result, tuple | dict | list) and len(result) >= len(given)):
        return False
    return digest((args, kwargs)) != digest(before()[2:])


class Recorded(NamedTuple):
    sample: Any
    entry: list[bytes] | None = None
    drew: bool = False  # Outside the stages that were known to be random.
    fixed_seconds: float = 0.0  # What the entry saves.


class Recorder:
    """For one process and one epoch. It adds to `facts`."""

    def __init__(self, dataset: Any, facts: set[Fact]) -> None:
        self.dataset, self.facts = dataset, facts
        self._written: set[str] = set()
        self.reads, self.is_erratic = 0, False  # Whether a later read has varied, too.
        self.has_filled = False  # Whether a read has given a value to an attribute that had none.
        self._look()

    def _look(self) -> None:
        datasets = dict(datasets_in(self.dataset, "dataset", set()))
        self.transforms = transforms_of(datasets)
        if any(map(compares_identities, map(type, datasets.values()))):
            self.facts.add((WHOLE,))
        self.watch = StateWatch({"dataset": self.dataset}, BRIEF)
        objects = self.watch.reached.objects
        self.draws = Draws(each.thing for each in objects)
        self._generators = {id(o.thing) for o in objects if issubclass(type(o.thing), GENERATORS)}
        tensors = (each for each in objects if type(each.thing) is torch.Tensor)
        self._shared = {each.path for each in tensors if each.thing.is_shared()}
        self._hides_state = bool(self.watch.reached.iterator())

    def was_changed(self) -> bool:
        """Whether anything but reading may have changed what the dataset reads."""
        return self._hides_state or any(
            (WRITES, each.path) not in self.facts for each in self.watch.writes()
        )

    def _carries_state(self, write: Write) -> bool:
        """Otherwise it opens something, or keeps a count for someone else to see."""
        is_attribute = write.path.startswith("dataset.") and write.path not in self._shared
        return is_attribute and write.users and not write.fills

    def wrote(self) -> bool:
        """Whether the read has just written something that a later one may depend on."""
        if not (writes := self.watch.writes()):
            return False
        paths = {each.path for each in writes}
        self.facts.update((WRITES, each.path) for each in writes if not (each.late or each.fills))
        self.has_filled |= any(each.fills for each in writes)
        carries = any(map(self._carries_state, writes))
        if paths - self._written:  # It may have made a generator.
            self._written, generators = self._written | paths, self._generators
            self._look()
            carries |= bool(self._generators - generators)
        return carries

    @property
    def splits(self) -> list[_Split]:
        """The stages from which on a transform has to run for every read."""
        known = (fact[1:] for fact in self.facts if fact[0] == RANDOM)
        return [] if (WHOLE,) in self.facts else sorted(known)

    def record(self, key: Any, old: memoryview | None = None) -> Recorded:
        """Reads the sample. To check an `old` entry, it splits the transforms as that one does."""
        read = _Read(self, self.splits if old is None else entries.Reader(old).next(tuple))
        read.old_outlines = None if old is None else values_of(old)[2::2]
        draws = self.draws
        with draws.watching():
            try:
                return read.run(key)
            except (Touched, Exception):
                if not read.holes.calls:
                    raise
            read.holes.mend()
            draws.rewind()
        self.facts.add((WHOLE,))
        return Recorded(self.read_plainly(key))

    def read_plainly(self, key: Any) -> Any:
        sample = self.dataset[key]
        self.wrote()
        return sample

    def replay(self, key: Any, entry: memoryview, again: Callable[[], Any]) -> Any:
        """Transforms may write to `entry`, and `again` gives another copy of it."""
        reader, results, draws = entries.Reader(entry), list[Any](), self.draws

        def result(place: Place) -> Any:
            return functools.reduce(operator.getitem, place, results)

        def last_input() -> Any:
            return values_of(again())[2 * len(results) - 1]

        reader.next(result)
        while (step := reader.next(result))[0] is not None:
            path, first, args, kwargs = step
            table, name = self.transforms[path]
            if not results:
                draws.mark()
            stages = stages_of(table[name], 0 if kwargs else len(args))
            with suppress(Exception):  # The dataset may have a handler for it.
                results.append(_run(stages[first:], args, kwargs))
                self.wrote()
                is_alike = reader.next(result) == (outline(results[-1]),)
                if is_alike and not _answers_in_place(args, kwargs, results[-1], last_input):
                    continue
            draws.rewind()  # The dataset may do something else with this result.
            return self.read_plainly(key)
        return step[1]

    def rehearse(self, key: Any) -> tuple[int, Callable[[], Any]]:
        """The size of an entry, and work like a replay's. The dataset gets no hole for this."""
        read = _Read(self, self.splits)
        read.rehearsal = []
        with self.draws.watching():
            chunks = read.run(key).entry or []
        entry, steps = bytearray().join(chunks), read.rehearsal

        def work() -> None:
            for stages, (*_, args, kwargs) in zip(
                steps, values_of(memoryview(entry))[1:], strict=False
            ):
                _run(stages, args, kwargs)

        return len(entry), work


class _Read:
    def __init__(self, recorder: Recorder, splits: Any) -> None:
        self._recorder, self._splits, self._draws = recorder, splits, recorder.draws
        self._writer: entries.Writer | None = entries.Writer()
        self.holes, self._drew, self._random_seconds = Holes(), False, 0.0
        self._is_careful = recorder.is_erratic or recorder.reads < _CAREFUL_READS
        recorder.reads += 1
        self.old_outlines: list[Any] | None = None
        self.rehearsal: list[list[Stage]] | None = None  # The stages that would run again.
        self._real: list[Any] = []  # The results of calls that turned out to be random.
        self._swapped: list[tuple[Any, str, Any, Any]] = []

    def _swap(self) -> None:
        for path, (table, name) in self._recorder.transforms.items():
            if callable(own := table.get(name)):
                table[name] = Watched(own, functools.partial(self._call, path, own))
                self._swapped.append((table, name, own, table[name]))

    def _swap_back(self) -> None:
        while self._swapped:
            table, name, own, watched = self._swapped.pop()
            if table.get(name) is watched:
                table[name] = own

    def _is_spoilt(self) -> bool:
        """Whether what has run since the last look may go differently next time."""
        drew, wrote = self._draws.happened(), self._recorder.wrote()
        self._drew |= drew
        if is_spoilt := drew or (wrote and self.old_outlines is None):
            self._writer = None
            self._recorder.is_erratic |= not self._is_careful
        return is_spoilt

    def _add(self, *value: Any) -> None:
        try:
            if self._writer:
                self._writer.add(value)
        except Uncacheable:
            self._writer = None

    def run(self, key: Any) -> Recorded:
        recorder, holes, began = self._recorder, self.holes, time.perf_counter()
        self._add(*self._splits)
        if self._splits or (WHOLE,) not in recorder.facts:
            self._swap()
        try:
            sample = recorder.dataset[key]
        finally:
            self._swap_back()
        fixed_seconds = time.perf_counter() - began - self._random_seconds
        if not self.rehearsal:
            self._add(None, sample)
        sample = holes.fill(sample) if holes.calls else sample
        if holes.were_touched or len(holes.used) < holes.calls:
            raise Touched
        self._is_spoilt()
        if holes.mend() or not all(_is_passed_on(result, sample) for result in self._real):
            recorder.facts.add((WHOLE,))
            self._writer = None
        entry = self._writer.chunks() if self._writer else None
        return Recorded(sample, entry, self._drew, fixed_seconds)

    def _call(self, path: str, transform: Stage, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._swapped:  # The dataset has kept its stand-in.
            return transform(*args, **kwargs)
        self._swap_back()
        try:
            if self._is_careful:
                self._is_spoilt()
            if self.holes.went_wrong:  # A loop that tries again must come to an end.
                self._writer = None
            self._real = [each for each in self._real if not _is_passed_on(each, args, kwargs)]
            return self._stages(path, transform, args, kwargs)
        finally:
            self._swap()

    def _stages(self, path: str, transform: Stage, args: Any, kwargs: dict[str, Any]) -> Any:
        stages, result, is_random = stages_of(transform, 0 if kwargs else len(args)), None, False
        has_holes = any(type(each) is Hole for each in (*args, *kwargs.values()))
        for at, stage in enumerate(stages):
            if has_holes or (path, at) in self._splits:
                began = time.perf_counter()
                if not self._is_careful:
                    self._is_spoilt()
                self._add(path, at, args, kwargs)
                result = self._random(stages[at:], args, kwargs)
                self._random_seconds += time.perf_counter() - began
                return result
            result = stage(*args, **kwargs)
            if self._is_careful and self._is_spoilt():
                is_random = True
                self._recorder.facts.add((RANDOM, path, at))
            args = (result,) if len(args) == 1 else result
        self._real += [result] * is_random
        return result

    def _random(self, stages: list[Stage], args: Any, kwargs: dict[str, Any]) -> Any:
        if self.holes.calls:
            args, kwargs = self.holes.fill((args, kwargs))
        try:
            result = _run(stages, args, kwargs)
        except Exception:  # A handler in the dataset may take over.
            self._writer = None
            raise
        finally:
            self._draws.happened()
            self._recorder.wrote()
        if self.rehearsal is not None:
            self.rehearsal.append(stages)
            return result
        shape, old = outline(result), self.old_outlines
        if not isinstance(shape, str | list) or (old and old[self.holes.calls :][:1] != [(shape,)]):
            self._writer = None
        if self._writer and _answers_in_place(args, kwargs, result, self._writer.last):
            self._writer = None
        self._add(shape)
        return self.holes.for_result(result) if self._writer else result
