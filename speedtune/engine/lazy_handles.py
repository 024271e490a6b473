"""Hides what a script's own reads have opened from workers, which have to open their own."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch.utils.data import DataLoader, Dataset

from speedtune.state.shared_state import find_shared_state


def _datasets(thing: Any, depth: int = 4) -> Iterator[Any]:
    """A dataset and those inside it."""
    if hasattr(thing, "__dict__"):
        yield thing
        for part in vars(thing).values() if depth else ():
            for each in part[:64] if type(part) is list else [part]:
                if isinstance(each, Dataset):
                    yield from _datasets(each, depth - 1)


def _put(dataset: Any, names: list[str], values: dict[str, Any]) -> None:
    for name in names:
        if name in values:
            vars(dataset)[name] = values[name]
        else:
            vars(dataset).pop(name, None)


class LazyHandles:
    """It keeps no dataset alive, since a script may make a new one for each epoch."""

    def __init__(self) -> None:
        # A dataset, the attributes that a read set, and the earlier values of those that had one.
        self._opened: list[tuple[weakref.ref[Any], list[str], dict[str, Any]]] = []

    @contextmanager
    def noting(self, dataset: Any, needed: bool = True) -> Iterator[None]:
        """Where a read in this block sets a handle, all that it sets can be hidden, flags too."""
        before = [(each, dict(vars(each))) for each in _datasets(dataset)] if needed else []
        yield
        for each, old in before:
            new = {k: v for k, v in vars(each).items() if k not in old or old[k] is not v}
            found = new and find_shared_state(DataLoader(list(new.values())))  # type: ignore[arg-type]
            if found and (found.files or found.databases or found.connections):
                self._opened = [kept for kept in self._opened if kept[0]() is not None]
                if not any(kept[0]() is each for kept in self._opened):
                    with suppress(TypeError):  # It allows no weak reference.
                        values = {name: old[name] for name in new if name in old}
                        self._opened.append((weakref.ref(each), list(new), values))

    @contextmanager
    def hidden(self, needed: bool = True) -> Iterator[None]:
        opened = self._opened if needed else []
        alive = [(ref(), names, old) for ref, names, old in opened if ref() is not None]
        kept = [(dataset, names, dict(vars(dataset))) for dataset, names, _ in alive]
        for each in alive:
            _put(*each)
        try:
            yield
        finally:
            for each in kept:
                _put(*each)
