"""The kernel of `Image.transform` with an affine matrix."""

from typing import Any

import numpy as np

from speedtune.loading.images.native.declaring import (
    DOUBLES,
    PIXELS,
    SIZE,
    Pointer,
    as_byte,
    inlined,
    kernel,
)

_BILINEAR = 2  # Pillow's number for it. Any other stands for bicubic.


@inlined
def _clamped(index: Any, size: int) -> Any:
    return 0 if index < 0 else size - 1 if index >= size else index


@inlined
def _band(source: Pointer, row: int, column: int, shift: int) -> Any:
    return np.int32(np.int64(source[row + column]) >> shift & 255)


@inlined
def _linear(source: Pointer, row: int, columns: Any, shift: int, part: float) -> Any:
    left = _band(source, row, columns[1], shift)
    return left + np.int32(_band(source, row, columns[2], shift) - left) * part


@inlined
def _bilinear(source: Pointer, rows: Any, columns: Any, shift: int, dx: float, dy: float) -> Any:
    upper = _linear(source, rows[1], columns, shift, dx)
    return as_byte(upper + (_linear(source, rows[2], columns, shift, dx) - upper) * dy)


@inlined
def _spline(first: Any, second: Any, third: Any, fourth: Any, part: float) -> Any:
    slope = -first + third
    bend = 2 * (first - second) + third - fourth
    twist = -first + second - third + fourth
    return second + part * (slope + part * (bend + part * twist))


@inlined
def _cubic(source: Pointer, row: int, columns: Any, shift: int, part: float) -> Any:
    return _spline(
        _band(source, row, columns[0], shift),
        _band(source, row, columns[1], shift),
        _band(source, row, columns[2], shift),
        _band(source, row, columns[3], shift),
        part,
    )


@inlined
def _bicubic(source: Pointer, rows: Any, columns: Any, shift: int, dx: float, dy: float) -> Any:
    value = _spline(
        _cubic(source, rows[0], columns, shift, dx),
        _cubic(source, rows[1], columns, shift, dx),
        _cubic(source, rows[2], columns, shift, dx),
        _cubic(source, rows[3], columns, shift, dx),
        dy,
    )
    return as_byte(value)


@inlined
def _neighbours(place: float, size: int, step: int) -> tuple[Any, float]:
    """The offsets of the four lines around a place, and how far it is from the second."""
    nearest = np.floor(place - 0.5)
    line = np.int64(nearest)
    offsets = (
        _clamped(line - 1, size) * step,
        _clamped(line, size) * step,
        _clamped(line + 1, size) * step,
        _clamped(line + 2, size) * step,
    )
    return offsets, place - 0.5 - nearest


@kernel(PIXELS, SIZE, SIZE, DOUBLES, SIZE, PIXELS, SIZE, SIZE)
def warp(
    source: Pointer, width: int, height: int, matrix: Pointer, resample: int,
    target: Pointer, new_width: int, new_height: int,
) -> None:  # fmt: skip
    """A pixel that comes from outside the source stays as it is."""
    for y in range(new_height):
        for x in range(new_width):
            across = matrix[0] * (x + 0.5) + matrix[1] * (y + 0.5) + matrix[2]
            down = matrix[3] * (x + 0.5) + matrix[4] * (y + 0.5) + matrix[5]
            if 0.0 <= across < width and 0.0 <= down < height:
                columns, dx = _neighbours(across, width, 1)
                rows, dy = _neighbours(down, height, width)
                pixel = 255 << 24
                for shift in range(0, 24, 8):
                    if resample == _BILINEAR:
                        pixel |= _bilinear(source, rows, columns, shift, dx, dy) << shift
                    else:
                        pixel |= _bicubic(source, rows, columns, shift, dx, dy) << shift
                target[y * new_width + x] = pixel
