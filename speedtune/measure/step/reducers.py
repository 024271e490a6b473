"""Keeps DistributedDataParallel usable, and in step with the other ranks, when a step fails."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from speedtune._compat.ddp import gradient_stamps, has_begun_static_graph, reduce_zeros
from speedtune.common.nested import instances_of
from speedtune.common.ranks import in_process_group
from speedtune.errors import WorkloadError


class Reducers:
    """Those of all of the process's models, since `restore` may list only the module inside one."""

    def __init__(self, restored: list[torch.nn.Module]) -> None:
        inside = dict.fromkeys(each for module in restored for each in module.modules())
        found = [*inside, *instances_of(DistributedDataParallel)] if in_process_group() else []
        self.models: list[Any] = [
            each for each in dict.fromkeys(found) if isinstance(each, DistributedDataParallel)
        ]
        self._trained = [each for each in self.models if each.module in inside] or self.models
        self._stamps: list[list[int]] = []

    def before_step(self) -> None:
        self._stamps = [gradient_stamps(model) for model in self.models]

    def _missing(self) -> Iterator[tuple[Any, list[bool]]]:
        for model, before in zip(self.models, self._stamps, strict=True):
            yield model, [a == b for a, b in zip(before, gradient_stamps(model), strict=True)]

    def finish_begun(self) -> list[Any]:
        """After a step has failed. Returns the models whose gradients that step now has reduced."""
        if any(has_begun_static_graph(m) and not any(gradient_stamps(m)) for m in self.models):
            raise WorkloadError(
                "The first backward pass of a model with static_graph=True failed, and that model "
                "can't train any more. If it ran out of memory, put the smallest batch_size first."
            )
        begun = [(model, missing) for model, missing in self._missing() if not all(missing)]
        for model, missing in begun:
            if any(missing):
                reduce_zeros(model, missing)
        return [model for model, _ in begun]

    def stand_in_for_step(self, reduced: list[Any]) -> None:
        """Runs a step's collectives with no step, where it is clear which model they belong to."""
        if len(self._trained) == 1 and (model := self._trained[0]) not in reduced:
            stamps = gradient_stamps(model)
            if stamps and (any(stamps) or not model.static_graph):
                reduce_zeros(model, [True] * len(stamps))

    @contextmanager
    def without_buffer_broadcasts(self) -> Iterator[None]:
        """So that a step which fails in its forward pass has begun no collective."""
        with ExitStack() as stack:
            for model in self.models:
                stack.callback(setattr, model, "broadcast_buffers", model.broadcast_buffers)
                model.broadcast_buffers = False
            yield
