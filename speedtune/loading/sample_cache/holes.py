"""Stand-ins for what random transforms give, which prove that a dataset only passes that on."""

import gc
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

# The number of a transform's call in one read, and then the keys that lead into its result.
Place = tuple[Any, ...]
_LEAVES = (torch.Tensor, str, int, float, type)
_ARITHMETIC = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
_OTHER_USES = (
    "getattribute setattr setitem call bool len contains eq lt le gt ge hash repr format "
    "neg pos abs invert int float complex index round array"
)


class Touched(BaseException):
    """The dataset's own code used a `Hole`. It is no Exception, so that handlers let it pass."""


def outline(result: Any) -> Any:
    """What a dataset can learn from holes without touching them."""
    if type(result) is tuple:
        return [*map(outline, result)]
    if type(result) is dict:
        return [(repr(key), outline(part)) for key, part in result.items()]
    return result if result is None or type(result) is bool else "value"


class Holes:
    """Those of one read."""

    def __init__(self) -> None:
        self.calls = 0
        self.were_touched = False
        self.used: set[int] = set()  # The calls whose results went into the sample or a later call.
        self._made: list[tuple[int, weakref.ref[Hole]]] = []

    def at(self, place: Place, value: Any) -> Any:
        if value is None or type(value) is bool:  # `is` would tell a hole from these unseen.
            return value
        hole = Hole(place, value, self)
        self._made.append((place[0], weakref.ref(hole)))
        return hole

    def for_result(self, result: Any) -> Any:
        self.calls += 1
        return self.at((self.calls - 1,), result)

    def _alive(self) -> list["Hole"]:
        return [hole for _, ref in self._made if (hole := ref()) is not None]

    @property
    def went_wrong(self) -> bool:
        """Whether one was touched, or dropped, as when a handler catches what it has caused."""
        held = {call for call, ref in self._made if ref() is not None}
        return self.were_touched or len(held | self.used) < self.calls

    def fill(self, value: Any) -> Any:
        """`value` with each hole's own value in its place."""

        def own(part: Any) -> Any:
            if type(part) is not Hole:
                return part
            place, result, _ = _inside(part)
            self.used.add(place[0])
            return result

        return replaced(value, own)

    def mend(self) -> bool:
        """Fills those that the dataset has kept somewhere. Gives whether there were any."""
        kept = self._alive()
        for at in range(len(kept)):
            _replace_everywhere(kept[at], _inside(kept[at])[1])
        return bool(kept)


class Hole:
    __slots__ = ("__weakref__", "_parts")

    def __init__(self, place: Place, value: Any, holes: Holes) -> None:
        object.__setattr__(self, "_parts", (place, value, holes))

    def __getitem__(self, key: Any) -> Any:
        place, value, holes = _inside(self)
        if type(value) not in (tuple, dict) or type(key) not in (int, str):
            _touch(self)
        return holes.at((*place, key), value[key])

    def __iter__(self) -> Iterator[Any]:
        if type(value := _inside(self)[1]) is not tuple:
            _touch(self)
        return iter([self[at] for at in range(len(value))])


def _inside(hole: Hole) -> Any:
    return object.__getattribute__(hole, "_parts")


def _touch(hole: Hole, *_: Any, **__: Any) -> Any:
    _inside(hole)[2].were_touched = True  # Code in C may swallow even this exception.
    raise Touched


for _use in (*_OTHER_USES.split(), *(s + op for op in _ARITHMETIC.split() for s in ("", "r"))):
    setattr(Hole, f"__{_use}__", _touch)


def place_of(hole: Hole) -> Place:
    place: Place = _inside(hole)[0]
    return place


def replaced(value: Any, change: Callable[[Any], Any], depth: int = 6) -> Any:
    """`value` with `change` applied to it and to its parts. Only tuples are made anew."""
    kind = type(value)
    if (new := change(value)) is not value or not depth or kind is Hole:
        return new
    if issubclass(kind, tuple):
        parts = [replaced(part, change, depth - 1) for part in value]
        if any(map(operator.is_not, parts, value)):
            return tuple.__new__(kind, parts)
    elif issubclass(kind, list | dict):
        for key, part in list(value.items() if issubclass(kind, dict) else enumerate(value)):
            if (new := replaced(part, change, depth - 1)) is not part:
                value[key] = new
    elif not (issubclass(kind, _LEAVES) or hasattr(kind, "tobytes") or callable(value)):
        replaced(getattr(value, "__dict__", None), change, depth - 1)
    return value


def _replace_everywhere(old: Any, new: Any, depth: int = 3) -> None:
    for holder in gc.get_referrers(old):
        if issubclass(type(holder), tuple):
            mended = replaced(holder, lambda part: new if part is old else part, 1)
            if depth:
                _replace_everywhere(holder, mended, depth - 1)
        elif type(holder) is not Hole:
            steps = 1 if issubclass(type(holder), list | dict) else 2
            replaced(holder, lambda part: new if part is old else part, steps)
