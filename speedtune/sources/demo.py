"""Generated JPEGs, so that `speedtune auto` has something to tune with no download."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

_CLASSES, _PER_CLASS = 8, 250


def write_demo_images(root: Path) -> None:
    """Smooth colours under grain, which cost about as much to decode as a photograph."""
    rng = np.random.default_rng(0)
    for label in range(_CLASSES):
        colours = Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8))
        pixels = np.asarray(colours.resize((400, 300))) + rng.normal(0, 6, (300, 400, 3))
        jpeg = io.BytesIO()
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(jpeg, "JPEG", quality=85)
        (root / f"class{label}").mkdir()
        for number in range(_PER_CLASS):
            (root / f"class{label}" / f"{number}.jpg").write_bytes(jpeg.getvalue())
