"""What runs inside the workers of a tuned script, and what they report with each batch."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import get_worker_info

from speedtune._compat.dataloader import Loader, without_subclass
from speedtune.common.identity import hashed
from speedtune.loading.state_watch import BRIEF, StateWatch
from speedtune.measure.isolation import descriptors
from speedtune.measure.isolation.read_samples import global_random_states, seed_globals
from speedtune.measure.isolation.reader_process import dumps


@dataclass
class Report:
    drew: bool = False  # Whether this worker has drawn random numbers.
    wrote: str | None = None  # State that loading this batch changed, in the worker's copy alone.
    rest: bytes | None = None  # In place of a batch: a stream's last samples, too few for one.


@dataclass
class _Worker:
    """Stands in for the loader's `worker_init_fn` and `collate_fn`."""

    worker_init_fn: Callable[[int], None] | None
    collate_fn: Callable[[Any], Any]
    salt: Any
    whole_batch: int
    _drew: bool = False
    _states: dict[str, Any] = field(default_factory=dict)
    _watch: StateWatch | None = None

    def start(self, worker: int) -> None:
        if self.salt is not None:
            descriptors.detach(descriptors.inherited(()))  # Files that were opened after tuning.
            info: Any = get_worker_info()
            seed_globals(int(hashed([info.seed, self.salt])[:8], 16))
        if self.worker_init_fn:
            self.worker_init_fn(worker)
        self._states = global_random_states()

    def collate(self, samples: Any) -> list[Any]:
        report, batch = Report(), None
        if self.whole_batch and len(samples) < self.whole_batch:
            with suppress(Exception):  # Samples that can't be sent make a short batch after all.
                report.rest = dumps(samples)
        if report.rest is None:
            batch = self.collate_fn(samples)
        report.drew = self._drew = self._drew or global_random_states() != self._states
        if self.salt is not None:
            report.wrote = self._written()
        return [batch, report]

    def _written(self) -> str | None:
        if self._watch is None:  # A worker's first batch only fills lazy attributes.
            info: Any = get_worker_info()
            self._watch = StateWatch(
                {"dataset": info.dataset, "collate_fn": self.collate_fn}, BRIEF
            )
            return None
        return next((w.path for w in self._watch.writes() if w.users and not w.fills), None)


def reporting(loader: Loader, salt: Any, whole_batch: int = 0, **attributes: Any) -> Loader:
    """A copy whose workers give `[batch, Report]`.

    `salt` is None if the script has workers of its own. Otherwise it differs for each start of
    workers, since the script may reuse the seed that it never meant for the dataset's draws.
    A stream's batch of fewer than `whole_batch` samples is left uncollated.
    """
    worker = _Worker(loader.worker_init_fn, loader.collate_fn, salt, whole_batch)
    hooks = {"worker_init_fn": worker.start, "collate_fn": worker.collate}
    return without_subclass(loader, **hooks, **attributes)
