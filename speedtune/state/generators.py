"""Reseeds the generators that albumentations' and MONAI's transforms keep to themselves.

DataLoader seeds only the global ones, so every worker and every epoch would repeat these draws.
"""

import random
import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset

from speedtune.state.held import datasets_in
from speedtune.state.random_state import Generator, is_generator, is_global
from speedtune.state.reachable import Reachable


def _seed_albumentations(transform: Any, seed: int) -> None:
    # Its set_random_seed gives every step the same numbers, so two flips would always go together.
    transform.set_random_state(np.random.default_rng(seed), random.Random(seed))


def _seed_monai(transform: Any, seed: int) -> None:
    transform.set_random_state(seed=seed)


@dataclass(frozen=True)
class _Library:
    generator: str  # The attribute that holds it.
    state: Callable[[Any], object]
    seed: Callable[[Any, int], None]


_LIBRARIES = {
    "albumentations": _Library("py_random", random.Random.getstate, _seed_albumentations),
    "monai": _Library("R", lambda each: each.get_state()[1].tobytes(), _seed_monai),
}

# Each transform's first state and generator, since loading and reseeding change both.
_AS_FOUND = weakref.WeakKeyDictionary[Any, tuple[int, Any]]()


def _library_of(thing: Any) -> _Library | None:
    kind = type(thing)
    # A stream's own generator may shuffle it before it is split, and has to agree across workers.
    if hasattr(kind, "set_random_state") and not issubclass(kind, IterableDataset):
        for base in kind.__mro__:
            library = _LIBRARIES.get(base.__module__.partition(".")[0])
            if library and hasattr(thing, library.generator):
                return library
    return None


def _as_found(transform: object, library: _Library) -> tuple[int, object]:
    """A hash of the state that its generator had when it was first seen, and that generator."""
    generator = getattr(transform, library.generator)
    present = hash(library.state(generator)), generator
    try:
        return _AS_FOUND.setdefault(transform, present)
    except TypeError:  # The transform can't be hashed.
        return present


class _Transform(NamedTuple):
    thing: object
    library: _Library
    number: int  # Transforms with the same number get the same seeds.


def own_generators(reached: Reachable) -> dict[str, Generator]:
    """Those that the data can draw from besides the global ones, by their paths."""
    found = (each for each in reached.objects if is_generator(each.thing))
    return {each.path: each.thing for each in found if not is_global(each.thing)}


def is_librarys(path: str) -> bool:
    """Whether a generator's path ends as those in the libraries' transforms do."""
    return path.endswith((".R", ".py_random", ".random_generator"))


class TransformGenerators:
    """Those that `roots` can reach. Transforms that were seeded alike stay in step, since that is
    how an image and its mask get the same draws."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._found: list[_Transform] = []
        if not _LIBRARIES.keys() & sys.modules.keys():
            return
        # The walk would follow only some of a ConcatDataset's many parts.
        datasets: dict[str, object] = {}
        for path, root in roots.items():
            datasets |= datasets_in(root, path)
        inside_pipelines: tuple[str, ...] = ()
        first_with_state: dict[int, tuple[int, object]] = {}
        for found in Reachable(datasets).objects:
            library = _library_of(found.thing)
            if not library or found.path.startswith(inside_pipelines):
                continue
            inside_pipelines += (f"{found.path}.transforms[",)  # A Compose passes its seed on.
            state, generator = _as_found(found.thing, library)
            number = len(self._found)
            twins_number, twins_generator = first_with_state.setdefault(state, (number, generator))
            if twins_generator is not generator:  # It was seeded like an earlier one.
                number = twins_number
            self._found.append(_Transform(found.thing, library, number))

    def __bool__(self) -> bool:
        return bool(self._found)

    def seed(self, seed: int) -> None:
        for transform in self._found:
            own_seed = np.random.SeedSequence([seed, transform.number]).generate_state(1)[0]
            transform.library.seed(transform.thing, int(own_seed))
