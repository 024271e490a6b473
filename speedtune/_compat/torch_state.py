"""State that torch keeps out of its public interface."""

from typing import Any

import torch

from speedtune._compat.contracts import guarded


@guarded()
def buffer_table(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own dict of buffers, with those that are None."""
    return module._buffers


def forget_unfinished_step(scaler: torch.amp.GradScaler) -> None:
    """For a step that was cut off before `update()`. A disabled scaler keeps no such state."""
    getattr(scaler, "_per_optimizer_states", {}).clear()


@guarded()
def process_group_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()
