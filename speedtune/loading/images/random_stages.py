"""torchvision's commonest random stages, with the same draws from far fewer calls into torch.

Each takes the stage, an RGB image and a generator, which is None for torch's global one. It gives
None, before any draw, for options that it leaves to torchvision.
"""

import functools
import logging
import math
import threading
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image, ImageOps

from speedtune.loading.images.planned import plain
from speedtune.loading.images.spot_checks import SpotCheck, by_library
from speedtune.loading.pipelines import V2

logger = logging.getLogger(__name__)

Generator = torch.Generator | None
_ATTEMPTS = 10  # To find a crop that fits.
_PROVING_USES = 8  # So many first results in a process are torchvision's own.
_FILTERS = {
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
}


class _Slots(threading.local):
    """To draw into."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.real = torch.empty(1, dtype=torch.float32, device="cpu")
            self.whole = torch.empty(1, dtype=torch.int64, device="cpu")


_slots = _Slots()


def _uniform(low: float, high: float, generator: Generator) -> torch.Tensor:
    return _slots.real.uniform_(low, high, generator=generator)


def _up_to(highest: int, generator: Generator) -> int:
    return int(_slots.whole.random_(0, highest + 1, generator=generator).item())


@functools.lru_cache(64)
def _as_float32(value: float) -> float:
    return torch.tensor(value, dtype=torch.float32, device="cpu").item()


@functools.lru_cache(64)
def _logarithms(values: tuple[float, ...]) -> list[float]:
    return torch.log(torch.tensor(values, device="cpu")).tolist()


def _is_v2(stage: Any) -> bool:
    return type(stage).__module__.startswith(V2)


def _is_pair(value: Any, *kinds: type) -> bool:
    is_two = type(value) in (tuple, list) and len(value) == 2
    return is_two and type(value[0]) in kinds and type(value[1]) in kinds


def _flip(stage: Any, image: Image.Image, generator: Generator) -> Image.Image | None:
    if type(stage.p) not in (int, float):
        return None
    is_flipped = _uniform(0, 1, generator).item() < _as_float32(stage.p)
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if is_flipped else image


def _random_box(stage: Any, width: int, height: int, generator: Generator) -> tuple[int, ...]:
    """Its left, top, width and height. After some attempts it is the largest in the middle."""
    bounds = stage._log_ratio.tolist() if _is_v2(stage) else _logarithms(tuple(stage.ratio))
    for _ in range(_ATTEMPTS):
        area = width * height * _uniform(stage.scale[0], stage.scale[1], generator).item()
        aspect = _uniform(bounds[0], bounds[1], generator).exp_().item()
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            top = _up_to(height - down, generator)
            return _up_to(width - across, generator), top, across, down
    across, down = width, height
    if width / height < min(stage.ratio):
        down = round(width / min(stage.ratio))
    elif width / height > max(stage.ratio):
        across = round(height * max(stage.ratio))
    return (width - across) // 2, (height - down) // 2, across, down


def _resized_crop(stage: Any, image: Image.Image, generator: Generator) -> Image.Image | None:
    resample = _FILTERS.get(getattr(stage.interpolation, "value", stage.interpolation))
    has_ranges = _is_pair(stage.scale, int, float) and _is_pair(stage.ratio, int, float)
    if resample is None or not (has_ranges and _is_pair(stage.size, int) and stage.antialias):
        return None
    left, top, width, height = _random_box(stage, image.width, image.height, generator)
    size = stage.size[1], stage.size[0]
    return image.crop((left, top, left + width, top + height)).resize(size, resample)


def _black_border(stage: Any) -> int | None:
    """Its width, if that is the padding on every side."""
    padding = stage.padding
    if padding is None:
        return 0
    if type(padding) is list and len(padding) == 4 and len(set(padding)) == 1:
        padding = padding[0]
    is_black = stage.padding_mode == "constant" and type(stage.fill) is int and not stage.fill
    return padding if is_black and type(padding) is int and padding > 0 else None


@functools.cache
def _padding_keeps_info() -> bool:
    """It does in newer versions of Pillow."""
    image = Image.new("RGB", (1, 1))
    image.info["comment"] = b""
    return bool(ImageOps.expand(image, 1).info)


def _crop(stage: Any, image: Image.Image, generator: Generator) -> Image.Image | None:
    border = _black_border(stage)
    if border is None or not _is_pair(stage.size, int):
        return None
    height, width = stage.size
    spare_rows, spare_columns = image.height + 2 * border - height, image.width + 2 * border - width
    if min(spare_rows, spare_columns, height, width) < 1:  # Versions differ in what they then draw.
        return None
    top = _up_to(spare_rows, generator) - border
    left = _up_to(spare_columns, generator) - border
    if not border:
        return image.crop((left, top, left + width, top + height))
    result = plain(image).crop((left, top, left + width, top + height))  # It is black outside.
    if not _padding_keeps_info():
        result.info = {}
    return result  # type: ignore[no-any-return]


Shortcut = Callable[[Any, Image.Image, Generator], Image.Image | None]
SHORTCUTS: dict[str, Shortcut] = {
    "RandomHorizontalFlip": _flip,
    "RandomResizedCrop": _resized_crop,
    "RandomCrop": _crop,
}
_checks: dict[type, SpotCheck] = {}


def _compared(shortcut: Shortcut, stage: Any, image: Image.Image, check: SpotCheck) -> Any:
    """torchvision makes the real draws, and the shortcut repeats them on a copy of the state."""
    generator = torch.Generator()
    generator.set_state(torch.get_rng_state())
    theirs = by_library(lambda: stage(image))
    ours = shortcut(stage, image, generator)
    if ours is None:
        return theirs
    has_same_draws = generator.get_state().equal(torch.get_rng_state())
    if has_same_draws and check.uses > _PROVING_USES:
        check.compare(ours, theirs)
    elif not (has_same_draws and ours == theirs):  # Another thread may be drawing too.
        logger.debug("%s runs as torchvision has it", type(stage).__name__)
        check.has_failed = True
    return theirs


def run_random_stage(shortcut: Shortcut, stage: Any, image: Image.Image) -> Any:
    kind = type(stage)
    check = _checks.get(kind) or _checks.setdefault(kind, SpotCheck(kind.__name__))
    if not check.is_trusted or torch.get_default_dtype() is not torch.float32:
        return stage(image)
    if check.is_due() or check.uses <= _PROVING_USES:
        return _compared(shortcut, stage, plain(image), check)
    result = shortcut(stage, image, None)
    return stage(image) if result is None else result
