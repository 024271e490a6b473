"""Finds out that torch no longer works as this package expects, before that can do harm."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from operator import attrgetter
from types import CodeType, ModuleType

import torch

from speedtune.errors import Unmeasurable

MODULES = ("dataloader", "_utils.fetch", "_utils.worker")  # Of torch.utils.data.
# Writing to a name that they no longer use would fail in silence, so these are checked in advance.
NAMES = (
    *("_get_iterator", "_iterator", "_index_sampler", "_auto_collation", "_sampler_iter"),
    *("_DataLoader__multiprocessing_context", "_base_seed", "_worker_info"),
    *("_try_get_data", "_shutdown_workers", "_shutdown", "_worker_pids_set", "_index_queues"),
    *("_worker_result_queue", "_pin_memory_thread_done_event", "_remove_worker_pids"),
    *("create_fetcher", "fetch", "dataset_iter", "_get_data", "_task_info", "_reset"),
    *("_ResumeIteration", "_dataset_fetcher", "_num_yielded", "_pin_memory", "_worker_loop"),
    *("_workers", "_num_workers", "_IterableDatasetStopIteration"),
    *("_data_queue", "_workers_status", "_workers_done_event"),
    "_SingleProcessDataLoaderIter",
    *("_BaseDataLoaderIter", "_prefetch_factor", "_in_order", "_send_idx", "_rcvd_idx"),
    *("_set_worker_pids", "ManagerWatchdog"),
)
# The parameters of a worker's loop that are read or replaced, by their positions.
LOOP_PARAMETERS = {
    2: "index_queue",
    3: "data_queue",
    6: "collate_fn",
    8: "base_seed",
    9: "init_fn",
    10: "worker_id",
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


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


@cache
def _names_used_by(module: ModuleType) -> set[str]:
    """Read from its source, since Lightning and profilers wrap the functions in memory."""
    try:
        source = inspect.getsource(module)
    except OSError as error:
        raise _broken(error) from None
    return _names_in(compile(source, module.__name__, "exec"))


@cache
def parameters_of(function: Callable[..., object]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


@guarded()
def check_contracts() -> None:
    modules = attrgetter(*MODULES)(torch.utils.data)
    if missing := set(NAMES).difference(*map(_names_used_by, modules)):
        raise _broken(f"its DataLoader has no {min(missing)}")
    parameters = parameters_of(torch.utils.data._utils.worker._worker_loop)
    if not LOOP_PARAMETERS.items() <= dict(enumerate(parameters)).items():
        raise _broken("its workers take other arguments")
