"""What the script and its kept workers say to each other between two epochs.

The script sends `Rest`, and each worker answers `Resting`. Later it sends `Begin`, and each answers
`Ready`. A worker that can't go on answers `Refusal` to either, and ends.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from speedtune.engine.workers.worker import WorkerSetup
from speedtune.isolation.unforked.script_effects import Sources
from speedtune.loading.sample_cache.cache import Ticket


@dataclass(frozen=True)
class Rest:
    comparing_seconds: float  # The most that a forked worker may spend on its fingerprint.
    sources: Sources  # Of the user's code, for that fingerprint.


@dataclass(frozen=True)
class Resting:
    """No batch of the last epoch follows it."""

    fingerprint: bytes | None  # A forked worker's.
    start_seconds: float  # How long this worker once took to start.


class NextEpoch(NamedTuple):
    setup: WorkerSetup  # With the epoch's seed, and without the board, which the worker has.
    cache_ticket: Ticket | None
    data: tuple[Any, Any, Any] | None  # Unless forked: dataset, collate_fn and worker_init_fn.


@dataclass(frozen=True)
class Begin:
    next_epoch: bytes  # Pickled apart, so that an error on either side can be caught.


@dataclass(frozen=True)
class Ready:
    """It is seeded, and its worker_init_fn has run."""


@dataclass(frozen=True)
class Refusal:
    reason: str  # It continues "..., as".
