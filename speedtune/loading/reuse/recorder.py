"""Finds the part of a sample that is the same on every read, and makes the sample from it again.

A read runs with the dataset's transforms under watch. What a random stage is given goes into the
entry, and so does the sample, with a `Hole` where that stage's result belongs. The read can be
replayed only if the dataset's own code drew nothing, wrote no attribute, and touched no hole.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import wrapt
from torch.utils.data import Dataset

from speedtune.loading.reuse import entries
from speedtune.loading.reuse.draws import GENERATORS, Draws
from speedtune.loading.reuse.entries import Hole, Place, Touched, Uncacheable
from speedtune.loading.reuse.pipelines import Stage, run_stages, stages_of
from speedtune.loading.state_watch import BRIEF, StateWatch, Write

# What reads have shown: (RANDOM, transform, stage), (WRITES, path), or (WHOLE,), which says that
# the dataset goes on working with what its random transforms give.
Fact = tuple[Any, ...]
RANDOM, WRITES, WHOLE = "random", "writes", "whole"
_LEAVES = (torch.Tensor, str, int, float, type)
_Split = tuple[str, int]


def _is_dataset(thing: Any) -> bool:
    kind = type(thing)
    reads = hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and not callable(thing)
    is_own = reads and hasattr(thing, "__dict__") and not hasattr(kind, "shape")
    return issubclass(kind, Dataset) or (is_own and not issubclass(kind, Mapping))


def _transforms(dataset: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any, str]]:
    """The path, table and name of each attribute that can be called, in inner datasets too."""
    if id(dataset) in seen:
        return
    seen.add(id(dataset))
    table = getattr(dataset, "__dict__", {})
    for name, value in list(table.items()):
        if _is_dataset(value):
            yield from _transforms(value, f"{path}.{name}", seen)
        elif type(value) in (list, tuple) and value and issubclass(type(value[0]), Dataset):
            for at, each in enumerate(value):
                yield from _transforms(each, f"{path}.{name}[{at}]", seen)
        elif callable(value) and not isinstance(value, type):
            yield f"{path}.{name}", table, name


def _run(stages: list[Stage], args: Any, kwargs: dict[str, Any]) -> Any:
    if len(args) == 1 and not kwargs:
        return run_stages(stages, args[0])
    for stage in stages:
        args = stage(*args, **kwargs)
    return args


def _filled(value: Any, calls: set[int], depth: int = 6) -> Any:
    """`value` with each hole's own value in its place. `calls` gets those that made the holes."""
    kind = type(value)
    if kind is Hole:
        place, value, _ = entries.inside(value)
        calls.add(place[0])
    elif not depth or issubclass(kind, _LEAVES) or hasattr(kind, "tobytes"):
        pass
    elif issubclass(kind, tuple):
        parts = [_filled(part, calls, depth - 1) for part in value]
        if any(map(operator.is_not, parts, value)):
            return tuple.__new__(kind, parts)
    elif issubclass(kind, list | dict):
        for key, part in list(value.items() if issubclass(kind, dict) else enumerate(value)):
            if (new := _filled(part, calls, depth - 1)) is not part:
                value[key] = new
    elif not callable(value):
        _filled(getattr(value, "__dict__", None), calls, depth - 1)
    return value


class _Watched(wrapt.CallableObjectProxy):  # type: ignore[type-arg, unused-ignore]
    def __init__(self, transform: Any, call: Any) -> None:
        super().__init__(transform)
        self._self_call = call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._self_call(args, kwargs)


