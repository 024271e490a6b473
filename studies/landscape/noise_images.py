"""The RANDOM set of the data-loader landscape study (arXiv 2209.13705), and its transforms."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from torchvision import transforms

CLASSES, SIDE = 20, 250
AUGMENT = transforms.Compose(
    [
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.5] * 3, [0.25] * 3),
        transforms.RandomErasing(1, scale=(0.05, 0.05), ratio=(1, 1), inplace=True),  # Cutout.
    ]
)


def noise_folder(count: int = 4000) -> Path:
    root = Path(tempfile.gettempdir()) / f"speedtune-noise-{count}"
    if sum(1 for _ in root.glob("*/*.jpg")) != count:
        rng = np.random.default_rng(0)
        for index in range(count):
            folder = root / f"class{index % CLASSES:02}"
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)).save(
                folder / f"{index}.jpg"
            )
    return root
