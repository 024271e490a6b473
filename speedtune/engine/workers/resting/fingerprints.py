"""Digests of all that would tell a kept worker from a new one."""

import functools
import sys
from collections.abc import Mapping
from typing import NamedTuple

from speedtune.engine.workers.recorded_keys import recording_paused
from speedtune.isolation.unforked import script_effects
from speedtune.loading.pipelines import before_fusing
from speedtune.state.fingerprint.surroundings import Surroundings, process_settings
from speedtune.state.fingerprint.whole_hasher import Incomparable, WholeHasher


def loading_roots(dataset: object, collate_fn: object, worker_init_fn: object) -> dict[str, object]:
    return {"dataset": dataset, "collate_fn": collate_fn, "worker_init_fn": worker_init_fn}


class PatchedPlace(NamedTuple):
    """An attribute of a library's module or class that the user's code assigns to anywhere."""

    module: str
    classes: tuple[str, ...]  # The path from the module to the attribute's owner.
    name: str

    def owner(self) -> object:
        found: object = sys.modules.get(self.module)
        for name in self.classes:
            found = getattr(found, "__dict__", {}).get(name)
        return found

    def value(self) -> object:
        return before_fusing(getattr(self.owner(), "__dict__", {}).get(self.name))


@functools.lru_cache(1)
def _patched_places(module_count: int, cell_count: int) -> list[PatchedPlace]:
    """There can be more once either count has grown."""
    places = []
    for owner, name, _ in script_effects.patches():
        if isinstance(owner, type):
            place = PatchedPlace(owner.__module__, tuple(owner.__qualname__.split(".")), name)
        else:
            place = PatchedPlace(owner.__name__, (), name)
        if place.owner() is not owner:
            raise Incomparable(f"the script sets {owner.__name__}.{name}, which can't be compared")
        places.append(place)
    return sorted(places)


def patched_places() -> list[PatchedPlace]:
    """The script finds them for its workers too, each of which would take up to 0.1 s for it."""
    cells = vars(sys.modules["__main__"]).get("_ih", ())  # Those that IPython has run.
    return _patched_places(len(sys.modules), len(cells))


def fork_fingerprint(
    roots: Mapping[str, object], patched: list[PatchedPlace], seconds: float
) -> bytes:
    """A forked worker is as good as a new fork if its fingerprint equals the script's.

    So one comparison finds a write on either side, and nothing has to be noted at the fork.
    Raises `Incomparable`.
    """
    hasher = WholeHasher(seconds)
    with recording_paused():
        hasher.add(dict(roots))
        # The walk follows only some items of a long container, and the hasher has seen them all.
        found = {f"code {number}": each for number, each in enumerate(hasher.users_code.values())}
        hasher.add(Surroundings({**roots, **found}).values())
        hasher.add([process_settings(), [place.value() for place in patched]])
    return hasher.hash.digest()


def surroundings_fingerprint(surroundings: Surroundings, seconds: float) -> bytes:
    """For a worker that is not forked: of what sending it the data again would not renew."""
    hasher = WholeHasher(seconds)
    with recording_paused():
        hasher.add([surroundings.values(), process_settings()])
    return hasher.hash.digest()
