"""Objects that wrap one DataLoader, such as timm's PrefetchLoader."""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch.utils.data import DataLoader, Dataset

from speedtune.common.stand_in import StandIn
from speedtune.errors import UsageError
from speedtune.state.draws import Draws
from speedtune.state.reachable import Reachable
from speedtune.state.walk import CONTAINERS


def _held(thing: Any, depth: int = 3) -> list[str]:
    """The attributes that hold a loader, or another wrapper."""
    own = getattr(thing, "__dict__", {})
    is_loader = issubclass(type(thing), DataLoader) and "dataset" in own
    is_data = is_loader or issubclass(type(thing), Dataset) or hasattr(type(thing), "__getitem__")
    if is_data or not depth or not hasattr(type(thing), "__iter__"):
        return []
    return [k for k, v in own.items() if isinstance(v, DataLoader) or _held(v, depth - 1)]


def is_wrapper(thing: Any) -> bool:
    return bool(_held(thing))


def inner_loader(thing: Any) -> Any:
    """The loader inside a wrapper. Anything else is returned as it is."""
    if not (names := _held(thing)):
        return thing
    kind, own = type(thing).__name__, vars(thing)
    if len({id(own[name]) for name in names}) > 1:
        problem = f"holds several loaders ({', '.join(names)})"
    elif running := [name for name, value in own.items() if isinstance(value, Iterator)]:
        problem = f"has started to read its loader already (in {running[0]!r})"
    else:
        return inner_loader(own[names[0]])
    raise UsageError(f"This {kind} {problem}. Tune the plain DataLoader first, then wrap it.")


def rewrapped(wrapper: Any, loader: Any) -> Any:
    """A copy of `wrapper` around `loader`."""
    if not (names := _held(wrapper)):
        return loader
    if inner_loader(wrapper) is loader:
        return wrapper
    twin = object.__new__(type(wrapper))
    inner = rewrapped(vars(wrapper)[names[0]], loader)
    vars(twin).update(vars(wrapper), **dict.fromkeys(names, inner))
    return twin


class _OneBatch(StandIn):
    """`_OneBatch(loader, batch)` has the loader's attributes, and gives only that batch."""

    def __iter__(self) -> Iterator[Any]:
        yield from self._self_options


@dataclass
class WrappedStep:
    """A step that is given what the wrapper makes of each of the inner loader's batches."""

    func: Callable[[Any], object]
    _wrapper: Any

    def __call__(self, batch: Any) -> None:
        twin = rewrapped(self._wrapper, _OneBatch(inner_loader(self._wrapper), batch))
        own = vars(twin)
        own.update({name: copy.copy(v) for name, v in own.items() if type(v) in CONTAINERS})
        states = self._draws.states()
        try:
            wrapped = list(itertools.islice(twin, 1))
        finally:
            self._draws.rewind(states)
        for each in wrapped:
            self.func(each)

    @cached_property
    def _draws(self) -> Draws:
        """The wrapper's own generators, which trials must leave as they were."""
        roots = dict(vars(self._wrapper))
        reached = Reachable(roots, skip=[inner_loader(self._wrapper)])
        return Draws(each.thing for each in reached.objects)
