"""Compares each kernel with the installed Pillow, once for a machine.

Versions and builds of Pillow differ in their formulas, and compilers in how they round.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from PIL import Image

from speedtune.loading.images import operations, resizing

Calls = Iterator[tuple[Any, ...]]  # The arguments of each.


def _noise(width: int, height: int) -> Image.Image:
    values = np.random.default_rng(width * height).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(values)


def _resizes() -> Calls:
    """They have every number of taps, and lie on both sides of where Pillow changes its order."""
    lengths = (31, 40, 41, 53, 66, 67, 68, 80, 121, 333)
    for old_size in itertools.product(lengths, repeat=2):
        image = _noise(*old_size)
        for size, resample in itertools.product(((40, 39), (57, 23)), resizing.REACHES):
            yield image, size, resample


def _blends() -> Calls:
    """Every pair of values. Tenths give many results that lie next to a whole number."""
    ramp = Image.linear_gradient("L").convert("RGB")
    turned = ramp.transpose(Image.Transpose.TRANSPOSE)
    for tenths in range(-5, 26):
        yield ramp, turned, tenths / 10


def _conversions() -> Calls:
    """Every colour."""
    ramp = Image.linear_gradient("L")
    turned = ramp.transpose(Image.Transpose.TRANSPOSE)
    yield ramp, "RGB"
    for value in range(256):
        bands = ramp, turned, Image.new("L", ramp.size, value)
        yield Image.merge("RGB", bands), "L"
        yield Image.merge("RGB", bands), "HSV"
        yield Image.merge("HSV", bands), "RGB"


def _warps() -> Calls:
    image = _noise(97, 64)
    for tenths, resample in itertools.product(range(-9, 10), Image.Resampling):
        if resample in (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC):
            amount = tenths / 10
            cos, sin = math.cos(amount), math.sin(amount)
            for matrix in ((1, amount, 0, 0, 1, amount), (cos, sin, -9.5, -sin, cos, 3)):
                yield image, (90, 70), Image.Transform.AFFINE, matrix, resample


_CALLS: dict[Callable[..., Any], Callable[[], Calls]] = {
    operations.resize: _resizes,
    operations.blend: _blends,
    operations.convert: _conversions,
    operations.transform: _warps,
}


def prove_all() -> list[str]:
    """The names of the operations that have passed."""
    passed = []
    for ours, owner in operations.OPERATIONS.items():
        pillows = getattr(owner, ours.__name__)
        if all(ours(*given) == pillows(*given) for given in _CALLS[ours]()):
            passed.append(ours.__name__)
    return passed
