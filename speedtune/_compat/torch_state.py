"""State that torch keeps out of its public interface."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from speedtune._compat.contracts import guarded

_STOCK_NAMES = frozenset(vars(torch.nn.Module()))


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


def own_attributes(thing: Any) -> dict[str, Any]:
    """An object's attributes, without the tables and hooks that every module has."""
    stock = _STOCK_NAMES if isinstance(thing, torch.nn.Module) else ()
    return {k: v for k, v in getattr(thing, "__dict__", {}).items() if k not in stock}


@guarded()
def is_weight_view(tensor: torch.Tensor) -> bool:
    """Whether it is a view of something trained. FSDP keeps stale ones, which raise at a touch."""
    return tensor.requires_grad and tensor._base is not None


def graphs_compiled() -> int:
    """By torch.compile so far. Asking doesn't import the compiler."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("stats", {}).get("unique_graphs", 0))


def release_pinned_cache() -> None:
    """The public call is recent."""
    older = getattr(torch._C, "_host_emptyCache", lambda: None)
    getattr(torch.accelerator, "empty_host_cache", older)()


def write_counter(tensor: torch.Tensor) -> Callable[[], int]:
    """It counts operations in place, except those on `.data` and in inference mode."""
    return int if tensor.is_inference() else partial(getattr, tensor, "_version")


def forget_unfinished_step(scaler: torch.amp.GradScaler) -> None:
    """For a step that was cut off before `update()`. A disabled scaler keeps no such state."""
    getattr(scaler, "_per_optimizer_states", {}).clear()


@guarded()
def process_group_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()
