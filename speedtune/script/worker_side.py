"""What runs inside the workers of a tuned script, and what they report with each batch."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from speedtune._compat.dataloader import Fetch, Loader, without_subclass, wrap_next_fetcher
from speedtune.common.identity import hashed
from speedtune.common.stand_in import innermost
from speedtune.errors import last_line
from speedtune.isolation import descriptors
from speedtune.isolation.read_samples import global_random_states, seed_globals
from speedtune.isolation.reader_process import dumps
from speedtune.loading.buffers.packing import Guarded
from speedtune.loading.seeding import Place, seed_batch
from speedtune.script.sample_rows import SampleRows
from speedtune.state.generators import TransformGenerators
from speedtune.state.state_watch import BRIEF, StateWatch


@dataclass
class Task:
    """What a worker is asked for, unless it reads a stream."""

    index: Any
    place: Place | None


@dataclass
class Report:
    is_first: bool = False  # A worker's first batch may write only to set that worker up.
    drew: bool = False  # Whether this worker has drawn random numbers.
    wrote: tuple[str, ...] = ()  # State that loading this batch changed, in the worker's copy.
    filled: bool = False  # Whether it also gave a value to an attribute that had none.
    rows: dict[str, int] = field(default_factory=dict)  # From SampleRows, before it was loaded.
    rest: bytes | None = None  # In place of a batch: a stream's last samples, too few for one.
    unsendable: str | None = None  # In place of a batch: why it can't be pickled.


@dataclass
class _Message(Guarded):
    """Arrives as `[batch, report]`. A queue would drop what it can't pickle, and never answer."""

    batch: Any
    report: Report

    def parts(self) -> list[Any]:
        return [self.batch, self.report]

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return pickle.loads, (bytes(ForkingPickler.dumps(self.parts())),)
        except Exception as error:
            return list, ((None, Report(unsendable=last_line(error))),)


@dataclass
class _Worker:
    """Stands in for the loader's `worker_init_fn` and `collate_fn`."""

    worker_init_fn: Callable[[int], None] | None
    collate_fn: Callable[[Any], Any]
    salt: Any
    whole_batch: int
    rows: SampleRows | None
    _next: Report = field(default_factory=lambda: Report(is_first=True))
    _states: dict[str, Any] = field(default_factory=dict)
    _watch: StateWatch | None = None

    def start(self, worker: int) -> None:
        info: Any = get_worker_info()
        data = {"dataset": innermost(info.dataset), "collate_fn": self.collate_fn}
        if self.salt is not None:
            descriptors.detach(descriptors.inherited(()))  # Files that were opened after tuning.
            seed_globals(seed := int(hashed([info.seed, self.salt])[:8], 16))
            TransformGenerators(data).seed(seed)
        if self.worker_init_fn:
            self.worker_init_fn(worker)
        if not isinstance(info.dataset, IterableDataset):
            self._take_tasks(TransformGenerators(data))
        if self.salt is not None:
            self._watch = StateWatch(data, BRIEF)
        self._states = global_random_states()

    def _take_tasks(self, transforms: TransformGenerators) -> None:
        def wrap(dataset: Any, source: Any, fetch: Fetch) -> tuple[Any, Fetch]:
            def load(task: Task) -> Any:
                if self.rows:
                    self._next.rows = self.rows.digests(task.index)
                if task.place:
                    seed_batch(task.place, transforms)
                return fetch(task.index)

            return source, load

        wrap_next_fetcher(wrap)

    def collate(self, samples: Any) -> _Message:
        report, batch = self._next, None
        if self.whole_batch and len(samples) < self.whole_batch:
            with suppress(Exception):  # Samples that can't be sent make a short batch after all.
                report.rest = dumps(samples)
        if report.rest is None:
            batch = self.collate_fn(samples)
        report.drew = report.drew or global_random_states() != self._states
        writes = self._watch.writes() if self._watch else []
        report.wrote = tuple(each.path for each in writes if each.users and not each.fills)
        report.filled = any(each.users and each.fills for each in writes)
        self._next = Report(drew=report.drew)
        return _Message(batch, report)


def reporting(
    loader: Loader,
    salt: Any,
    whole_batch: int = 0,
    rows: SampleRows | None = None,
    **attributes: Any,
) -> Loader:
    """A copy whose workers give `[batch, Report]`.

    `salt` is None if the script has workers of its own. Otherwise it differs for each start of
    workers, since the script may reuse the seed that it never meant for the dataset's draws.
    A stream's batch of fewer than `whole_batch` samples is left uncollated.
    """
    worker = _Worker(loader.worker_init_fn, loader.collate_fn, salt, whole_batch, rows)
    hooks = {"worker_init_fn": worker.start, "collate_fn": worker.collate}
    return without_subclass(loader, **hooks, **attributes)
