"""Turns a tuned loader from a version 1 pickle into a marked one, as it is unpickled.

Such a loader had its settings in wrappers around its dataset and its multiprocessing context. The
names here take their places, and only `loading/stored_names.py` leads to this module.
"""

from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, default_collate

from speedtune._compat import dataloader
from speedtune.engine.mark import marked
from speedtune.loading import build, fetching

# What the loader held once it had got its first workers from speedtune.
_WATCH_ATTRIBUTES = (
    dataloader.START,
    "_speedtune_written",
    "_speedtune_kept",
    "_speedtune_imported",
)


@dataclass
class WorkerContext:
    base: Any = None
    reuse_buffers: bool = False
    reseeds: bool = False


class Seeded:
    def __init__(self, dataset: Any, *_: Any) -> None:
        self.dataset = dataset


class Cached:
    def __init__(self, dataset: Any, *_: Any) -> None:
        self.dataset = dataset


class KeptBatches:
    """It held nothing that lasts."""


def start_watched() -> None:
    """It started each epoch of a loader whose baseline has no workers."""


def _migrate(loader: DataLoader[Any]) -> None:
    attributes = vars(loader)
    adds_workers = attributes.get(dataloader.START) is start_watched
    if attributes.get("_speedtune_written"):  # It had gone back to loading without them.
        attributes["num_workers"] = 0
    for name in (*_WATCH_ATTRIBUTES, "check_worker_number_rationality"):
        attributes.pop(name, None)

    context = loader.multiprocessing_context
    if not isinstance(context, WorkerContext):
        context = WorkerContext(context)
    beside_loader: dict[str, Any] = {"reuse_buffers": context.reuse_buffers}
    dataset: Any = loader.dataset
    collate_fn = loader.collate_fn
    reproducible = type(dataset) is Seeded
    if reproducible:
        dataset = dataset.dataset
    if type(dataset) is Cached:
        beside_loader["sample_cache"] = True
        dataset = dataset.dataset
    elif type(dataset) is fetching.Threaded:
        beside_loader["fetch_threads"] = dataset.threads
        dataset = dataset.__wrapped__
    elif type(dataset) is fetching.BatchIndexed:
        beside_loader["batch_indexing"] = True
        dataset, collate_fn = dataset.__wrapped__, default_collate

    attributes.update(
        {"dataset": dataset, "collate_fn": collate_fn, dataloader.CONTEXT: context.base}
    )
    tuned = marked(
        loader,
        build.settings_of(loader).but(**beside_loader),
        baseline={"num_workers": 0} if adds_workers else None,
        reproducible=reproducible,
        reseeds_transforms=context.reseeds,
    )
    attributes.update(timeout=tuned.timeout, prefetch_factor=tuned.prefetch_factor)


def _restore(loader: DataLoader[Any], state: dict[str, Any]) -> None:
    """Does what pickle and copy do with a loader's attributes, and then migrates a former one."""
    vars(loader).update(state)
    parts = (state.get("dataset"), state.get(dataloader.CONTEXT))
    if any(type(part) in (WorkerContext, Seeded, Cached) for part in parts):
        _migrate(loader)


DataLoader.__setstate__ = _restore  # type: ignore[attr-defined]
