"""Runs another epoch on the workers of a torch iterator that is not persistent."""

from typing import Any

from torch.utils.data import dataloader

from speedtune._compat.contracts import guarded
from speedtune._compat.dataloader import Loader
from speedtune._compat.workers import stop_torch_watching

_torch: Any = dataloader


@guarded()
def open_epoch(loader: Loader) -> Any:
    """Does what torch does before it starts workers: it begins the sampler, and draws the seed."""
    return _torch._BaseDataLoaderIter(loader)


@guarded()
def run_epoch(iterator: Any, opening: Any, loader: Loader) -> None:
    """Does what torch does once it has started them. `opening` is from `open_epoch`."""
    vars(iterator).update(
        vars(opening),
        _profile_name=iterator._profile_name,
        _prefetch_factor=loader.prefetch_factor,
        _in_order=loader.in_order,
        _worker_init_fn=loader.worker_init_fn,
    )
    iterator._reset(loader, first_iter=True)


@guarded()
def ended_copy(iterator: Any) -> Any:
    """An iterator as this one would be after its shutdown. It has no hold on the workers."""
    twin = object.__new__(type(iterator))
    vars(twin).update(vars(iterator), _shutdown=True, _task_info={}, _rcvd_idx=iterator._send_idx)
    vars(twin).update(_workers=[], _index_queues=[], _data_queue=None, _worker_result_queue=None)
    vars(twin).update(_workers_done_event=None, _worker_pids_set=False)
    return twin


@guarded()
def set_aside(iterator: Any) -> None:
    """It lets go of its epoch's batches and data, and a worker's death now raises nothing."""
    stop_torch_watching(iterator)
    held = ("_dataset", "_index_sampler", "_sampler_iter", "_collate_fn", "_worker_init_fn")
    vars(iterator).update(dict.fromkeys(held), _task_info={})


@guarded()
def resume_torch_watching(iterator: Any) -> None:
    pids = tuple(process.pid for process in iterator._workers)
    _torch._utils.signal_handling._set_worker_pids(id(iterator), pids)
    iterator._worker_pids_set = True


@guarded()
def send(iterator: Any, worker_id: int, message: object) -> None:
    iterator._index_queues[worker_id].put(message)


@guarded()
def is_running(iterator: Any) -> bool:
    """Whether torch has neither shut it down nor given up on a worker, and Python is not ending."""
    is_exiting = _torch._utils is None or _torch._utils.python_exit_status is not False
    return not (is_exiting or iterator._shutdown) and all(iterator._workers_status)


@guarded()
def processes_of(iterator: Any) -> list[Any]:
    return list(iterator._workers)
