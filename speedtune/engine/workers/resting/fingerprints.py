"""Digests of all that would tell a kept worker from a new one."""

import functools
import sys
from collections.abc import Mapping

from speedtune.engine.workers.recorded_keys import recording_paused
from speedtune.isolation.unforked import script_effects
from speedtune.loading.pipelines import before_fusing
from speedtune.state.fingerprint.surroundings import Surroundings, process_settings
from speedtune.state.fingerprint.whole_hasher import WholeHasher


def loading_roots(dataset: object, collate_fn: object, worker_init_fn: object) -> dict[str, object]:
    return {"dataset": dataset, "collate_fn": collate_fn, "worker_init_fn": worker_init_fn}


@functools.lru_cache(1)
def _patched_places(module_count: int, cell_count: int) -> list[tuple[object, str]]:
    """Finding them takes milliseconds. There can be more once either count has grown."""
    places = [(patch.owner, patch.name) for patch in script_effects.patches()]
    return sorted(places, key=lambda place: (place[0].__name__, place[1]))


def _patched_values() -> list[object]:
    """Of the libraries' attributes that the user's code assigns to anywhere."""
    cells = vars(sys.modules["__main__"]).get("_ih", ())  # Those that IPython has run.
    places = _patched_places(len(sys.modules), len(cells))
    return [before_fusing(vars(owner).get(name)) for owner, name in places]


def fork_fingerprint(roots: Mapping[str, object], seconds: float) -> bytes:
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
        hasher.add([process_settings(), _patched_values()])
    return hasher.hash.digest()


def surroundings_fingerprint(surroundings: Surroundings, seconds: float) -> bytes:
    """For a worker that is not forked: of what sending it the data again would not renew."""
    hasher = WholeHasher(seconds)
    with recording_paused():
        hasher.add([surroundings.values(), process_settings()])
    return hasher.hash.digest()