class Recorder:
    """For one process and one epoch. It adds to `facts`."""

    def __init__(self, dataset: Any, facts: set[Fact]) -> None:
        self.dataset, self.facts = dataset, facts
        self._written: set[str] = set()
        self._look()

    def _look(self) -> None:
        found = _transforms(self.dataset, "dataset", set())
        self.transforms = {path: (table, name) for path, table, name in found}
        self.watch = StateWatch({"dataset": self.dataset}, BRIEF)
        objects = self.watch.reached.objects
        self.draws = Draws(each.thing for each in objects)
        self._generators = {id(o.thing) for o in objects if issubclass(type(o.thing), GENERATORS)}
        tensors = (each for each in objects if type(each.thing) is torch.Tensor)
        self._shared = {each.path for each in tensors if each.thing.is_shared()}

    def was_changed(self) -> bool:
        """Whether anything but reading has written to what the dataset reads."""
        return any((WRITES, each.path) not in self.facts for each in self.watch.writes())

    def _carries_state(self, write: Write) -> bool:
        """Otherwise it opens something, or keeps a count for someone else to see."""
        is_attribute = write.path.startswith("dataset.") and write.path not in self._shared
        return is_attribute and write.users and not write.fills

    def wrote(self) -> bool:
        """Whether the read has just written something that a later one may depend on."""
        if not (writes := self.watch.writes()):
            return False
        paths = {each.path for each in writes}
        self.facts.update((WRITES, each.path) for each in writes if not each.late)
        carries = any(map(self._carries_state, writes))
        if paths - self._written:  # It may have made a generator.
            self._written, generators = self._written | paths, self._generators
            self._look()
            carries |= bool(self._generators - generators)
        return carries

    def record(
        self, key: Any, splits: list[_Split] | None = None
    ) -> tuple[Any, list[bytes] | None]:
        """The sample, and its entry if it can have one. A check gives an old entry's `splits`."""
        is_check = splits is not None
        if splits is None:
            known = (fact[1:] for fact in self.facts if fact[0] == RANDOM)
            splits = [] if (WHOLE,) in self.facts else sorted(known)
        read, draws = _Read(self, splits, is_check), self.draws
        with draws.watching():
            try:
                return read.run(key)
            except (Touched, Exception):
                if not read.holes:
                    raise
            if any(hole() is not None for hole in read.holes):
                self.watch.undo()  # The dataset may have kept one.
            draws.rewind()
        sample = self.dataset[key]
        self.wrote()
        self.facts.add((WHOLE,))
        return sample, None

    def replay(self, entry: memoryview) -> Any:
        reader, results = entries.Reader(entry), list[Any]()

        def result(place: Place) -> Any:
            return functools.reduce(operator.getitem, place, results)

        reader.next(result)
        while True:
            path, *rest = reader.next(result)
            if path is None:
                if results:
                    self.wrote()
                return rest[0]
            (table, name), (first, args, kwargs) = self.transforms[path], rest
            stages = stages_of(table[name], 0 if kwargs else len(args))
            results.append(_run(stages[first:], args, kwargs))


def splits_of(entry: memoryview) -> list[_Split]:
    splits: list[_Split] = entries.Reader(entry).next(tuple)
    return splits


class _Read:
    def __init__(self, recorder: Recorder, splits: list[_Split], is_check: bool) -> None:
        self._recorder, self._splits, self._is_check = recorder, splits, is_check
        self._draws = recorder.draws
        self._writer: entries.Writer | None = entries.Writer()
        self.holes: list[Callable[[], Any]] = []
        self._calls, self._used = 0, set[int]()
        self._swapped: list[tuple[Any, str, Any, Any]] = []

    def _swap(self) -> None:
        for path, (table, name) in self._recorder.transforms.items():
            if callable(own := table.get(name)):
                table[name] = _Watched(own, functools.partial(self._call, path, own))
                self._swapped.append((table, name, own, table[name]))

    def _swap_back(self) -> None:
        while self._swapped:
            table, name, own, watched = self._swapped.pop()
            if table.get(name) is watched:
                table[name] = own

    def _varied(self) -> bool:
        """Whether what has run since the last look may go differently next time."""
        drew, wrote = self._draws.happened(), self._recorder.wrote()
        return drew or (wrote and not self._is_check)

    def _add(self, *value: Any) -> None:
        try:
            if self._writer:
                self._writer.add(value)
        except Uncacheable:
            self._writer = None

    def run(self, key: Any) -> tuple[Any, list[bytes] | None]:
        self._add(*self._splits)
        if self._splits or (WHOLE,) not in self._recorder.facts:
            self._swap()
        try:
            sample = self._recorder.dataset[key]
        finally:
            self._swap_back()
        self._add(None, sample)
        if self.holes:
            sample = _filled(sample, self._used)
            if len(self._used) < self._calls or any(hole() is not None for hole in self.holes):
                raise Touched
        is_fixed = not self._varied()
        return sample, self._writer.chunks() if self._writer and is_fixed else None

    def _call(self, path: str, transform: Stage, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._swapped:  # The dataset has kept its stand-in.
            return transform(*args, **kwargs)
        self._swap_back()
        try:
            if self._varied():
                self._writer = None
            return self._stages(path, transform, args, kwargs)
        finally:
            self._swap()

    def _stages(self, path: str, transform: Stage, args: Any, kwargs: dict[str, Any]) -> Any:
        stages, result = stages_of(transform, 0 if kwargs else len(args)), None
        has_holes = any(type(each) is Hole for each in (*args, *kwargs.values()))
        for at, stage in enumerate(stages):
            if has_holes or (path, at) in self._splits:
                self._add(path, at, args, kwargs)
                result = _run(stages[at:], *_filled((args, kwargs), self._used))
                self._varied()
                if not self._writer:
                    return result
                self._calls += 1
                return Hole((self._calls - 1,), result, self.holes)
            result = stage(*args, **kwargs)
            if self._varied():
                self._writer = None
                self._recorder.facts.add((RANDOM, path, at))
            args = (result,) if len(args) == 1 else result
        return result
