"""The kernels that treat each pixel alone."""

import numpy as np

from speedtune.loading.images.native.declaring import (
    BYTES,
    FLOATS,
    PIXELS,
    REAL,
    SIZE,
    Pointer,
    as_byte,
    as_pixel,
    bands_of,
    kernel,
)


@kernel(BYTES, SIZE, SIZE, SIZE, SIZE, SIZE, SIZE, FLOATS, FLOATS, SIZE, SIZE)
def look_up(
    source: Pointer, channel_step: int, stride: int, pixel_step: int,
    channels: int, height: int, width: int,
    table: Pointer, target: Pointer, target_channel_step: int, target_pixel_step: int,
) -> None:  # fmt: skip
    """Replaces each byte by its number in `table`, which has 256 for each channel."""
    for y in range(height):
        for channel in range(channels):
            at = y * stride + channel * channel_step
            to = y * width * target_pixel_step + channel * target_channel_step
            for x in range(width):
                value = source[at + x * pixel_step]
                target[to + x * target_pixel_step] = table[256 * channel + value]


@kernel(BYTES, BYTES, REAL, REAL, SIZE, BYTES)
def blend(
    first: Pointer, second: Pointer, alpha: float, rounding: float, count: int, target: Pointer
) -> None:
    share, added = np.float32(alpha), np.float32(rounding)
    for at in range(count):
        start = np.float32(first[at])
        target[at] = as_byte(start + share * (np.float32(second[at]) - start) + added)


@kernel(PIXELS, SIZE, BYTES)
def rgb_to_grey(source: Pointer, count: int, target: Pointer) -> None:
    for at in range(count):
        red, green, blue = bands_of(source[at])
        target[at] = np.int32(red * 19595 + green * 38470 + blue * 7471 + 2**15) >> 16


@kernel(BYTES, SIZE, PIXELS)
def grey_to_rgb(source: Pointer, count: int, target: Pointer) -> None:
    for at in range(count):
        value = np.int32(source[at])
        target[at] = as_pixel(value, value, value)


@kernel(PIXELS, SIZE, PIXELS)
def rgb_to_hsv(source: Pointer, count: int, target: Pointer) -> None:
    for at in range(count):
        red, green, blue = bands_of(source[at])
        most, least = max(red, green, blue), min(red, green, blue)
        spread = np.float32(max(most - least, 1))  # Grey has a hue and a saturation of 0.
        saturation = np.float32(most - least) / np.float32(max(most, 1))
        # The hue lies between the two other bands, a sixth of the circle or less from the largest.
        if red == most:
            sixths, ahead, behind = 0.0, blue, green
        elif green == most:
            sixths, ahead, behind = 2.0, red, blue
        else:
            sixths, ahead, behind = 4.0, green, red
        sixths += np.float64(np.float32(most - ahead) / spread)
        sixths -= np.float64(np.float32(most - behind) / spread)
        turns = np.float64(np.float32(sixths)) / 6.0 + 1.0
        hue = np.float32(turns - 1.0 if turns >= 1.0 else turns)
        target[at] = as_pixel(
            as_byte(np.float64(hue) * 255.0), as_byte(np.float64(saturation) * 255.0), most
        )


@kernel(PIXELS, SIZE, PIXELS)
def hsv_to_rgb(source: Pointer, count: int, target: Pointer) -> None:
    for at in range(count):
        hue, saturation, most = bands_of(source[at])
        sixths = hue * 6.0 / 255.0
        sector = np.int32(sixths)
        part, share = np.float32(sixths - sector), np.float32(saturation / 255.0)
        least = as_byte(most * (1.0 - np.float64(share)) + 0.5)
        falling = as_byte(most * (1.0 - np.float64(share * part)) + 0.5)
        rising = as_byte(most * (1.0 - np.float64(share) * (1.0 - np.float64(part))) + 0.5)
        if sector == 1:
            target[at] = as_pixel(falling, most, least)
        elif sector == 2:
            target[at] = as_pixel(least, most, rising)
        elif sector == 3:
            target[at] = as_pixel(least, falling, most)
        elif sector == 4:
            target[at] = as_pixel(rising, least, most)
        elif sector == 5:
            target[at] = as_pixel(most, least, falling)
        else:
            target[at] = as_pixel(most, rising, least)
