"""Finds out that torch no longer works as this package expects, before that can do harm."""

import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter

import torch

from speedtune.errors import Unmeasurable

# The private names that each class or function has to define or use. Writing to a name that torch
# has dropped would fail in silence, so they are checked in advance.
NAMES = {
    "dataloader.DataLoader": "_get_iterator _iterator _index_sampler _auto_collation "
    "_DataLoader__multiprocessing_context",
    "dataloader._BaseDataLoaderIter": "_sampler_iter _base_seed",
    "dataloader._MultiProcessingDataLoaderIter": "_try_get_data _shutdown_workers _shutdown "
    "_worker_pids_set _worker_result_queue _index_queues _pin_memory_thread_done_event",
    "dataloader._DatasetKind": "create_fetcher",
    "dataloader._SingleProcessDataLoaderIter": "fetch",
    "_utils.fetch._IterableDatasetFetcher": "dataset_iter",
    "_utils.worker.get_worker_info": "_worker_info",
}


def _broken(cause: object) -> Unmeasurable:
    return Unmeasurable(
        f"the private parts of torch {torch.__version__} are not as speedtune expects ({cause}). "
        "Upgrade speedtune-loader, or use an earlier torch."
    )


@contextmanager
def guarded() -> Iterator[None]:
    """Blames torch for an error in this package's own lines. Errors in the user's code pass."""
    try:
        yield
    except (AttributeError, KeyError, TypeError) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__package__") != __package__:
            raise
        raise _broken(error) from None


@guarded()
def check_contracts() -> None:
    for path, names in NAMES.items():
        owner = attrgetter(path)(torch.utils.data)
        found = set(dir(owner))
        for part in (owner, *vars(owner).values()):
            if inspect.isfunction(function := inspect.unwrap(getattr(part, "fget", part))):
                found.update(function.__code__.co_names)
        if missing := set(names.split()) - found:
            raise _broken(f"{owner.__name__} has no {min(missing)}")
