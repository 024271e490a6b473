"""The one walk over a dataset's objects. It runs none of their code.

It is limited by counts and never by time, so the same objects give the same result in every
process. `Reachable` and `held_by` differ only in which of an object's attributes they follow.
"""

import abc
import array
import collections
import ctypes
import itertools
import logging
import math
import mmap
import pathlib
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from speedtune._compat.torch_state import attribute_tables
from speedtune.common.identity import LIBRARIES
from speedtune.common.stand_in import innermost

logger = logging.getLogger(__name__)

SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic, range)
CONTAINERS = (dict, list, set, collections.deque)
BUFFERS = (bytearray, array.array, memoryview, mmap.mmap, ctypes.c_int.__mro__[2])
ARRAYS = (torch.Tensor, np.ndarray, *BUFFERS)
# Any reference to one of these, even a weak one, keeps the script from resizing an array.
NEVER_HELD = (np.ndarray, memoryview)
# These hold nothing that loading depends on, or lead on to the whole process.
IGNORED: tuple[type, ...] = (
    *SCALARS,
    pathlib.PurePath,
    logging.Logger,
    logging.Handler,
    types.CodeType,
    types.FrameType,
)

# Objects to visit in long containers, beyond their first few items. Each takes 5 to 30 us.
EXTRA_OBJECTS = 256
_SHORT = 64  # Every item of a container up to this length is visited.
_ITEMS_PER_TURN = 8  # Longer containers take turns.
_MOST_ITEMS = 4096  # Of one container.


@dataclass(frozen=True)
class Found:
    """`users` tells the user's own state from what a library keeps inside its objects."""

    path: str
    held: Any
    users: bool
    get: Callable[[], Any] | None = None  # For what is not `held`: asks whatever holds it.

    @property
    def thing(self) -> Any:
        try:
            return self.get() if self.get else self.held
        except Exception:  # It has been removed.
            return None


class Visit(NamedTuple):
    """An object that the walk has yet to look at."""

    path: str
    thing: Any
    users: bool = True
    whole: bool = False  # Whether a library holds it, and so may use any of its attributes.
    get: Callable[[], Any] | None = None  # Gives what is in its place at the time.

    def found(self) -> Found:
        if self.get and issubclass(type(self.thing), NEVER_HELD):
            return Found(self.path, None, self.users, self.get)
        return Found(self.path, self.thing, self.users)


