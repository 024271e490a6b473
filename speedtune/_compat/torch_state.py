"""State that torch keeps out of its public interface."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from speedtune._compat.contracts import guarded


@guarded()
def buffer_table(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own dict of buffers, with those that are None."""
    return module._buffers


@guarded()
def _module_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    return [module._parameters, module._buffers, module._modules]


def attribute_tables(thing: Any) -> list[dict[str, Any]]:
    """Where a module keeps the attributes that are not in its `__dict__`."""
    return _module_tables(thing) if issubclass(type(thing), torch.nn.Module) else []


def write_counter(tensor: torch.Tensor) -> Callable[[], int]:
    """It counts operations in place, except those on `.data` and in inference mode."""
    return int if tensor.is_inference() else partial(getattr, tensor, "_version")


def forget_unfinished_step(scaler: torch.amp.GradScaler) -> None:
    """For a step that was cut off before `update()`. A disabled scaler keeps no such state."""
    getattr(scaler, "_per_optimizer_states", {}).clear()


@guarded()
def process_group_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()
