"""Keeps what a script's own process has opened away from the workers that it did not ask for.

Had the script used workers from the start, each would have opened its own.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader, Dataset

from speedtune.measure.isolation import descriptors
from speedtune.measure.survey.shared_state import find_shared_state


def _datasets(thing: Any, depth: int = 4) -> Iterator[Any]:
    """A dataset and those inside it."""
    if hasattr(thing, "__dict__"):
        yield thing
        for part in vars(thing).values() if depth else ():
            for each in part[:64] if type(part) is list else [part]:
                if isinstance(each, Dataset):
                    yield from _datasets(each, depth - 1)


def with_own_files(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    """A worker_init_fn, for files that the script opens after its loader was checked."""
    descriptors.detach(descriptors.inherited(()))
    if worker_init_fn:
        worker_init_fn(worker)


def _put(dataset: Any, names: list[str], values: dict[str, Any]) -> None:
    for name in names:
        if name in values:
            vars(dataset)[name] = values[name]
        else:
            vars(dataset).pop(name, None)


class LazyHandles:
    """Where the first read set a handle, all that it set can be taken back, flags included."""

    def __init__(self, dataset: Any) -> None:
        self._before = [(each, dict(vars(each))) for each in _datasets(dataset)]
        self._opened: list[tuple[Any, list[str], dict[str, Any]]] = []

    def note_first_read(self) -> None:
        for dataset, before in self._before:
            new = {k: v for k, v in vars(dataset).items() if k not in before or before[k] is not v}
            found = new and find_shared_state(DataLoader(list(new.values())))  # type: ignore[arg-type]
            if found and (found.files or found.databases or found.connections):
                self._opened.append((dataset, list(new), before))
        self._before = []

    def forget(self) -> None:
        for opened in self._opened:
            _put(*opened)

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """The script's running epoch gets them back afterwards."""
        kept = [(dataset, names, dict(vars(dataset))) for dataset, names, _ in self._opened]
        self.forget()
        try:
            yield
        finally:
            for each in kept:
                _put(*each)
