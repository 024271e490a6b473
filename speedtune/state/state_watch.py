"""Notices writes to the state that a loader reads, of which workers have only copies."""

import collections
import copy
import ctypes
import gc
import itertools
import logging
import operator
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from speedtune._compat.dataloader import Loader
from speedtune._compat.torch_state import write_counter
from speedtune.common.stand_in import innermost
from speedtune.state.reachable import Reachable, Variables, parts_in_c
from speedtune.state.walk import BUFFERS, CONTAINERS, SCALARS, Found

logger = logging.getLogger(__name__)

# Estimated seconds: of the parts that every check compares, and of all parts together.
_EACH_TIME = 25e-6
BRIEF = 1e-3
THOROUGH = 30e-3
_SECONDS_PER_OBJECT = 1e-5  # What finding one takes, roughly.
_SWEEP_SHARE = 0.002  # Of the time, for comparing the other parts in turns.
_LEAST_SWEEP = 2e-4
_CHEAP = 2e-6  # Seconds, for one part.
_LARGEST_COPY = 2**20  # A larger array is known by its checksum.
_PROBES = 16
_MISSING = object()
_CALL: Any = getattr(operator, "call", operator.methodcaller("__call__"))  # Python 3.10 lacks it.


def data_of(loader: Loader) -> dict[str, Any]:
    return {"dataset": innermost(loader.dataset), "collate_fn": loader.collate_fn}


@dataclass(frozen=True)
class Write:
    path: str
    users: bool  # Otherwise it is inside a library's object, and may be a harmless cache.
    fills: bool = False  # Whether it gave a value to an attribute that had none.
    late: bool = False  # Whether it may be older than the previous check.


def _equal(old: Any, new: Any) -> bool:
    try:
        return bool(old == new)
    except Exception:  # Arrays that are not the same object.
        return False


def _same_variable(old: Any, new: Any) -> bool:
    is_value = type(old) is type(new) and isinstance(old, (*SCALARS, tuple))
    return old is new or (is_value and _equal(old, new))


@dataclass
class _Part:
    """Something to compare. `read` gives a copy or a digest of it."""

    found: Found
    seconds: float
    read: Callable[[], Any]
    put: Callable[[Any], object] | None = None
    value: Any = None
    # Gives functions written in C, which return the same for as long as `read` would.
    shortcuts: Callable[[], list[Callable[[], Any]]] | None = None

    def is_same(self) -> bool:
        return _equal(self.value, self.read())

    def writes(self, late: bool) -> list[Write]:
        return [Write(self.found.path, self.found.users, late=late)]


class _VariablesPart(_Part):
    def __init__(self, variables: Variables) -> None:
        owner = variables.owner
        self._names = tuple(variables.paths)
        self._variables = variables
        get = owner.get if isinstance(owner, dict) else partial(getattr, owner)
        self._get = get
        self._defaults = itertools.repeat(_MISSING)
        found = Found("", owner, variables.users)
        super().__init__(found, 4e-7 + 4e-8 * len(self._names), self._read, self._put)

    def lookups(self) -> Iterator[Callable[[], Any]]:
        return (partial(self._get, name, _MISSING) for name in self._names)

    def _read(self) -> tuple[Any, ...]:
        return tuple(map(self._get, self._names, self._defaults))

    def _changed(self) -> Iterator[tuple[str, Any]]:
        rows = zip(self._names, self.value, self._read(), strict=True)
        return ((name, old) for name, old, new in rows if not _same_variable(old, new))

    def _put(self, _: Any) -> None:
        owner = self._variables.owner
        for name, old in self._changed():
            if isinstance(owner, dict) and old is _MISSING:
                del owner[name]
            elif isinstance(owner, dict):
                owner[name] = old
            elif old is _MISSING:
                delattr(owner, name)
            else:
                setattr(owner, name, old)

    def is_same(self) -> bool:
        now = map(self._get, self._names, self._defaults)
        return all(map(operator.is_, self.value, now)) or not any(self._changed())

    def writes(self, late: bool) -> list[Write]:
        variables = self._variables
        writes = []
        for name, old in self._changed():
            had_no_value = old is None or (old is _MISSING and name not in variables.preset)
            path = variables.paths[name]
            writes.append(Write(path, variables.users, fills=had_no_value, late=late))
        return writes


