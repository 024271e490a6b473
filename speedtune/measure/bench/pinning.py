"""What pinning would do to a batch. Nothing here pins, so a forked child can ask."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from speedtune._compat.dataloader import pin_batch
from speedtune.common.nested import leaves, parts_of
from speedtune.common.patching import replaced

logger = logging.getLogger(__name__)


def unpinned_kind(batch: Any) -> str | None:
    """The class of a container in `batch` whose tensors pinning would skip."""
    if hasattr(batch, "pin_memory"):
        return None
    if isinstance(batch, Mapping | list | tuple):
        parts = batch.values() if isinstance(batch, Mapping) else batch
        return next(filter(None, map(unpinned_kind, parts)), None)
    has_tensors = any(isinstance(leaf, torch.Tensor) for leaf in leaves(batch))
    return type(batch).__name__ if has_tensors else None


def _kinds_in(value: Any, depth: int = 8) -> list[type]:
    parts = (parts_of(value) or ()) if depth else ()
    return [type(value), *(kind for part in parts for kind in _kinds_in(part, depth - 1))]


def how_pinning_shows(batch: Any) -> str | None:
    """How the training could tell a pinned batch from this one. It continues "pinning ..."."""
    kinds, watchable = _kinds_in(batch), set(map(id, leaves(batch)))
    pinned: list[torch.Tensor] = []

    def note(tensor: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        pinned.append(tensor)
        return tensor

    try:
        with replaced(torch.Tensor, "pin_memory", note):
            kinds_after = _kinds_in(pin_batch(batch))
    except Exception as error:  # The probe reports it, if real pinning fails too.
        logger.debug("A batch can't be pinned: %r", error)
        return None
    for before, after in zip(kinds, kinds_after, strict=False):
        if before is not after:  # As a tuple and a list are in torch 2.6.
            return f"turns a batch's {before.__name__} into a {after.__name__}"
    if not watchable.issuperset(map(id, pinned)):
        return f"reaches tensors in {kinds[0].__name__} that can't be watched for writes"
    dense = (each for each in pinned if each.layout is torch.strided and each.numel())
    addresses = [each.untyped_storage().data_ptr() for each in dense]
    if len(set(addresses)) < len(addresses):
        return "separates tensors of a batch that share their memory"
    return None
