"""Work that fills the cores or the queue, and other libraries' loaders for it."""

import random
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import workloads
from torch.utils.data import BatchSampler, Dataset, RandomSampler, default_collate
from torchvision import datasets, transforms
from workloads import Workload

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def normalised(*stages: Any) -> Any:
    """A chain of these stages that ends as ImageNet's does."""
    return transforms.Compose([*stages, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])


def _jpegs(*stages: Any) -> Workload:
    return Workload(datasets.ImageFolder(workloads.photo_folder(), normalised(*stages)), 64)


def photos() -> Workload:
    return _jpegs(transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip())


def validation() -> Workload:
    return _jpegs(transforms.Resize(256), transforms.CenterCrop(224))


@dataclass
class Counted(Dataset):
    count: int

    def __len__(self) -> int:
        return self.count


class Volumes(Counted):
    """Random 96³ crops of scans in memory, flipped, with a random contrast."""

    scans: Any = None

    def __getitem__(self, index: int) -> tuple[Any, int]:
        x, y, z = (random.randrange(32) for _ in range(3))
        crop = self.scans[index % len(self.scans), :, x : x + 96, y : y + 96, z : z + 96]
        flip = np.flip if isinstance(crop, np.ndarray) else torch.flip
        return flip(crop, (random.randint(1, 2),)) * random.uniform(0.9, 1.1), index


def volumes_torch() -> Workload:
    """Without workers, torch spreads each operation over all cores."""
    dataset = Volumes(1600)
    dataset.scans = torch.rand(8, 1, 128, 128, 128)
    return Workload(dataset, 8)


def volumes_numpy() -> Workload:
    work = volumes_torch()
    work.dataset.scans = work.dataset.scans.numpy()
    return work


class Clips(Counted):
    """Sixteen frames of 112 pixels a side, from a video that is decoded already."""

    frames = torch.zeros(0)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        start = index % (len(self.frames) - 16)
        return self.frames[start : start + 16].float().div_(255), index


def clips() -> Workload:
    """The study gives it a step that is as long as its loading."""
    dataset = Clips(2400)
    dataset.frames = torch.randint(256, (500, 3, 112, 112), dtype=torch.uint8)
    return Workload(dataset, 16)


class Varying(Counted):
    """Whole batches of 1 to 90 MB, as of point clouds or of long and short recordings."""

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        megabytes = random.Random(index // 8).uniform(1, 90)
        return torch.full((int(megabytes * 1e6 / 8 / 4),), float(index)), index


def varying() -> Workload:
    return Workload(Varying(1200), 8, shuffle=False)


def side_by_side(samples: list[Any]) -> tuple[Any, ...]:
    return tuple(zip(*samples, strict=True))


class Detections(Counted):
    """Five small tensors of varying length, after half a millisecond's wait for storage."""

    def __getitem__(self, index: int) -> tuple[dict[str, torch.Tensor], int]:
        time.sleep(0.0005)
        count = 1 + index % 20
        boxes = torch.rand(count, 4)
        target = {"boxes": boxes, "area": boxes[:, 2] * boxes[:, 3], "id": torch.tensor([index])}
        return target | {"labels": torch.randint(80, (count,)), "crowd": torch.zeros(count)}, index


def detection() -> Workload:
    return Workload(Detections(8000), 32, collate_fn=side_by_side)


class Graphs(Counted):
    """Five small tensors of a nearest-neighbour graph, which takes CPU time and no waiting."""

    def __getitem__(self, index: int) -> tuple[dict[str, torch.Tensor], int]:
        count = 100 + index % 100
        places = torch.rand(count, 3)
        lengths, nearest = torch.cdist(places, places).topk(8, largest=False)
        edges = torch.stack([torch.arange(count).repeat_interleave(8), nearest.flatten()])
        graph = {"places": places, "edges": edges, "lengths": lengths.flatten()}
        return graph | {"features": torch.randn(count, 16), "label": torch.tensor(index % 9)}, index


def graphs() -> Workload:
    return Workload(Graphs(8000), 32, collate_fn=side_by_side)


ROWS = {
    each.__name__: each
    for each in (photos, validation, volumes_numpy, volumes_torch, clips, detection, graphs)
}


def _batch(work: Workload, indices: list[int]) -> Any:
    return (work.collate_fn or default_collate)([work.dataset[index] for index in indices])


def _order(work: Workload) -> BatchSampler:
    return BatchSampler(RandomSampler(work.dataset), work.batch_size, False)


def spdl(work: Workload, threads: int) -> Any:
    from spdl.dataloader import DataLoader

    return DataLoader(_order(work), preprocessor=partial(_batch, work), num_threads=threads)


def nodes(work: Workload, workers: int, method: str) -> Any:
    from torchdata import nodes

    order, context = nodes.SamplerWrapper(_order(work)), "fork" if method == "process" else None
    batches = nodes.ParallelMapper(
        order, partial(_batch, work), workers, method=method, multiprocessing_context=context
    )
    return nodes.Loader(batches)


def ffcv(work: Workload, workers: int) -> Any:
    """The same JPEGs, copied into its format. It decodes and resizes with its own code."""
    from ffcv import fields, transforms, writer
    from ffcv.fields import decoders
    from ffcv.loader import Loader, OrderOption

    files = work.dataset.samples

    class Blanks(Counted):
        """FFCV would compress again. It gets blank images, which stand for the files."""

        def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
            image = np.zeros((375, 500, 3), np.uint8)
            image[0, 0] = list(int(index).to_bytes(3, "little"))
            return image, files[index][1]

    def jpeg(image: np.ndarray, _: int) -> np.ndarray:
        return np.fromfile(files[int.from_bytes(image[0, 0].tobytes(), "little")][0], np.uint8)

    path = Path(tempfile.gettempdir(), f"speedtune-photos-{len(files)}.beton")
    if not path.exists():
        columns = {"image": fields.RGBImageField("jpg"), "label": fields.IntField()}
        with mock.patch("ffcv.fields.rgb_image.encode_jpeg", jpeg):
            writer.DatasetWriter(str(path), columns, num_workers=1).from_indexed_dataset(
                Blanks(len(files))
            )
    stages = [decoders.CenterCropRGBImageDecoder((224, 224), 224 / 256)]
    if "Random" in repr(work.dataset.transform):
        stages = [decoders.RandomResizedCropRGBImageDecoder((224, 224))]
        stages.append(transforms.RandomHorizontalFlip())
    stages.append(transforms.NormalizeImage(255 * np.array(MEAN), 255 * np.array(STD), np.float32))
    pipelines = {
        "image": [*stages, transforms.ToTensor(), transforms.ToTorchImage()],
        "label": [decoders.IntDecoder(), transforms.ToTensor()],
    }
    order = OrderOption.RANDOM
    return Loader(str(path), 64, workers, order=order, pipelines=pipelines, drop_last=False)
