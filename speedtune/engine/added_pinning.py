"""Keeps pinning that a script did not ask for from changing what reaches its device.

`tensor.to(device, non_blocking=True)` has read ordinary memory by the time that it returns, but it
reads pinned memory later. So a script that never pinned may write to a tensor after copying it, as
when it masks its labels, and with pinned memory the device would get the written values.
"""

from dataclasses import dataclass
from typing import Any

import torch

from speedtune._compat.torch_state import write_counter
from speedtune.common.nested import leaves

# These show what the loop does with a batch, and so they are handed over in ordinary memory.
_TRIAL_BATCHES = 2


@dataclass(frozen=True, kw_only=True)
class _Handed:
    """A tensor that the script has been given."""

    position: int  # Among the tensors of its batch.
    tensor: torch.Tensor
    writes: int
    original: torch.Tensor | None  # In a trial. It also shows writes that torch does not count.

    @property
    def was_written(self) -> bool:
        if write_counter(self.tensor)() != self.writes:
            return True
        if self.original is None:
            return False
        try:
            return not torch.equal(_as_bytes(self.tensor), _as_bytes(self.original))
        except RuntimeError:  # The script has moved it, or its dtype has no plain bytes.
            return True


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """These are equal where the values are NaN too."""
    return tensor.detach().reshape(-1).view(torch.uint8)


def _unpin(tensor: torch.Tensor) -> torch.Tensor:
    """Moves it to ordinary memory, and gives what it was."""
    pinned = tensor.data
    tensor.data = pinned.clone()
    return pinned


class AddedPinning:
    """For one loader. Tensors that the loop is seen to write to are no longer given pinned."""

    def __init__(self) -> None:
        self._batches = 0
        self._written: set[int] = set()  # Positions.
        self._handed: list[_Handed] = []

    def look_for_writes(self) -> None:
        """When the script asks for another batch."""
        handed, self._handed = self._handed, []
        self._written.update(each.position for each in handed if each.was_written)

    def hand_over(self, batch: Any) -> None:
        is_trial = self._batches < _TRIAL_BATCHES
        tensors = (leaf for leaf in leaves(batch) if isinstance(leaf, torch.Tensor))
        for position, tensor in enumerate(tensors):
            if tensor.layout is not torch.strided or tensor.is_nested or not tensor.is_pinned():
                continue
            original = _unpin(tensor) if is_trial or position in self._written else None
            if position not in self._written:
                writes = write_counter(tensor)()
                self._handed.append(
                    _Handed(position=position, tensor=tensor, writes=writes, original=original)
                )
        self._batches += bool(self._handed)
