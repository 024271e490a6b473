"""Where a Pillow image keeps its pixels, found through its Arrow interface."""

import ctypes
from typing import Any, NamedTuple

from PIL import Image

PIXEL_BYTES = 4
core: Any = vars(Image)["core"]  # The part of Pillow that is written in C.


class _ArrowArray(ctypes.Structure):
    """The first fields of the Arrow C data interface's array."""


_ArrowArray._fields_ = [
    *((name, ctypes.c_int64) for name in ("length", "nulls", "offset", "n_buffers", "n_children")),
    ("buffers", ctypes.POINTER(ctypes.c_void_p)),
    ("children", ctypes.POINTER(ctypes.POINTER(_ArrowArray))),
]
_array_in = ctypes.PYFUNCTYPE(ctypes.POINTER(_ArrowArray), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Pixels(NamedTuple):
    """Rows of pixels with four bytes each."""

    address: int
    stride: int  # From one row to the next, in pixels.
    owner: Any  # It keeps the memory alive.

    def at(self, x: int, y: int) -> int:
        return self.address + PIXEL_BYTES * (y * self.stride + x)


def is_pillows_own(image: Any) -> bool:
    """A subclass may do anything."""
    return isinstance(image, Image.Image) and type(image).__module__.startswith("PIL.")


def is_rgb(image: Any) -> bool:
    return is_pillows_own(image) and image.mode == "RGB"


def pixels_of(image: Image.Image) -> Pixels | None:
    """For an image with several bands, which it loads.

    None if they are not in one piece: Pillow splits an image of over 16 MB, and one that is
    read-only lies in someone else's memory.
    """
    image.load()
    if image.readonly or 0 in image.size or core.get_alignment() != 1:
        return None
    memory: Any = image.im
    try:
        capsule = memory.__arrow_c_array__()
    except (AttributeError, ValueError):  # Pillow has had this interface since 11.2.
        return None
    values = _array_in(capsule, b"arrow_array")[0].children[0][0]
    if memory.size != image.size or values.length != PIXEL_BYTES * image.width * image.height:
        return None
    return Pixels(values.buffers[1], image.width, memory)


def blank_like(image: Image.Image, size: tuple[int, int], mode: str = "RGB") -> Image.Image:
    """What Pillow's own operations start from: it has the `info` of `image`, and no pixels yet."""
    return image._new(core.new(mode, size))
