"""Finds out that torch no longer works as this package expects, before that can do harm."""

import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter

import torch

from speedtune.errors import Unmeasurable

MODULES = ("dataloader", "_utils.fetch", "_utils.worker")  # Of torch.utils.data.
# Writing to a name that they no longer use would fail in silence, so these are checked in advance.
NAMES = (
    *("_get_iterator", "_iterator", "_index_sampler", "_auto_collation", "_sampler_iter"),
    *("_DataLoader__multiprocessing_context", "_base_seed", "_worker_info"),
    *("_try_get_data", "_shutdown_workers", "_shutdown", "_worker_pids_set", "_index_queues"),
    *("_worker_result_queue", "_pin_memory_thread_done_event", "_remove_worker_pids"),
    *("create_fetcher", "fetch", "dataset_iter"),
)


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


def _names_in(thing: object) -> set[str]:
    """Those that a function uses, or that a class's methods do."""
    parts = vars(thing).values() if isinstance(thing, type) else [thing]
    functions = filter(inspect.isfunction, (getattr(part, "fget", part) for part in parts))
    return {name for each in functions for name in inspect.unwrap(each).__code__.co_names}


@guarded()
def check_contracts() -> None:
    modules = attrgetter(*MODULES)(torch.utils.data)
    used = set[str]().union(*(_names_in(each) for m in modules for each in list(vars(m).values())))
    if missing := set(NAMES) - used:
        raise _broken(f"its DataLoader has no {min(missing)}")
