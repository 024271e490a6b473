"""Dynamic padding: each batch is as long as its longest sample."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from speedtune.common import parsers
from speedtune.common.nested import is_number_list
from speedtune.errors import UsageError


@dataclass(frozen=True)
class PadCollate:
    """A collate function that pads tensors, arrays and lists of numbers, in tuples and dicts too.

    Args:
        value: what to pad with; or that by dict key or tuple position, 0 for those not named.
            None for a key stacks that field as it is. A single value leaves out keys that end
            in "mask", which get 0.
        mask: adds a boolean mask of the first padded field, True on real elements. A dict gets it
            under this name ("mask" for True); other samples get it as a last item.
        multiple: rounds each padded length up to a multiple of this.
        dim: the dimension of a sample that varies.
    """

    value: float | Mapping[Any, float | None] = 0
    _: KW_ONLY
    mask: bool | str = False
    multiple: int = 1
    dim: int = 0

    def __post_init__(self) -> None:
        parsers.whole(1)("multiple", self.multiple)
        if isinstance(self.value, list | tuple):
            raise UsageError("Pass an instance, as in collate_fn=PadCollate(), and a number to it.")

    def __call__(self, samples: Sequence[Any]) -> Any:
        masks: list[torch.Tensor] = []
        fill = 0 if isinstance(self.value, Mapping) else self.value
        batch = self._collate(list(samples), fill, masks)
        if not self.mask:
            return batch
        if not masks:
            raise UsageError("There is no sequence in these samples to mask. Pass mask=False.")
        if isinstance(batch, dict):
            return {**batch, "mask" if self.mask is True else self.mask: masks[0]}
        return (batch, masks[0]) if isinstance(batch, torch.Tensor) else (*batch, masks[0])

    def _collate(self, items: list[Any], fill: float | None, masks: list[torch.Tensor]) -> Any:
        def field(key: Any) -> Any:
            own = self.value.get(key, fill) if isinstance(self.value, Mapping) else fill
            if not isinstance(self.value, Mapping) and str(key).endswith("mask"):
                own = 0  # Not the pad token's id, which would mark padding as real.
            return self._collate([item[key] for item in items], own, masks)

        first = items[0]
        if isinstance(first, Mapping):
            return {key: field(key) for key in first}
        if all(map(is_number_list, items)) or (
            isinstance(first, torch.Tensor | np.ndarray) and first.ndim
        ):
            tensors = [torch.as_tensor(item) for item in items]
            return torch.stack(tensors) if fill is None else self._pad(tensors, fill, masks)
        if isinstance(first, list) and any(
            len(item) != len(first) or all(isinstance(part, str) for part in item) for item in items
        ):
            return items  # Words and other ragged lists of objects can't become a tensor.
        if isinstance(first, tuple | list):
            columns = [field(position) for position in range(len(first))]
            return type(first)(*columns) if hasattr(first, "_fields") else tuple(columns)
        return items if first is None else default_collate(items)

    def _pad(self, tensors: list[torch.Tensor], fill: float, masks: list[torch.Tensor]) -> Any:
        lengths = [tensor.shape[self.dim] for tensor in tensors]
        longest = tensors[lengths.index(max(lengths))]
        shape = list(longest.shape)
        shape[self.dim] = width = -(-max(lengths) // self.multiple) * self.multiple
        dtype = longest.dtype
        for other in {tensor.dtype for tensor in tensors if tensor.numel()}:
            dtype = torch.promote_types(dtype, other)
        batch = longest.new_full([len(tensors), *shape], fill, dtype=dtype)
        for row, tensor, length in zip(batch, tensors, lengths, strict=True):
            place = row.narrow(self.dim, 0, length)
            if length and place.shape != tensor.shape:
                raise UsageError(
                    f"Samples of shapes {tuple(longest.shape)} and {tuple(tensor.shape)} differ "
                    f"outside dimension {self.dim}. Pass the dimension that varies as dim."
                )
            if length:
                place.copy_(tensor)
        if self.mask and not masks:
            masks.append(torch.arange(width) < torch.tensor(lengths)[:, None])
        return batch