class Walk(abc.ABC):
    """Visits objects breadth first, each once. `objects` are those it found, nearest first."""

    ignored = IGNORED

    def __init__(self, skip: Iterable[object] = ()) -> None:
        self.objects: list[Found] = []
        self._seen = {id(each): each for each in skip}  # Kept alive, so that no id is used again.
        self._queue = collections.deque[Visit]()
        self._long_containers = collections.deque[Iterator[Visit]]()

    @abc.abstractmethod
    def _visit(self, visit: Visit) -> None:
        """Is called once for each object, to add it to `objects` and to queue its parts."""

    def _queue_more(self) -> None:  # noqa: B027 (It is optional.)
        """Is called whenever the queue has run empty, before any long container gets a turn."""

    def _run(self, roots: Mapping[str, object], *, most_objects: int, extra_objects: int) -> None:
        self._queue.extend(Visit(path, thing) for path, thing in roots.items())
        self._drain(most_objects)
        spent = 0
        while self._long_containers and spent < extra_objects and len(self._seen) < most_objects:
            container = self._long_containers.popleft()
            if items := list(itertools.islice(container, _ITEMS_PER_TURN)):
                self._long_containers.append(container)
                self._queue.extend(items)
                seen_before = len(self._seen)
                self._drain(most_objects)
                spent += max(len(items), len(self._seen) - seen_before)
        for holder in (self._seen, self._queue, self._long_containers):
            holder.clear()

    def _drain(self, most_objects: int) -> None:
        while len(self._seen) < most_objects:
            if not self._queue:
                self._queue_more()
            if not self._queue:
                return
            visit = self._queue.popleft()
            thing = innermost(visit.thing)  # A stand-in hides its class.
            if id(thing) in self._seen or self._is_ignored(thing):
                continue
            self._seen[id(thing)] = thing
            try:
                self._visit(visit if thing is visit.thing else visit._replace(thing=thing))
            except Exception as error:
                logger.debug("%s can't be looked into: %r", visit.path, error)

    def _is_ignored(self, thing: object) -> bool:
        kind = type(thing)
        if kind is tuple:  # Such as a file's name and its label.
            return all(type(part) in SCALARS for part in thing[:_SHORT])  # type: ignore[index]
        return issubclass(kind, self.ignored)

    def _queue_items(
        self, visit: Visit, leading: int = 0, item_at: Callable[[Any], Any] | None = None
    ) -> None:
        """Queues a container's items. Of a long one, these are its `leading` ones and a few from
        all over it, and more wait their turn unless those were all plain values. `item_at` gives
        the item for a key, if the container only stands for what holds the items."""
        container = visit.thing
        base: Any = next(kind for kind in (*CONTAINERS, tuple) if issubclass(type(container), kind))
        if item_at is None and base is not set:
            item_at = partial(dict.get if base is dict else base.__getitem__, container)

        def visits(pairs: Iterable[tuple[object, object]]) -> Iterator[Visit]:
            for key, item in pairs:
                if not self._is_ignored(item):
                    path, get = f"{visit.path}[{_shown(key)}]", item_at and partial(item_at, key)
                    yield Visit(path, item, visit.users, visit.whole, get)

        if base.__len__(container) <= _SHORT:
            self._queue.extend(visits(_first_items(container, base, _SHORT)))
            return
        self._queue.extend(visits(_first_items(container, base, leading)))
        pairs = _spread_items(container, base)
        if first := list(visits(itertools.islice(pairs, _SHORT))):
            self._queue.extend(first[:_ITEMS_PER_TURN])
            self._long_containers.append(itertools.chain(first[_ITEMS_PER_TURN:], visits(pairs)))


def _shown(key: object) -> str:
    """A key as a path shows it. Its `repr` may be the user's code, or run on a device."""
    parts = key if type(key) is tuple else (key,)
    is_plain = all(issubclass(type(part), (*SCALARS, pathlib.PurePath)) for part in parts)
    return f"{key!r:.30}" if is_plain else f"<{type(key).__name__}>"


def _first_items(container: Any, base: Any, count: int) -> list[tuple[object, object]]:
    """Keys and items, by the methods of `base`. A list, since a thread may be adding to it."""
    pairs = dict.items(container) if base is dict else enumerate(base.__iter__(container))
    return list(itertools.islice(pairs, count))


def _spread_items(container: Any, base: Any) -> Iterator[tuple[object, object]]:
    """Keys and items. A sequence's come in an order that covers it evenly from the start."""
    if base not in (list, tuple):
        yield from _first_items(container, base, _MOST_ITEMS)
        return
    length = base.__len__(container)
    # Steps of the golden ratio spread best, and a coprime step comes to no item twice.
    step = next(n for n in itertools.count(int(0.618 * length)) if math.gcd(n, length) == 1)
    with suppress(IndexError):  # A thread has shortened it.
        for turn in range(min(length, _MOST_ITEMS)):
            index = turn * step % length
            yield index, base.__getitem__(container, index)


def is_users_code(function: types.FunctionType) -> bool:
    return not function.__code__.co_filename.startswith(LIBRARIES)


def filled_cells(function: types.FunctionType) -> Iterator[tuple[str, types.CellType]]:
    """The variables of a function's closure that have a value, by name."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():
            yield name, cell


def tables_of(thing: object) -> list[dict[str, Any]]:
    """The dicts that hold an object's attributes. Not by getattr, which may run the user's code."""
    with suppress(AttributeError):
        if isinstance(own := object.__getattribute__(thing, "__dict__"), dict):
            return [own, *attribute_tables(thing)]
    return []
