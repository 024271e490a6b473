"""Runs torchvision's chains of transforms stage by stage."""

import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from speedtune.state.digests import is_image

Stage = Callable[..., Any]
_V1, _V2 = "torchvision.transforms", "torchvision.transforms.v2"
_fuses = False


def _class(module: str, name: str) -> Any:
    """None unless the program has imported it, which is slow."""
    return getattr(sys.modules.get(module), name, None)


def stages_of(transform: Stage, arguments: int = 1) -> list[Stage]:
    """Calling these in turn is calling `transform`, with so many positional arguments."""
    kind = type(transform)
    is_chain = kind is _class(_V2, "Compose") or (kind is _class(_V1, "Compose") and arguments == 1)
    parts: Any = vars(transform)["transforms"] if is_chain else None
    if kind is torch.nn.Sequential and arguments == 1:
        parts = transform
    stages = [stage for part in parts or () for stage in stages_of(part, arguments)]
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


def _fused(image: Any, normalize: Any) -> torch.Tensor | None:
    """`ToTensor` and then `Normalize`, if this image allows it."""
    is_usual = is_image(image) and image.mode == "RGB"
    if is_usual and min(image.size) > 1 and torch.get_default_dtype() is torch.float32:
        with suppress(TypeError, ValueError, RuntimeError):  # torchvision does it, or says why not.
            mean, std = (tuple(map(float, each)) for each in (normalize.mean, normalize.std))
            if _has_same_bits(mean, std):
                return _normalised(image, mean, std)
    return None


def run_stages(stages: Sequence[Stage], value: Any) -> Any:
    at, pair = 0, (_class(_V1, "ToTensor"), _class(_V1, "Normalize")) if _fuses else None
    while at < len(stages):
        is_pair = tuple(map(type, stages[at : at + 2])) == pair
        if is_pair and (done := _fused(value, stages[at + 1])) is not None:
            value, at = done, at + 2
        else:
            value, at = stages[at](value), at + 1
    return value


def fuse_normalising() -> None:
    """For the rest of this process, which is a worker."""
    global _fuses
    compose = _class(_V1, "Compose")
    if compose and compose.__call__.__module__.startswith(_V1):  # Unless someone has patched it.
        _fuses = True
        compose.__call__ = lambda self, img: run_stages(list(self.transforms), img)
