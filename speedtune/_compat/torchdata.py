"""torchdata's StatefulDataLoader, and the layout of its checkpoints. It never imports torchdata."""

import sys
from typing import Any

from speedtune._compat.contracts import guarded
from speedtune._compat.dataloader import Loader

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


def for_one_epoch(loader: Loader) -> Loader:
    """A copy that takes over the state to resume. The loader keeps its epoch, so an epoch that
    kept the loader would keep both alive, and its workers too."""
    twin: Loader = object.__new__(stateful_class())
    vars(twin).update(vars(loader), _iterator=None)
    resume_from(loader, None)
    return twin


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
