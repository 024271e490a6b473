"""Host copies of tensors, which are written back in place."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from speedtune.errors import UsageError


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)


def _nbytes(tensor: torch.Tensor) -> int:
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor  # This rank's shard.
    return 0 if tensor.layout != torch.strided else tensor.numel() * tensor.element_size()


def _has_values(tensor: torch.Tensor) -> bool:
    """FSDP frees the memory of some that it keeps."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    is_freed = is_plain and tensor.numel() and not tensor.untyped_storage().nbytes()
    return not (tensor.is_meta or is_freed)


def _write(tensor: torch.Tensor, value: torch.Tensor) -> None:
    with torch.inference_mode() if tensor.is_inference() else torch.no_grad():
        if tensor.shape != value.shape:  # Quantisation observers resize their buffers.
            tensor.resize_(value.shape)
        if tensor.layout != torch.strided:
            tensor.copy_(value)
        # The step can't have written an expanded view, or a file that is mapped read-only.
        elif tensor.is_contiguous() or 0 not in tensor.stride():
            is_plain = tensor.is_cpu and type(tensor) is torch.Tensor
            if not (is_plain and _same_bytes(tensor, value)):
                tensor.data.copy_(value)


def _same_bytes(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.is_quantized or one.is_conj() or one.dtype != other.dtype or not one.numel():
        return False
    flat = (each.detach().contiguous().as_strided([each.numel()], [1]) for each in (one, other))
    return torch.equal(*(each.view(torch.uint8) for each in flat))


def _undo_for(tensor: torch.Tensor) -> Callable[[], None]:
    grad = tensor.grad if tensor.is_leaf else None
    value = _on_host(tensor)
    grad_value = None if grad is None else _on_host(grad)

    def undo() -> None:
        _write(tensor, value)
        if grad is not None and grad_value is not None:
            _write(grad, grad_value)
        if tensor.is_leaf:
            tensor.grad = grad

    return undo


def _identity(tensor: torch.Tensor) -> Any:
    """The same for a tensor and its `detach()`."""
    has_address = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    if has_address and tensor.layout == torch.strided and tensor.data_ptr():
        return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    return id(tensor)


class SavedTensors:
    """Tensors are added first and copied later, so that their size can be checked in between."""

    def __init__(self) -> None:
        self.nbytes = 0
        self.undos: list[Callable[[], object]] = []
        self._added: dict[int, torch.Tensor] = {}
        self._memory: set[Any] = set()

    def add(self, tensor: torch.Tensor) -> None:
        if torch.nn.parameter.is_lazy(tensor):
            raise UsageError("restore holds a lazy module. Run one forward pass before tuning.")
        if id(tensor) not in self._added and _has_values(tensor):
            self._added[id(tensor)] = tensor
            self._memory.add(_identity(tensor))
            self.nbytes += _nbytes(tensor) * (1 + (tensor.is_leaf and tensor.grad is not None))

    def copy(self) -> None:
        self.undos += map(_undo_for, list(self._added.values())[len(self.undos) :])

    def keep(self, state: Any) -> Callable[[], Any]:
        """Saves what a `state_dict()` gave. The result builds it anew, since loading may keep it.

        A tensor that is written back in place stands for itself. Others come back on their device.
        """
        if isinstance(state, torch.Tensor):
            if _identity(state) in self._memory:
                return lambda: state
            value = _on_host(state)
            device = state.device
            self.nbytes += _nbytes(value)
            return lambda: value.to(device, copy=True)
        if isinstance(state, dict):
            parts = {key: self.keep(part) for key, part in state.items()}
            empty = copy.copy(state)
            empty.clear()
            return lambda: _filled(empty, {key: part() for key, part in parts.items()})
        if type(state) in (list, tuple):
            kind = type(state)
            items = [self.keep(part) for part in state]
            return lambda: kind(item() for item in items)
        kept = copy.deepcopy(state)
        return lambda: copy.deepcopy(kept)


def _filled(empty: dict[Any, Any], contents: dict[Any, Any]) -> dict[Any, Any]:
    """Keeps the class and the attributes of `empty`, such as a state dict's `_metadata`."""
    filled = copy.copy(empty)
    for key, value in contents.items():
        filled[key] = value
    return filled
