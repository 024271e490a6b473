"""Keeps DistributedDataParallel usable, and in step with the other ranks, when a step fails."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from speedtune._compat.ddp import gradient_stamps, reduce_zeros
from speedtune.common.nested import instances_of


class Reducers:
    """Those of all of the process's models, since `restore` may list only the module inside one."""

    def __init__(self) -> None:
        in_group = dist.is_available() and dist.is_initialized()
        self.models: list[Any] = instances_of(DistributedDataParallel) if in_group else []
        self._stamps: list[list[int]] = []

    def before_step(self) -> None:
        self._stamps = [gradient_stamps(model) for model in self.models]

    def _missing(self) -> Iterator[tuple[Any, list[bool]]]:
        for model, before in zip(self.models, self._stamps, strict=True):
            yield model, [a == b for a, b in zip(before, gradient_stamps(model), strict=True)]

    def finish_begun(self) -> list[Any]:
        """After a step has failed. Returns the models whose gradients that step now has reduced."""
        begun = [(model, missing) for model, missing in self._missing() if not all(missing)]
        for model, missing in begun:
            if any(missing):
                reduce_zeros(model, missing)
        return [model for model, _ in begun]

    def stand_in_for_step(self, reduced: list[Any]) -> None:
        """Runs a step's collectives with no step, for the models that are not `reduced`."""
        for model, missing in self._missing():
            if missing and model not in reduced:
                reduce_zeros(model, [True] * len(missing))

    @contextmanager
    def without_buffer_broadcasts(self) -> Iterator[None]:
        """So that a step which fails in its forward pass has begun no collective."""
        with ExitStack() as stack:
            for model in self.models:
                stack.callback(setattr, model, "broadcast_buffers", model.broadcast_buffers)
                model.broadcast_buffers = False
            yield