class _Memory:
    """The bytes behind an array or a tensor. A write through `.data` or NumPy shows only here."""

    def __init__(self, thing: Any) -> None:
        self._thing = thing
        self._place = (0, 0)
        self._bytes = np.zeros(0, np.uint8)

    def place(self) -> tuple[int, int]:
        if isinstance(self._thing, np.ndarray):
            return self._place if self._place[0] else (self._thing.ctypes.data, self._thing.nbytes)
        storage = self._thing.untyped_storage()  # A parameter may have moved to a device.
        return (storage.data_ptr(), storage.nbytes()) if self._thing.is_cpu else (0, 0)

    def _view(self) -> Any:
        # Not Tensor.numpy(), which forbids resizing for good. A storage can also move.
        if (place := self.place()) != self._place:
            memory: Any = (ctypes.c_char * place[1]).from_address(place[0]) if all(place) else b""
            self._place = place
            self._bytes = np.frombuffer(memory, np.uint8)
            words = self._bytes[: len(self._bytes) // 8 * 8].view(np.uint64)
            self._probes = words[:: len(words) // _PROBES | 1]
        return self._bytes

    def copy(self) -> bytes:
        return bytes(self._view().tobytes())

    def checksum(self) -> int:
        return zlib.crc32(self._view())

    def probes(self) -> bytes:
        self._view()
        return bytes(self._probes.tobytes())

    def shortcuts(self, only_probes: bool) -> list[Callable[[], Any]]:
        """The address comes first, since the memory must not be read once the tensor has moved."""
        whole = self._view()
        read = (self._probes if only_probes else whole).tobytes
        return [read] if isinstance(self._thing, np.ndarray) else [self._thing.data_ptr, read]

    def put(self, saved: bytes) -> None:
        self._view()[:] = np.frombuffer(saved, np.uint8)


def _memory_of(thing: Any) -> _Memory | None:
    if isinstance(thing, torch.Tensor):
        is_plain = type(thing) in (torch.Tensor, torch.nn.Parameter) and thing.is_cpu
        return _Memory(thing) if is_plain and thing.layout == torch.strided else None
    while not thing.flags.forc and isinstance(thing.base, np.ndarray):
        thing = thing.base
    return _Memory(thing) if thing.flags.forc and thing.flags.writeable else None


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, dict | set):
        container.update(contents)
    else:
        container.extend(contents)


def _container_parts(found: Found) -> Iterator[_Part]:
    thing = found.thing
    base: Any = next(kind for kind in CONTAINERS if isinstance(thing, kind))
    count = base.__len__(thing)
    if count > _PROBES:
        yield _Part(found, 2e-7, partial(base.__len__, thing))
    if count > 16 * _PROBES and base is list:
        yield _Part(found, 1e-6, partial(list.__getitem__, thing, slice(0, None, count // _PROBES)))
    seconds = 3e-7 + count * (5e-9 if base is list else 3e-8)
    read = partial(dict, dict.items(thing)) if base is dict else partial(base, thing)
    yield _Part(found, seconds, read, partial(_refill, thing))


def _array_parts(found: Found, places: set[tuple[int, int]], copies: bool) -> Iterator[_Part]:
    thing = found.thing
    if isinstance(thing, torch.Tensor):
        yield _Part(found, 3e-7, write_counter(thing))
    memory = _memory_of(thing)
    if memory is None or (place := memory.place()) in places or not all(place):
        return
    places.add(place)
    size = place[1]
    holds_objects = isinstance(thing, np.ndarray) and thing.dtype.hasobject
    if size > 4096:
        yield _Part(found, 1.5e-6, memory.probes, shortcuts=partial(memory.shortcuts, True))
    if size <= _LARGEST_COPY or copies:
        seconds = 1e-6 + size * (1e-10 if size <= _LARGEST_COPY else 5e-10)
        put = None if holds_objects else memory.put
        yield _Part(found, seconds, memory.copy, put, shortcuts=partial(memory.shortcuts, False))
    else:
        yield _Part(found, size * 5e-10, memory.checksum)


def _arrays_in_c(thing: object) -> list[int]:
    """To set a column, pandas gives a block another array, or a frame another tuple of blocks.

    The walk keeps the first ones alive, so no other gets their ids.
    """
    referents = gc.get_referents(thing)
    return [id(each) for each in referents if type(each) is tuple or hasattr(type(each), "nbytes")]


def _parts(reached: Reachable, copies: bool) -> Iterator[_Part]:
    yield from map(_VariablesPart, reached.variables)
    places: set[tuple[int, int]] = set()
    for found in reached.objects:
        kind = type(found.thing)
        try:
            if issubclass(kind, CONTAINERS):
                yield from _container_parts(found)
            elif issubclass(kind, torch.Tensor | np.ndarray):
                yield from _array_parts(found, places, copies)
            elif issubclass(kind, BUFFERS):
                size = memoryview(found.thing).nbytes
                yield _Part(found, 4e-7 + size * 1e-10, partial(bytes, found.thing))
            elif kind.__module__.startswith("pandas") and parts_in_c(found.thing):
                yield _Part(found, 2e-6, partial(_arrays_in_c, found.thing))
        except Exception as error:
            logger.debug("%s can't be watched: %r", found.path, error)


def _priority(part: _Part) -> tuple[float, bool]:
    """Of the cheap parts the user's own come first. The others follow by their cost."""
    return part.seconds if part.seconds > _CHEAP else 0.0, not part.found.users


class _Glance:
    """Tells that none of some parts has changed, without running a line of Python for each.

    A training step leaves the processor's caches cold, and that makes each line slow.
    """

    def __init__(self, parts: list[_Part]) -> None:
        self._lookups: list[Callable[[], Any]] = []
        self._reads: list[Callable[[], Any]] = []
        for part in parts:
            if isinstance(part, _VariablesPart):
                self._lookups += part.lookups()
            else:
                self._reads += part.shortcuts() if part.shortcuts else [part.read]
        self._objects = list(map(_CALL, self._lookups))
        self._values = list(map(_CALL, self._reads))

    def is_same(self) -> bool:
        try:
            return all(map(operator.is_, self._objects, map(_CALL, self._lookups))) and all(
                map(operator.eq, self._values, map(_CALL, self._reads))
            )
        except Exception:  # Arrays that are not the same object.
            return False


class StateWatch:
    """Compares what `roots` can reach with how it was. `seconds` limits how much of it is kept.

    A check is cheap enough for every batch: it compares the small parts, a few places in each large
    one, and as many whole large ones in turn as a small share of the time allows.
    """

    def __init__(self, roots: Mapping[str, Any], seconds: float, copies: bool = False) -> None:
        self.reached = Reachable(roots, extra_objects=round(seconds / _SECONDS_PER_OBJECT))
        self._each_time: list[_Part] = []
        self._in_turn = collections.deque[_Part]()
        total_seconds = 0.0
        for part in sorted(_parts(self.reached, copies), key=_priority):
            total_seconds += part.seconds
            if total_seconds > seconds:
                break
            try:
                part.value = part.read()
            except Exception as error:
                logger.debug("%s can't be watched: %r", part.found.path, error)
                continue
            if total_seconds <= _EACH_TIME:
                self._each_time.append(part)
            else:
                self._in_turn.append(part)
        self._glance = _Glance(self._each_time)
        self._checked_at = time.perf_counter()
        self._credit = 0.0  # The seconds that may be spent on the parts that take turns.
        self._all_are_current = True  # Whether the last check compared all of those.

    def writes(self, everything: bool = False) -> list[Write]:
        """What has changed since it was last compared. A library may fill attributes lazily."""
        now = time.perf_counter()
        self._credit = min(self._credit + _SWEEP_SHARE * (now - self._checked_at), THOROUGH)
        self._checked_at = now
        changed = []
        if not self._glance.is_same():
            self._glance = _Glance(self._each_time)
            changed = [part for part in self._each_time if not part.is_same()]
        elif not everything and (not self._in_turn or self._credit < self._sweep_seconds()):
            self._all_are_current = not self._in_turn
            return []
        may_be_late = not self._all_are_current
        swept = self._sweep(everything)
        found = [write for part in changed for write in part.writes(late=False)]
        found += [write for part in swept for write in part.writes(late=may_be_late)]
        for part in (*changed, *swept):
            part.value = part.read()
        return [write for write in found if write.users or not write.fills]

    def _sweep(self, everything: bool) -> list[_Part]:
        """Compares parts in turn while the credit lasts, and returns those that differ."""
        start = time.perf_counter()
        changed = []
        compared = 0
        while compared < len(self._in_turn):
            part = self._in_turn[0]
            if not everything and time.perf_counter() - start + part.seconds > self._credit:
                break
            self._in_turn.rotate(-1)
            compared += 1
            if not part.is_same():
                changed.append(part)
        if compared and not everything:
            self._credit -= time.perf_counter() - start
        self._all_are_current = compared == len(self._in_turn)
        return changed

    def _sweep_seconds(self) -> float:
        """Starting a sweep has a cost of its own, so it waits until it can do some work."""
        return max(self._in_turn[0].seconds, _LEAST_SWEEP)

    def undo_assignments(self) -> None:
        """Those to the user's own variables, of the ones that every check compares."""
        for part in self._each_time:
            if isinstance(part, _VariablesPart) and part.put and part.found.users:
                part.put(None)

    def undo(self) -> list[Write]:
        """Puts back what has changed in the user's own state, and returns all that had changed."""
        changed = [part for part in (*self._each_time, *self._in_turn) if not part.is_same()]
        found = [write for part in changed for write in part.writes(late=False)]
        for part in changed:
            if part.put and part.found.users:
                try:
                    part.put(copy.copy(part.value))
                except Exception as error:
                    logger.debug("%s can't be put back: %r", part.found.path, error)
        for part in changed:
            part.value = part.read()
        self._glance = _Glance(self._each_time)
        return found
