"""The kernels of `Image.resize`."""

import math
from typing import Any

import numpy as np

from speedtune.loading.images.native.declaring import (
    INTEGERS,
    PIXELS,
    SIZE,
    Pointer,
    as_byte,
    bands_of,
    inlined,
    kernel,
    shared,
)

_BILINEAR, _BICUBIC = 1, 2  # A filter is named by its half width. With 3, it is Lanczos'.
_PRECISION = 22  # Pillow's weights are fixed-point numbers with so many bits after the point.
_HALF = 2 ** (_PRECISION - 1)


@inlined
def _filtered(reach: int, x: float) -> float:
    x = abs(x)
    if reach == _BILINEAR:
        return 1.0 - x if x < 1.0 else 0.0
    if reach == _BICUBIC:
        if x < 1.0:
            return (1.5 * x - 2.5) * x * x + 1.0
        return (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5 if x < 2.0 else 0.0
    if x == 0.0:
        return 1.0
    near, far = x * math.pi, x / 3.0 * math.pi
    return math.sin(near) / near * (math.sin(far) / far) if x < 3.0 else 0.0


@kernel(SIZE, SIZE, SIZE, SIZE, INTEGERS, result=SIZE)
def fill_weights(size: int, new_size: int, reach: int, taps: int, table: Pointer) -> int:
    """Gives each new line a row of the zeroed `table`: its first old line, and `taps` weights.

    `reach` is the filter's half width. If a line needs more taps, it stops and gives that number.
    """
    scale = size / new_size
    stretch = scale if scale > 1.0 else 1.0
    support, shrink = reach * stretch, 1.0 / stretch
    for line in range(new_size):
        centre = (line + 0.5) * scale
        first = max(int(centre - support + 0.5), 0)
        end = min(int(centre + support + 0.5), size)
        if end - first > taps:
            return end - first
        total = 0.0
        for old in range(first, end):
            total += _filtered(reach, (old - centre + 0.5) * shrink)
        row = line * (1 + taps)
        start = min(first, size - taps)  # So that every tap lies in the picture.
        table[row] = start
        for old in range(first, end):
            weight = _filtered(reach, (old - centre + 0.5) * shrink) / total * (2 * _HALF)
            table[row + 1 + old - start] = int(weight - 0.5 if weight < 0.0 else weight + 0.5)
    return taps


@inlined
def _weighted(
    source: Pointer, at: int, stride: int, table: Pointer, row: int, taps: int
) -> tuple[Any, Any, Any]:
    """The sums for the three bands of one new pixel."""
    red = green = blue = 0
    for tap in range(taps):
        bands, weight = bands_of(source[at + tap * stride]), table[row + tap]
        red += bands[0] * weight
        green += bands[1] * weight
        blue += bands[2] * weight
    return np.int32(red), np.int32(green), np.int32(blue)


@inlined
def _rounded(total: Any) -> Any:
    return as_byte(np.int32(total + _HALF) >> _PRECISION)


@inlined
def _rounded_pixel(red: Any, green: Any, blue: Any) -> Any:
    return _rounded(red) | _rounded(green) << 8 | _rounded(blue) << 16


@inlined
def _blend_rows(
    source: Pointer, at: int, stride: int, width: int,
    table: Pointer, row: int, taps: int, target: Pointer, to: int,
) -> None:  # fmt: skip
    for x in range(width):
        red, green, blue = _weighted(source, at + x, stride, table, row, taps)
        target[to + x] = _rounded_pixel(red, green, blue)


@shared
def _resample_rows(
    source: Pointer, stride: int, origin: int, width: int,
    table: Pointer, table_stride: int, taps: int, lines: int, target: Pointer, sums: Pointer,
) -> None:  # fmt: skip
    """The compiler uses vector instructions only where the number of taps is a constant. So that
    is 2, 3, 4 or 6, or else a multiple of 4 that is added up in `sums`."""
    for line in range(lines):
        row = line * table_stride + 1
        at = (table[row - 1] - origin) * stride
        to = line * width
        if taps == 2:
            _blend_rows(source, at, stride, width, table, row, 2, target, to)
        elif taps == 3:
            _blend_rows(source, at, stride, width, table, row, 3, target, to)
        elif taps == 4:
            _blend_rows(source, at, stride, width, table, row, 4, target, to)
        elif taps == 6:
            _blend_rows(source, at, stride, width, table, row, 6, target, to)
        else:
            for x in range(3 * width):
                sums[x] = 0
            for tap in range(0, taps, 4):
                first = at + tap * stride
                for x in range(width):
                    red, green, blue = _weighted(source, first + x, stride, table, row + tap, 4)
                    sums[x] += red
                    sums[width + x] += green
                    sums[2 * width + x] += blue
            for x in range(width):
                target[to + x] = _rounded_pixel(sums[x], sums[width + x], sums[2 * width + x])


@inlined
def _transpose(
    source: Pointer, at: int, stride: int, height: int, width: int,
    target: Pointer, to: int, target_stride: int,
) -> None:  # fmt: skip
    """Eight rows at a time, which then stay in the processor's cache."""
    in_eights = height - height % 8
    for top in range(0, in_eights, 8):
        for x in range(width):
            for y in range(8):
                target[to + x * target_stride + top + y] = source[at + (top + y) * stride + x]
    for y in range(in_eights, height):
        for x in range(width):
            target[to + x * target_stride + y] = source[at + y * stride + x]


@kernel(PIXELS, SIZE, SIZE, INTEGERS, SIZE, SIZE, SIZE, SIZE, PIXELS, INTEGERS)
def resample_rows(
    source: Pointer, stride: int, width: int,
    table: Pointer, table_stride: int, taps: int, lines: int, origin: int,
    target: Pointer, sums: Pointer,
) -> None:  # fmt: skip
    """Makes `lines` new rows. `source` begins with the old row `origin`."""
    _resample_rows(source, stride, origin, width, table, table_stride, taps, lines, target, sums)


@kernel(
    PIXELS, SIZE, SIZE, SIZE, INTEGERS, SIZE, SIZE, SIZE, SIZE,
    PIXELS, SIZE, PIXELS, PIXELS, INTEGERS,
)  # fmt: skip
def resample_columns(
    source: Pointer, stride: int, width: int, height: int,
    table: Pointer, table_stride: int, taps: int, lines: int, origin: int,
    target: Pointer, strip_rows: int, before: Pointer, after: Pointer, sums: Pointer,
) -> None:  # fmt: skip
    """The same for columns. Only rows suit vector instructions, so it turns strips on their side,
    from `source` into `before`, and from `after` into `target`."""
    top = 0
    while top < height:
        rows = min(strip_rows, height - top)
        padded = (rows + 7) // 8 * 8  # Any further lanes hold leftovers, which are not used.
        _transpose(source, top * stride, stride, rows, width, before, 0, padded)
        _resample_rows(
            before, padded, origin, padded, table, table_stride, taps, lines, after, sums
        )
        _transpose(after, 0, padded, lines, rows, target, top * lines, lines)
        top += rows
