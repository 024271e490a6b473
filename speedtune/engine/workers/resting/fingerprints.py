"""Digests of all that would tell a kept worker from a new one."""

import functools
import sys
from collections.abc import Mapping

from speedtune.engine.workers.recorded_keys import recording_paused
from speedtune.isolation.unforked.script_effects import Sources, patches, user_sources
from speedtune.state.fingerprint.surroundings import Surroundings, process_settings
from speedtune.state.fingerprint.whole_hasher import WholeHasher


def loading_roots(dataset: object, collate_fn: object, worker_init_fn: object) -> dict[str, object]:
    return {"dataset": dataset, "collate_fn": collate_fn, "worker_init_fn": worker_init_fn}


@functools.lru_cache(1)
def _sources_at(module_count: int, cell_count: int) -> Sources:
    """There can be more once either count has grown."""
    return user_sources()


def script_sources() -> Sources:
    """The script reads them for its workers too, each of which would take up to 0.1 s for it."""
    cells = vars(sys.modules["__main__"]).get("_ih", ())  # Those that IPython has run.
    return _sources_at(len(sys.modules), len(cells))


def _patched_values(sources: Sources) -> list[object]:
    """Of the libraries' attributes that the user's code assigns to anywhere."""
    found = sorted(patches(sources), key=lambda patch: (patch.owner.__name__, patch.name))
    return [(patch.name, patch.value) for patch in found]


def fork_fingerprint(roots: Mapping[str, object], sources: Sources, seconds: float) -> bytes:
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
        hasher.add([process_settings(), _patched_values(sources)])
    return hasher.hash.digest()


def surroundings_fingerprint(surroundings: Surroundings, seconds: float) -> bytes:
    """For a worker that is not forked: of what sending it the data again would not renew."""
    hasher = WholeHasher(seconds)
    with recording_paused():
        hasher.add([surroundings.values(), process_settings()])
    return hasher.hash.digest()
