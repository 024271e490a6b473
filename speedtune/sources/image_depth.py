"""Brings images of more than 8 bits to 8, on one scale for all. Pillow alone would clip them."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

Range = tuple[float, float]
_BITS_PER_SAMPLE, _SAMPLE_FORMAT = 258, 339  # TIFF tags.
_NEEDS_16_BITS = 2**14  # Sensors of 10, 12 and 14 bits write 16-bit files too.
_NEEDS_8_BITS = 2**6  # Fractions below this may be radiance or depth, on a scale of their own.
_OVERSHOOT = 0.01  # Resampling leaves floats a little outside 0 to 1.


class UnknownRange(Exception):
    """Why an image's black and white can't be told, and what to do."""


def _is_cut(file: Any) -> bool:
    """Whether it has 16-bit channels, of which Pillow keeps the upper 8. Ask before it loads."""
    return file.mode in ("RGB", "RGBA", "CMYK") and bool(re.search(r";16[BLN]", str(file.tile)))


def _bits(file: Any) -> int | None:
    """How many bits its values have, if they are unsigned integers of 9 to 16 bits."""
    if _is_cut(file):
        return 16
    if file.mode.startswith("I;16"):
        return int(getattr(file, "tag_v2", {}).get(_BITS_PER_SAMPLE, (16,))[0])
    return 16 if file.mode == "I" and file.format in ("PNG", "PPM") else None


def _values(file: Any) -> Any:
    if _is_cut(file):
        return np.asarray(file.convert("RGB")) * np.uint16(257)
    values = np.asarray(file)
    is_unsigned = getattr(file, "tag_v2", {}).get(_SAMPLE_FORMAT, (1,))[0] == 1
    return values.view(np.uint32) if file.mode == "I" and is_unsigned else values


def fills_16_bits(file: Any) -> bool:
    return _bits(file) == 16 and bool(_values(file).max() >= _NEEDS_16_BITS)


def _holds_8_bits(values: Any, mode: str) -> bool:
    """Whether a file of floats or wide integers holds an ordinary image, from 0 to 255."""
    least, most = values.min(), values.max()
    if least < 0 or most > 255 or (mode == "F" and most <= 1 + _OVERSHOOT):
        return False
    return bool(most >= _NEEDS_8_BITS or (values % 1 == 0).all())


def to_rgb(file: Any, given: Range | None, others_fill_16_bits: Callable[[], bool]) -> Image.Image:
    """It never stretches an image to its own darkest and brightest values."""
    bits, cut = _bits(file), _is_cut(file)
    if not bits and file.mode not in ("I", "F"):
        image: Image.Image = file.convert("RGB")
        return image
    values = _values(file)
    least, most = values.min(), values.max()
    if np.isnan(most):
        raise UnknownRange("some of its values are NaN. Replace them, or remove the image.")
    black, white = given or (0, 2**bits - 1 if bits else 1)
    if given:
        if cut and white - black < _NEEDS_16_BITS:
            raise UnknownRange(
                "Pillow reads only the upper 8 bits of 16-bit colour, which leaves too few shades "
                "in this pixel_range. Convert the images to 8 bits."
            )
    elif bits:
        if bits == 16 and 0 < most < _NEEDS_16_BITS and not others_fill_16_bits():
            cause = f"it has 16 bits but only reaches {most}, and the others checked are dark too"
            raise _ask(f"{cause}, so they may hold 10, 12 or 14 bits", "0, 4095")
    elif _holds_8_bits(values, file.mode):
        white = 255
    elif file.mode == "I":
        raise _ask(f"it holds signed or 32-bit integers, here from {least} to {most}", "0, 65535")
    elif least < -_OVERSHOOT or most > 1 + _OVERSHOOT:
        raise _ask(
            f"it holds floats from {least:g} to {most:g}, which fit no usual range", "0, 255"
        )
    scaled = (values.astype(np.float64) - black) * (255 / (white - black))
    return Image.fromarray(scaled.clip(0, 255).round().astype(np.uint8)).convert("RGB")


def _ask(cause: str, example: str) -> UnknownRange:
    return UnknownRange(
        f"{cause}. Give the values of black and white, as in "
        f"speedtune.ImageFolder(root, pixel_range=({example})), or convert the images to 8 bits."
    )
