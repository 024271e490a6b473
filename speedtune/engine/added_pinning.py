"""Keeps pinning that a script did not ask for from changing what reaches its device.

`tensor.to(device, non_blocking=True)` has read ordinary memory by the time that it returns, but it
reads pinned memory later. So a script that never pinned may write to a tensor after copying it, as
when it masks its labels, and with pinned memory the device would get the written values.
"""

import collections
from dataclasses import dataclass
from typing import Any

import torch

from speedtune._compat.torch_state import write_counter
from speedtune.common.nested import leaves

# A loop, or its trainer, may fetch a few batches before it uses the first. So this many are given
# in ordinary memory, to see what it does with them, and each is watched for this many more.
_TRIAL_BATCHES = 4


@dataclass(frozen=True)
class _Counted:
    """Sees the writes that torch counts, and keeps no memory alive."""

    stand_in: torch.Tensor
    writes: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Counted":
        with torch.inference_mode(False):
            stand_in = tensor.detach()  # The two have one count.
            stand_in.data = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return cls(stand_in, write_counter(stand_in)())

    def was_written(self) -> bool:
        return write_counter(self.stand_in)() != self.writes


@dataclass(frozen=True)
class _Compared:
    """Sees any write, also one through NumPy or in inference mode."""

    tensor: torch.Tensor
    original: torch.Tensor

    def was_written(self) -> bool:
        try:
            return not torch.equal(_as_bytes(self.tensor), _as_bytes(self.original))
        except RuntimeError:  # The script has moved it, or its dtype has no plain bytes.
            return True


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """These are equal where the values are NaN too."""
    return tensor.detach().reshape(-1).view(torch.uint8)


def _unpin(tensor: torch.Tensor) -> torch.Tensor:
    """Moves it to ordinary memory, and gives what it was."""
    with torch.inference_mode(tensor.is_inference()):
        pinned = tensor.data
        tensor.data = pinned.clone()
    return pinned


_Watches = list[tuple[int, _Counted | _Compared]]  # Each with its tensor's position in the batch.


class AddedPinning:
    """For one loader. Tensors that the loop is seen to write to are no longer given pinned."""

    def __init__(self) -> None:
        self._trials_left = _TRIAL_BATCHES
        self._written: set[int] = set()  # Positions.
        self._latest = collections.deque[_Watches](maxlen=_TRIAL_BATCHES)

    def begin_epoch(self) -> None:
        """A peek at a batch or two says nothing about the training loop."""
        if self._trials_left:
            self._trials_left = _TRIAL_BATCHES

    def look_for_writes(self) -> None:
        """When the script asks for another batch."""
        for watches in self._latest:
            self._written.update(position for position, watch in watches if watch.was_written())

    def hand_over(self, batch: Any) -> None:
        watches: _Watches = []
        tensors = (leaf for leaf in leaves(batch) if isinstance(leaf, torch.Tensor))
        for position, tensor in enumerate(tensors):
            if tensor.layout is not torch.strided or tensor.is_nested or not tensor.is_pinned():
                continue
            if position in self._written:
                _unpin(tensor)
                continue
            if self._trials_left:
                watches.append((position, _Compared(tensor, original=_unpin(tensor))))
            if not tensor.is_inference():
                watches.append((position, _Counted.of(tensor)))
        self._latest.append(watches)
        if watches and self._trials_left:
            self._trials_left -= 1
