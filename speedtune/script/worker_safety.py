"""What a script can count on without workers, and would lose with them."""

import ast
import collections
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from speedtune._compat.dataloader import Loader
from speedtune.common.nested import leaves
from speedtune.loading.build import is_stream
from speedtune.loading.state_watch import BRIEF, StateWatch, data_of
from speedtune.measure.isolation.processes import start_method
from speedtune.measure.survey.checkpoints import checkpointed_part
from speedtune.script.sampler_copy import shared_with_copies

UNPREDICTABLE = (
    "its sampler depends on what the script does between batches, so no batch can be loaded "
    "ahead. If it only shares a random generator with the script, give it its own, such as "
    "generator=torch.Generator().manual_seed(0)"
)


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
                if write.users and not write.fills and not write.late:
                    self._reason = self._reason or loading_writes(write.path)

    def obstacle(self) -> str | None:
        """Writes that come now and then are no obstacle where workers can start again."""
        paths = list(filter(None, self._by_loop))
        return self._reason or (loop_writes(paths[-1]) if len(paths) >= 2 else None)


def obstacle(loader: Loader) -> str | None:
    """Why no batch of this loader may be loaded in other workers than its own."""
    if would_run_again(loader):
        return "workers would run the script again; put it under `if __name__ == '__main__':`"
    if not is_stream(loader):
        path = shared_with_copies(loader)
        return path and f"{path} is shared between processes, so the sampler can't be predicted"
    if not loader.num_workers and (path := checkpointed_part({"dataset": loader.dataset})):
        return (
            f"{path}.state_dict() would not follow workers. If the script never saves it, pass "
            "num_workers=1 to have the loader tuned"
        )
    return None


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
