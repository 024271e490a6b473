"""The kernel of `Image.transform` with an affine matrix."""

from typing import Any

import numpy as np

from speedtune.loading.images.native.declaring import (
    DOUBLES,
    PIXELS,
    SIZE,
    Pointer,
    as_byte,
    as_pixel,
    inlined,
    kernel,
)


@inlined
def _clamped(index: Any, size: int) -> Any:
    return 0 if index < 0 else size - 1 if index >= size else index


@inlined
def _gather(
    source: Pointer, width: int, height: int, matrix: Pointer, y: int, target: Pointer, count: int,
    side: int, around: Pointer, parts: Pointer,
) -> None:  # fmt: skip
    """For each pixel of a new row: the square of old ones around it, and where in that it lies."""
    for x in range(count):
        across = matrix[0] * (x + 0.5) + matrix[1] * (y + 0.5) + matrix[2]
        down = matrix[3] * (x + 0.5) + matrix[4] * (y + 0.5) + matrix[5]
        if 0.0 <= across < width and 0.0 <= down < height:
            column, row = np.floor(across - 0.5), np.floor(down - 0.5)
            parts[x], parts[count + x] = across - 0.5 - column, down - 0.5 - row
            left, top = np.int64(column) + 1 - side // 2, np.int64(row) + 1 - side // 2
            for i in range(side):
                at = _clamped(top + i, height) * width
                for j in range(side):
                    around[(i * side + j) * count + x] = source[at + _clamped(left + j, width)]
        else:  # It keeps its colour.
            parts[x] = parts[count + x] = 0.0
            for i in range(side * side):
                around[i * count + x] = target[y * count + x]


@inlined
def _band(around: Pointer, at: int, shift: int) -> Any:
    return np.float64(np.int32(np.int64(around[at]) >> shift & 255))


@inlined
def _line(first: Any, second: Any, part: float) -> Any:
    return first + (second - first) * part


@inlined
def _bilinear(around: Pointer, x: int, count: int, shift: int, dx: float, dy: float) -> Any:
    upper = _line(_band(around, x, shift), _band(around, x + count, shift), dx)
    lower = _line(_band(around, x + 2 * count, shift), _band(around, x + 3 * count, shift), dx)
    return as_byte(_line(upper, lower, dy))


@inlined
def _spline(first: Any, second: Any, third: Any, fourth: Any, part: float) -> Any:
    slope = -first + third
    bend = 2 * (first - second) + third - fourth
    twist = -first + second - third + fourth
    return second + part * (slope + part * (bend + part * twist))


@inlined
def _cubic(around: Pointer, at: int, count: int, shift: int, part: float) -> Any:
    first, second = _band(around, at, shift), _band(around, at + count, shift)
    third, fourth = _band(around, at + 2 * count, shift), _band(around, at + 3 * count, shift)
    return _spline(first, second, third, fourth, part)


@inlined
def _bicubic(around: Pointer, x: int, count: int, shift: int, dx: float, dy: float) -> Any:
    first = _cubic(around, x, count, shift, dx)
    second = _cubic(around, x + 4 * count, count, shift, dx)
    third = _cubic(around, x + 8 * count, count, shift, dx)
    fourth = _cubic(around, x + 12 * count, count, shift, dx)
    return as_byte(_spline(first, second, third, fourth, dy))


@kernel(PIXELS, SIZE, SIZE, DOUBLES, SIZE, PIXELS, SIZE, SIZE, PIXELS, DOUBLES)
def warp(
    source: Pointer, width: int, height: int, matrix: Pointer, side: int,
    target: Pointer, count: int, new_height: int, around: Pointer, parts: Pointer,
) -> None:  # fmt: skip
    """`side` is 2 for the bilinear filter, and 4 for the bicubic one. The pixels that a row needs
    are gathered first, so that the arithmetic can use vector instructions."""
    for y in range(new_height):
        if side == 2:
            _gather(source, width, height, matrix, y, target, count, 2, around, parts)
            for x in range(count):
                dx, dy = parts[x], parts[count + x]
                target[y * count + x] = as_pixel(
                    _bilinear(around, x, count, 0, dx, dy),
                    _bilinear(around, x, count, 8, dx, dy),
                    _bilinear(around, x, count, 16, dx, dy),
                )
        else:
            _gather(source, width, height, matrix, y, target, count, 4, around, parts)
            for x in range(count):
                target[y * count + x] = as_pixel(0, 0, 0)
            for shift in range(0, 24, 8):
                for x in range(count):
                    value = _bicubic(around, x, count, shift, parts[x], parts[count + x])
                    target[y * count + x] |= value << shift
