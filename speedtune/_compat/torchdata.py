"""torchdata's StatefulDataLoader, and the layout of its checkpoints. It never imports torchdata."""

import sys
from typing import Any

from torch.utils.data import DataLoader

from speedtune._compat.contracts import guarded
from speedtune._compat.dataloader import Loader, copied_as

MODULE = "torchdata.stateful_dataloader"
State = dict[str, Any]


def stateful_class() -> Any:
    return getattr(sys.modules.get(MODULE), "StatefulDataLoader", ())


def is_stateful(loader: Loader) -> bool:
    return issubclass(type(loader), stateful_class())


def state_to_resume(loader: Loader) -> State | None:
    """What `load_state_dict` was given, until an epoch has begun from it."""
    return vars(loader).get("next_iter_state")


def resume_from(loader: Loader, state: State | None) -> None:
    vars(loader)["next_iter_state"] = state


def private_copy(loader: Loader, **attributes: Any) -> Loader:
    """As `without_subclass`, but a StatefulDataLoader stays one."""
    kind = stateful_class() if is_stateful(loader) else DataLoader
    return copied_as(kind, loader, **attributes)


def is_order_fixed(sampler: Any) -> bool:
    """Whether reading it ahead changes nothing: a stock one that draws its order at the start."""
    kind = type(sampler)
    if kind in (list, tuple, range):
        return True
    if not kind.__module__.startswith(("torch.utils.data.", "torchdata.", "accelerate.")):
        return False
    wrapped = [vars(sampler).get(name) for name in ("batch_sampler", "sampler")]
    if any(each is not None for each in wrapped):
        return all(each is None or is_order_fixed(each) for each in wrapped)
    if kind.__name__ != "RandomSampler" or sampler.generator is None:
        return True
    # These go on drawing from a generator that outlives the epoch. torch's draws again at its end.
    draws_later = sampler.replacement or sampler.num_samples > len(sampler.data_source)
    return not draws_later and kind.__module__.startswith("torchdata.")


@guarded()
def workers_in(state: State) -> int:
    return state["_snapshot"]["_main_snapshot"]["_num_workers"] if "_snapshot" in state else 0


@guarded()
def batches_before(state: State | None) -> int:
    """Those that a checkpoint's workers do not load again."""
    is_running = state and "_snapshot" in state and not state["_iterator_finished"]
    return state["_snapshot"]["_snapshot_step"] if state and is_running else 0


@guarded()
def for_workers(state: State, count: int) -> State:
    """The same position for another number of workers, where they have no state of their own."""
    snapshot, empty = state["_snapshot"], {"dataset_state": None, "fetcher_state": None}
    changes = {
        "_main_snapshot": {**snapshot["_main_snapshot"], "_num_workers": count},
        "_worker_snapshots": {f"worker_{n}": {"worker_id": n, **empty} for n in range(count)},
        "_last_yielded_worker_id": (snapshot["_snapshot_step"] - 1) % count,
    }
    return {**state, "_snapshot": snapshot | changes}
