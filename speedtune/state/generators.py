"""Reseeds the generators that albumentations' and MONAI's transforms keep to themselves.

DataLoader seeds only the global ones, so every worker and every epoch would repeat these draws.
"""

import random
import sys
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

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


def is_librarys(path: str) -> bool:
    """Whether a generator's path ends as those in the libraries' transforms do."""
    return path.endswith((".R", ".py_random", ".random_generator"))


class TransformGenerators:
    """Those that `roots` can reach. Transforms that were seeded alike stay in step, since that is
    how an image and its mask get the same draws."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._found: list[tuple[Any, _Library, int]] = []
        pipelines: list[str] = []
        first: dict[object, tuple[int, Any]] = {}
        for each in Reachable(roots).objects if _LIBRARIES.keys() & sys.modules.keys() else ():
            library = _library_of(each.thing)
            if not library or each.path.startswith(tuple(pipelines)):
                continue
            pipelines.append(f"{each.path}.transforms[")  # A Compose passes its seed on.
            generator, own = getattr(each.thing, library.generator), len(self._found)
            state = hash(library.state(generator))
            with suppress(TypeError):  # It can't be hashed.
                state, generator = _AS_FOUND.setdefault(each.thing, (state, generator))
            number, twin = first.setdefault(state, (own, generator))
            self._found.append((each.thing, library, own if twin is generator else number))

    def __bool__(self) -> bool:
        return bool(self._found)

    def seed(self, seed: int) -> None:
        for transform, library, number in self._found:
            library.seed(
                transform, int(np.random.SeedSequence([seed, number]).generate_state(1)[0])
            )
