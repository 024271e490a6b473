"""Runs torchvision's chains of transforms stage by stage, unless someone has customised them."""

import functools
import sys
import types
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from speedtune._compat.module_calls import CALLING_METHODS, is_customised
from speedtune.state.digests import is_image

Stage = Callable[..., Any]
_V1, _V2 = "torchvision.transforms", "torchvision.transforms.v2"
_STOCK_MODULES = (f"{_V1}.", "torch.nn.modules.")
_ANY_TENSOR = torch.empty(0, device="cpu")
_fuses = False
_stock_call: Any = None  # The method of Compose that `_call_fusing` has replaced.


def _class(module: str, name: str) -> Any:
    """None unless the program has imported it, which is slow."""
    return getattr(sys.modules.get(module), name, None)


def _is_unpatched(function: Any, *names: str) -> bool:
    """Whether torch or torchvision defined it, under one of `names`. A wrapper has other code."""
    if type(function) is not types.FunctionType or function.__code__.co_name not in names:
        return False
    return str(function.__globals__.get("__name__")).startswith(_STOCK_MODULES)


def _is_stock(transform: Any) -> bool:
    """Whether calling it runs only what its library wrote."""
    kind = type(transform)
    if not issubclass(kind, torch.nn.Module):
        return kind.__call__ is _call_fusing or _is_unpatched(kind.__call__, "__call__")
    methods = (getattr(kind, name) for name in CALLING_METHODS)
    names = (*CALLING_METHODS, "_wrapped_call_impl")
    return all(_is_unpatched(each, *names) for each in methods) and not is_customised(transform)


def stages_of(transform: Stage, arguments: int = 1) -> list[Stage]:
    """Calling these in turn is calling `transform`, with so many positional arguments."""
    kind = type(transform)
    is_chain = kind is _class(_V2, "Compose") or (kind is _class(_V1, "Compose") and arguments == 1)
    parts: Any = vars(transform)["transforms"] if is_chain else None
    if kind is torch.nn.Sequential and arguments == 1:
        parts = transform
    if parts is None or not _is_stock(transform):
        return [transform]
    stages = [stage for part in parts for stage in stages_of(part, arguments)]
    return stages if stages and arguments else [transform]


def _normalised(image: Any, mean: Any, std: Any) -> torch.Tensor:
    """One channel at a time, which stays in the processor's cache, and with no copy in between."""
    result = np.empty((3, image.height, image.width), np.float32)
    for plane, band, centre, spread in zip(result, "RGB", mean, std, strict=True):
        plane.reshape(-1)[:] = np.frombuffer(image.tobytes("raw", band), np.uint8)
        plane /= np.float32(255)
        plane -= np.float32(centre)
        plane /= np.float32(spread)
    return torch.from_numpy(result)


@functools.lru_cache(8)
def _has_same_bits(mean: Any, std: Any) -> bool:
    """As torchvision gives, for every value that a pixel can have."""
    from PIL import Image
    from torchvision.transforms import functional

    ramp = Image.frombytes("L", (256, 1), bytes(range(256))).convert("RGB")
    stock = functional.normalize(functional.to_tensor(ramp), mean, std)
    return bool(stock.numpy().tobytes() == _normalised(ramp, mean, std).numpy().tobytes())


def _are_operations_stock() -> bool:
    functional = _class(f"{_V1}.transforms", "F")
    return (
        _is_unpatched(functional.to_tensor, "to_tensor")
        and _is_unpatched(functional.normalize, "normalize")
        and _is_unpatched(functional.F_t.normalize, "normalize")
        and torch.get_default_dtype() is torch.float32
        and not torch.overrides.has_torch_function((_ANY_TENSOR,))  # As under a default device.
    )


def _is_row(values: Any) -> bool:
    """Whether it holds plain numbers. Another shape would broadcast in another way."""
    if type(values) in (torch.Tensor, np.ndarray):
        return values.ndim == 1 and not getattr(values, "requires_grad", False)
    return type(values) in (list, tuple) and all(isinstance(each, int | float) for each in values)


def _fused(image: Any, to_tensor: Any, normalize: Any) -> torch.Tensor | None:
    """`ToTensor` and then `Normalize`, if they and this image allow it."""
    is_usual = is_image(image) and image.mode == "RGB" and min(image.size) > 1
    is_stock = _is_stock(to_tensor) and _is_stock(normalize) and _are_operations_stock()
    if is_usual and is_stock and _is_row(normalize.mean) and _is_row(normalize.std):
        with suppress(TypeError, ValueError, RuntimeError):  # torchvision does it, or says why not.
            mean, std = (tuple(map(float, each)) for each in (normalize.mean, normalize.std))
            if _has_same_bits(mean, std):
                return _normalised(image, mean, std)
    return None


def run_stages(stages: Sequence[Stage], value: Any) -> Any:
    at, pair = 0, (_class(_V1, "ToTensor"), _class(_V1, "Normalize")) if _fuses else None
    while at < len(stages):
        is_pair = tuple(map(type, stages[at : at + 2])) == pair
        if is_pair and (done := _fused(value, *stages[at : at + 2])) is not None:
            value, at = done, at + 2
        else:
            value, at = stages[at](value), at + 1
    return value


def _call_fusing(self: Any, img: Any) -> Any:
    return run_stages(list(self.transforms), img)


def before_fusing(attribute: object) -> object:
    """What a library's attribute was, if `fuse_normalising` has replaced it."""
    return _stock_call if attribute is _call_fusing else attribute


def fuse_normalising(on: bool = True) -> None:
    """For all of this process, which is a worker."""
    global _fuses, _stock_call
    compose = _class(_V1, "Compose")
    if on and compose and _is_unpatched(compose.__call__, "__call__"):
        _stock_call, compose.__call__ = compose.__call__, _call_fusing
    _fuses = on and bool(compose) and compose.__call__ is _call_fusing
