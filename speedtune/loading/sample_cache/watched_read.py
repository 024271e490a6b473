"""Runs one read with the dataset's transforms under watch.

What a random stage is given goes into the entry, and so does the sample, with a `Hole` where that
stage's result belongs. The read can be replayed only if the dataset's own code drew nothing, wrote
no attribute, and touched no hole. Holes are used only once a read with real results has shown that
the dataset passes those on.
"""

import copy
import functools
import time
from typing import Any, NamedTuple, Protocol

from speedtune.loading.images.fusing import run_stages
from speedtune.loading.pipelines import Stage, stages_of
from speedtune.loading.sample_cache import entries
from speedtune.loading.sample_cache.arguments import Arguments
from speedtune.loading.sample_cache.entries import Uncacheable
from speedtune.loading.sample_cache.holes import Hole, Holes, Touched, outline, replaced
from speedtune.loading.sample_cache.transform_sites import Watched
from speedtune.state.draws import Draws

Fact = tuple[Any, ...]  # What reads have shown. It starts with one of these:
RANDOM = "random"  # With a transform's path, and the number of its stage that draws.
WRITES = "writes"  # With the path of what reading writes.
WHOLE = "whole"  # The dataset goes on working with what its random transforms give.
# With the path of a transform that edits an argument and does not return it.
EDIT_IS_USED = "used"
EDIT_IS_UNUSED = "unused"
_CAREFUL_READS = 8  # Later ones don't look after each fixed stage, unless one of them varies.


def run_call(stages: list[Stage], args: Any, kwargs: dict[str, Any]) -> Any:
    if len(args) == 1 and not kwargs:
        return run_stages(stages, args[0])
    for stage in stages:
        args = stage(*args, **kwargs)
    return args


def _is_passed_on(result: Any, *into: Any) -> bool:
    """Whether `result`, or a part of it, is among these values."""
    parts = result.values() if type(result) is dict else result if type(result) is tuple else ()
    wanted = {id(each) for each in (result, *parts)}
    found = []

    def note(part: Any) -> Any:
        found.append(id(part) in wanted)
        return part

    replaced(into, note)
    return any(found)


class Recorded(NamedTuple):
    sample: Any
    entry: list[bytes] | None = None
    drew: bool = False  # Outside the stages that were known to be random.
    fixed_seconds: float = 0.0  # What the entry saves.
    differs: bool = False  # Whether replaying it would not have given what reading it gives.


class _Recorder(Protocol):
    """What one read shares with the reads before and after it."""

    dataset: Any
    transforms: dict[str, tuple[Any, str]]
    draws: Draws
    facts: set[Fact]
    reads: int
    is_erratic: bool

    def wrote(self) -> bool: ...


class WatchedRead:
    """One read that makes an entry. If it `shields`, random stages get copies of their input."""

    def __init__(self, recorder: _Recorder, splits: Any, shields: bool = False) -> None:
        self._shields = shields
        self.editors: set[str] = set()  # The transforms that edited what they did not return.
        self._recorder = recorder
        self.splits = splits
        self._draws = recorder.draws
        self._writer: entries.Writer | None = entries.Writer()
        self.holes = Holes()
        self._drew = False
        self._random_seconds = 0.0
        self._is_careful = recorder.is_erratic or recorder.reads < _CAREFUL_READS
        recorder.reads += 1
        self.old_outlines: list[Any] | None = None
        self.rehearsal: list[list[Stage]] | None = None  # The stages that would run again.
        self._real: list[Any] = []  # The results of calls that turned out to be random.
        self._given: list[Arguments] = []  # Of the calls that gave holes.
        self._is_edited = False  # Whether the dataset went on to edit one. A result may share it.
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
        drew = self._draws.happened()
        wrote = self._recorder.wrote()
        self._drew |= drew
        if is_spoilt := drew or (wrote and self.old_outlines is None):
            self._writer = None
            self._recorder.is_erratic |= not self._is_careful
        return is_spoilt

    def _were_edits(self) -> bool:
        self._is_edited = self._is_edited or any(each.edited() for each in self._given)
        return self._is_edited

    def _add(self, *value: Any) -> None:
        try:
            if self._writer:
                self._writer.add(value)
        except Uncacheable:
            self._writer = None

    def run(self, key: Any) -> Recorded:
        recorder = self._recorder
        holes = self.holes
        began = time.perf_counter()
        self._add(*self.splits)
        if self.splits or (WHOLE,) not in recorder.facts:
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
        is_used = self._were_edits() or not all(_is_passed_on(each, sample) for each in self._real)
        if holes.mend() or is_used:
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
        stages = stages_of(transform, 0 if kwargs else len(args))
        result = None
        is_random = False
        has_holes = any(type(each) is Hole for each in (*args, *kwargs.values()))
        for at, stage in enumerate(stages):
            if has_holes or (path, at) in self.splits:
                began = time.perf_counter()
                if not self._is_careful:
                    self._is_spoilt()
                self._add(path, at, len(stages), args, kwargs)
                result = self._random(path, stages[at:], args, kwargs)
                self._random_seconds += time.perf_counter() - began
                return result
            result = stage(*args, **kwargs)
            if self._is_careful and self._is_spoilt():
                is_random = True
                self._recorder.facts.add((RANDOM, path, at))
            args = (result,) if len(args) == 1 else result
        if is_random:
            self._real.append(result)
        return result

    def _random(self, path: str, stages: list[Stage], args: Any, kwargs: dict[str, Any]) -> Any:
        if self.holes.calls:
            args, kwargs = self.holes.fill((args, kwargs))
        self._were_edits()
        args, kwargs = copy.deepcopy((args, kwargs)) if self._shields else (args, kwargs)
        given = Arguments(args, kwargs)
        try:
            result = run_call(stages, args, kwargs)
        except Exception:  # A handler in the dataset may take over.
            self._writer = None
            raise
        finally:
            self._draws.happened()
            self._recorder.wrote()
        if self.rehearsal is not None:
            self.rehearsal.append(stages)
            return result
        shape = outline(result)
        old = self.old_outlines
        if not isinstance(shape, str | list) or (old and old[self.holes.calls :][:1] != [(shape,)]):
            self._writer = None
        if given.hold_part_of(result):
            self.editors.add(path)
            if (EDIT_IS_USED, path) in self._recorder.facts:
                self._writer = None
        for earlier in self._given:  # This call's edits are made again in a replay.
            earlier.edited()
        self._given.append(given)
        self._add(shape)
        return self.holes.for_result(result) if self._writer else result
