"""Finds the parts of a loader whose position a checkpoint can hold."""

from collections.abc import Mapping
from typing import Any

import torch

from speedtune.state.reachable import Reachable


def has_state(thing: Any) -> bool:
    kind = type(thing)
    gives_data = hasattr(kind, "__iter__") and not issubclass(kind, torch.nn.Module)
    return gives_data and hasattr(kind, "state_dict")


def checkpointed_part(roots: Mapping[str, Any]) -> str | None:
    """The path of a stream or a sampler that has a `state_dict`."""
    return next((each.path for each in Reachable(roots).objects if has_state(each.thing)), None)
