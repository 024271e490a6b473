"""What a script can count on without workers, and would lose with them."""

import ast
import collections
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from speedtune._compat import torchdata
from speedtune._compat.dataloader import Loader
from speedtune.checks.checkpoints import has_state
from speedtune.common.nested import leaves
from speedtune.isolation.processes import start_method
from speedtune.loading import build
from speedtune.loading.build import is_stream
from speedtune.script import state_use
from speedtune.script.sampler_copy import why_no_copy
from speedtune.settings import Settings
from speedtune.state.reachable import Found, Reachable
from speedtune.state.state_watch import BRIEF, StateWatch, data_of

UNPREDICTABLE = (
    "its sampler depends on what the script does between batches, so no batch can be loaded "
    "ahead. If it only shares a random generator with the script, give it its own, such as "
    "generator=torch.Generator().manual_seed(0)"
)
RESUMED_IN_PLACE = (
    "its stream resumed from a checkpoint without workers, and workers would each copy that "
    "position. To use workers, train from the start with --config"
)
_resumed = weakref.WeakValueDictionary[int, Any]()  # Such streams, which may not be hashable.


def note_resumed_in_place(loader: Loader) -> None:
    with suppress(TypeError):  # It allows no weak reference.
        _resumed[id(loader.dataset)] = loader.dataset


def loop_writes(path: str, late: bool = False) -> str:
    harm = "which workers saw late in this epoch" if late else "and workers have only a copy"
    return (
        f"{path} changes during an epoch, {harm}. To use workers, change it between epochs, or "
        "move the work that needs it into the loop"
    )


def loading_writes(path: str) -> str:
    return (
        f"{path} changes during an epoch as samples are loaded, and workers would change only "
        "their copies. To use workers, fill it before training, or return it with the sample"
    )


def other_count(own: int, tuned: int) -> str:
    return (
        f"its stream gave {tuned} batches with more workers and {own} without, as one does that "
        "packs samples itself. To use more workers, set num_workers yourself"
    )


def not_imported(path: str) -> str:
    return (
        f"{path} has changed, and workers that are not forked get it by importing the script "
        "again. To use workers, store the value on the dataset object"
    )


def frozen_in_workers(path: str) -> str:
    return f"{path} has changed since its persistent workers started, and new ones would see that"


def rounds_differently(from_worker: Any, load: Callable[[], Any]) -> bool:
    """Whether `load` gives that batch with other last digits, as sums over more threads do."""

    def floats(batch: Any) -> list[Any]:
        tensors = (each for each in leaves(batch) if type(each) is torch.Tensor)
        return [each for each in tensors if each.is_floating_point() and not each.is_sparse]

    if torch.get_num_threads() > 1 and (theirs := floats(from_worker)):
        with suppress(Exception):
            pairs = zip(theirs, floats(load()), strict=True)
            return any(not a.equal(b) and a.allclose(b, 1e-3, 1e-3) for a, b in pairs)
    return False


class SeenWrites:
    """Who writes the state that a loader without workers reads: the loop, or loading itself."""

    def __init__(self, loader: Loader, needed: bool) -> None:
        self.needed, self.is_stream, self._data = needed, is_stream(loader), data_of(loader)
        self._by_loop = collections.deque[str | None](maxlen=4)  # In each of the latest steps.
        self._reason: str | None = None
        # A stream's state moves as soon as it starts. A first batch only fills lazy attributes.
        self._watch = StateWatch(self._data, BRIEF) if needed and self.is_stream else None
        self._batches = 0
        # A StatefulDataLoader collects a stream's position from its workers.
        self._has_position = torchdata.is_stateful(loader) and has_state(loader.dataset)

    @contextmanager
    def loading(self) -> Iterator[None]:
        if self._batches and self._watch is None:
            self._watch = StateWatch(self._data, BRIEF)
        watch = self._watch
        path = (
            next((each.path for each in watch.writes()), None) if watch and self._batches else None
        )
        self._by_loop.append(path)
        if path and self.is_stream:
            self._reason = self._reason or loop_writes(path)
        try:
            yield
        finally:
            self._batches += 1
            for write in watch.writes() if watch else ():
                if write.users and not (write.fills or write.late or self._has_position):
                    self._reason = self._reason or loading_writes(write.path)

    def obstacle(self) -> str | None:
        """Writes that come now and then are no obstacle where workers can start again."""
        paths = list(filter(None, self._by_loop))
        return self._reason or (loop_writes(paths[-1]) if len(paths) >= 2 else None)


def obstacle(loader: Loader) -> str | None:
    """Why no batch of this loader may be loaded in other workers than its own."""
    if would_run_again(loader):
        return "workers would run the script again; put it under `if __name__ == '__main__':`"
    if id(loader.dataset) in _resumed and not loader.num_workers:
        return RESUMED_IN_PLACE
    is_stateful = torchdata.is_stateful(loader)
    if not is_stream(loader):
        if is_stateful and hasattr(loader.dataset, "state_dict"):
            return "its checkpoints hold the dataset's state_dict() from each of its own workers"
        return why_no_copy(loader)
    if (part := unfollowed_state(loader)) and (place := state_use.in_source()):
        return state_is_used(part.path, f"{place} may use it")
    return None


def unfollowed_state(loader: Loader) -> Found | None:
    """The part of a stream whose `state_dict` would stand still once it had workers."""
    if loader.num_workers or not is_stream(loader) or torchdata.is_stateful(loader):
        return None
    parts = Reachable({"dataset": loader.dataset}).objects
    return next((each for each in parts if has_state(each.thing)), None)


def state_is_used(path: str, evidence: str) -> str:
    return (
        f"{path}.state_dict() would not follow workers, and {evidence}. To use workers, load it "
        "with torchdata's StatefulDataLoader, and save that loader's state_dict()"
    )


def would_run_again(loader: Loader) -> bool:
    """Whether a worker that is not forked would get to this point by importing the script."""
    if loader.num_workers or start_method(loader.multiprocessing_context) == "fork":
        return False
    frame: Any = sys._getframe()
    while frame:
        code = frame.f_code
        is_top = code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"
        if is_top and re.search(r"(?<!__main__)\.py$", code.co_filename):
            return not any(
                isinstance(node, ast.If)
                and "__name__" in ast.unparse(node.test)
                and node.lineno <= frame.f_lineno <= (node.end_lineno or 0)
                for node in ast.parse(Path(code.co_filename).read_bytes()).body
            )
        frame = frame.f_back
    return False


def why_not_reproducible(loader: Loader, settings: Settings) -> str | None:
    """Batches come in order, unless they come from torchdata's own workers."""
    in_order = settings.in_order or not torchdata.is_stateful(loader)
    return build.why_not_reproducible(loader, settings.but(in_order=in_order))
