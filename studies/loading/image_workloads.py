"""Image pipelines as people write them, on crops of six photographs."""

import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import workloads
from PIL import Image
from torch.utils.data import Dataset, default_collate
from torchvision import datasets, transforms
from torchvision.transforms import InterpolationMode, v2
from workloads import Workload

from studies.loading.reuse_workloads import MEAN, STD, normalised
from studies.run.public_data import made, parquet_photos

COUNT = 2400


def _enlarged(name: str, count: int, size_of: Callable[[random.Random], tuple[int, int]]) -> Path:
    """The photos at other sizes. Enlarged ones get grain, or they would decode too quickly."""

    def fill(folder: Path) -> None:
        files, rng = sorted(workloads.photo_folder(COUNT).glob("*/*")), random.Random(0)
        for number, file in enumerate(rng.sample(files, count)):
            image = Image.open(file).resize(size_of(rng))
            if image.width > 500:
                grain = Image.effect_noise(image.size, 32).convert("RGB")
                image = Image.blend(image, grain, 0.08)
            (folder / file.parent.name).mkdir(exist_ok=True)
            image.save(folder / file.parent.name / f"{number}.jpg", quality=90)

    return made(name, fill)


def _mixed_folder() -> Path:
    return _enlarged("photos-mixed", 1600, lambda r: (r.randint(200, 800), r.randint(200, 800)))


def _folder(chain: Any, folder: Path | None = None, batch_size: int = 64, **more: Any) -> Workload:
    dataset = datasets.ImageFolder(folder or workloads.photo_folder(COUNT), chain)
    return Workload(dataset, batch_size, **more)


def training(interpolation: Any = InterpolationMode.BILINEAR, folder: Any = None) -> Workload:
    crop = transforms.RandomResizedCrop(224, interpolation=interpolation)
    return _folder(normalised(crop, transforms.RandomHorizontalFlip()), folder)


def training_v2(interpolation: Any = InterpolationMode.BILINEAR) -> Workload:
    crop = v2.RandomResizedCrop(224, interpolation=interpolation)
    floats = v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)
    return _folder(v2.Compose([crop, v2.RandomHorizontalFlip(), *floats]))


def evaluation() -> Workload:
    return _folder(normalised(transforms.Resize(256), transforms.CenterCrop(224)))


def timm() -> Workload:
    from timm.data import create_transform

    return _folder(create_transform(224, is_training=True))


def recipe() -> Workload:
    """That of torchvision's reference scripts."""
    stages = [
        v2.RandomResizedCrop(224),
        v2.RandomHorizontalFlip(),
        v2.RandAugment(interpolation=InterpolationMode.BILINEAR),
        v2.PILToTensor(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(MEAN, STD),
        v2.RandomErasing(0.1),
        v2.ToPureTensor(),
    ]
    mix = v2.RandomChoice([v2.MixUp(alpha=0.2, num_classes=6), v2.CutMix(num_classes=6)])
    return _folder(v2.Compose(stages), collate_fn=lambda samples: mix(*default_collate(samples)))


class InMemory(Dataset):
    """As torchvision's CIFAR10 holds and reads its images."""

    def __init__(self, transform: Any) -> None:
        files = sorted(workloads.photo_folder(COUNT).glob("*/*"))[::24]
        small = np.stack([Image.open(file).resize((32, 32)) for file in files])
        self.data, self.transform = np.tile(small, (250, 1, 1, 1)), transform

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.transform(Image.fromarray(self.data[index])), index % 10


def cifar() -> Workload:
    stages = transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()
    return Workload(InMemory(normalised(*stages)), 128)


def processor() -> Workload:
    from datasets import load_dataset
    from transformers import ViTImageProcessor

    process = ViTImageProcessor()

    def transform(rows: dict[str, Any]) -> dict[str, Any]:
        return {**process(rows["image"], return_tensors="pt"), "label": rows["label"]}

    def collate(samples: list[Any]) -> tuple[Any, Any]:
        batch = default_collate(samples)
        return batch["pixel_values"], batch["label"]

    dataset = load_dataset(str(parquet_photos(COUNT)), split="train")
    dataset.set_transform(transform)
    return Workload(dataset, 64, collate_fn=collate)


def large_photos() -> Workload:
    folder = _enlarged("photos-12-megapixels", 64, lambda _: (4000, 3000))
    return _folder(
        normalised(transforms.Resize(256), transforms.CenterCrop(256)), folder, batch_size=2
    )


PIPELINES: dict[str, Callable[[], Workload]] = {
    "training": training,
    "bicubic": partial(training, InterpolationMode.BICUBIC),
    "v2": training_v2,
    "v2-bicubic": partial(training_v2, InterpolationMode.BICUBIC),
    "mixed-sizes": lambda: training(folder=_mixed_folder()),
    "evaluation": evaluation,
    "timm": timm,
    "recipe": recipe,
    "cifar": cifar,
    "processor": processor,
    "12-megapixels": large_photos,
}
