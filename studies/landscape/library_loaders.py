"""The same JPEGs in each library's own format and loader.

Each class has `write()`, and `loader`, a function of settings whose defaults are the library's.
A batch is images, labels and indices.
"""

import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, default_collate
from torchvision import transforms

from studies.landscape.noise_images import AUGMENT, SIDE

BATCH, SHARDS = 32, 12
PLAIN = transforms.Compose(AUGMENT.transforms[1:3])


@dataclass
class Library:
    files: list[tuple[Path, int]]
    folder: Path
    classes: tuple[int, ...] | None = None  # The filter.
    augment: bool = True
    searched: Any = "auto"
    budget: float = 30

    def write(self) -> None:
        pass

    def keeps(self, label: int) -> bool:
        return self.classes is None or label in self.classes

    def kept(self) -> list[int]:
        return [index for index, (_, label) in enumerate(self.files) if self.keeps(label)]

    def row(self, index: int) -> dict[str, Any]:
        path, label = self.files[index]
        return {"jpg": path.read_bytes(), "cls": label, "index": index}

    def shards(self) -> list[list[int]]:
        order = np.random.default_rng(0).permutation(len(self.files))
        return [part.tolist() for part in np.array_split(order, SHARDS)]

    def sample(self, row: Any) -> tuple[torch.Tensor, int, int]:
        image = Image.open(io.BytesIO(row["jpg"])).convert("RGB")
        return (AUGMENT if self.augment else PLAIN)(image), int(row["cls"]), int(row["index"])

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int, int]:
        return self.sample(self.row(index))


class PyTorch(Library):
    def loader(self, num_workers=0, prefetch_factor=None):
        kept = torch.utils.data.Subset(self, self.kept())
        return DataLoader(
            kept, BATCH, True, num_workers=num_workers, prefetch_factor=prefetch_factor
        )


class Torchdata(Library):
    """Its nodes, with threads as workers."""

    def batch(self, indices):
        return default_collate([self[index] for index in indices])

    def loader(self, num_workers=0):
        from torchdata import nodes

        indices = nodes.SamplerWrapper(torch.utils.data.SubsetRandomSampler(self.kept()))
        batches = nodes.Batcher(indices, BATCH, drop_last=False)
        return nodes.Loader(nodes.ParallelMapper(batches, self.batch, num_workers))


class WebDataset(Library):
    def write(self):
        import webdataset

        for number, shard in enumerate(self.shards()):
            with webdataset.TarWriter(str(self.folder / f"{number}.tar")) as writer:
                for index in shard:
                    writer.write({"__key__": str(index), **self.row(index)})

    def loader(self, num_workers=0, prefetch_factor=None):
        import webdataset

        shards = sorted(map(str, self.folder.glob("*.tar")))
        rows = webdataset.WebDataset(shards, shardshuffle=SHARDS).select(
            lambda row: self.keeps(int(row["cls"]))
        )
        samples = rows.shuffle(200).map(self.sample)
        return webdataset.WebLoader(
            samples, BATCH, num_workers=num_workers, prefetch_factor=prefetch_factor
        )


@dataclass
class FFCV(Library):
    """It decodes and transforms with its own compiled code, on at most one thread a core."""

    searched: Any = tuple(range(1, os.cpu_count() + 1))
    budget: float = 60  # Each trial compiles the pipeline anew.

    def write(self):
        from unittest import mock

        from ffcv.fields import IntField, RGBImageField
        from ffcv.writer import DatasetWriter

        def index_of(image):
            return int.from_bytes(image[0, 0].tobytes(), "little")

        class Blanks:
            """FFCV would compress again. It gets blank images, which stand for the files."""

            def __len__(_):
                return len(self.files)

            def __getitem__(_, index):
                image = np.zeros((SIDE, SIDE, 3), np.uint8)
                image[0, 0] = list(int(index).to_bytes(3, "little"))
                return image, self.files[index][1], index

        fields = {"image": RGBImageField("jpg"), "label": IntField(), "index": IntField()}
        with mock.patch("ffcv.fields.rgb_image.encode_jpeg") as encode:
            encode.side_effect = lambda image, _: np.fromfile(
                self.files[index_of(image)][0], np.uint8
            )
            DatasetWriter(
                str(self.folder / "all.beton"), fields, num_workers=1
            ).from_indexed_dataset(Blanks())

    def loader(self, num_workers=os.cpu_count(), prefetch_factor=3):  # noqa: B008
        from ffcv import transforms as steps
        from ffcv.fields.decoders import IntDecoder, SimpleRGBImageDecoder
        from ffcv.loader import Loader, OrderOption

        augment = [steps.RandomHorizontalFlip(), steps.Cutout(56)] if self.augment else []
        normalize = steps.NormalizeImage(np.full(3, 127.5), np.full(3, 63.75), np.float32)
        pipelines = {
            "image": [
                SimpleRGBImageDecoder(),
                *augment,
                normalize,
                steps.ToTensor(),
                steps.ToTorchImage(),
            ]
        }
        pipelines |= {name: [IntDecoder(), steps.ToTensor()] for name in ("label", "index")}
        return Loader(
            *(str(self.folder / "all.beton"), BATCH, num_workers),
            order=OrderOption.RANDOM,
            indices=self.kept(),
            pipelines=pipelines,
            drop_last=False,
            batches_ahead=prefetch_factor,
        )


class DeepLake(Library):
    def write(self):
        import deeplake

        table = deeplake.create(str(self.folder / "lake"))
        for name, kind in (("jpg", deeplake.types.Bytes()), ("cls", "int32"), ("index", "int32")):
            table.add_column(name, kind)
        table.append([self.row(index) for index in range(len(self.files))])
        table.commit()

    def loader(self, num_workers=0, prefetch_factor=None):
        import deeplake

        table = deeplake.open_read_only(str(self.folder / "lake"))
        if self.classes:
            table = table.query(f"SELECT * WHERE cls IN {self.classes}")
        samples = table.pytorch(transform=self.sample)
        return DataLoader(
            samples, BATCH, True, num_workers=num_workers, prefetch_factor=prefetch_factor
        )


class Squirrel(Library):
    def driver(self):
        from squirrel.driver import MessagepackDriver

        return MessagepackDriver(str(self.folder / "store"))

    def write(self):
        for number, shard in enumerate(self.shards()):
            self.driver().store.set([self.row(index) for index in shard], key=str(number))

    def loader(self, num_workers=0, prefetch_factor=None):
        from squirrel.iterstream.torch_composables import SplitByWorker, TorchIterable

        rows = self.driver().get_iter(
            key_hooks=[SplitByWorker], shuffle_item_buffer=200, prefetch_buffer=2
        )
        samples = rows.filter(lambda row: self.keeps(row["cls"])).map(self.sample)
        stream = samples.compose(
            TorchIterable, enforce_rank_check=False, enforce_worker_check=False
        )
        return DataLoader(stream, BATCH, num_workers=num_workers, prefetch_factor=prefetch_factor)


class LitData(Library):
    def write(self):
        from litdata.streaming import Cache

        cache = Cache(str(self.folder), chunk_size=-(-len(self.files) // SHARDS))
        for at, index in enumerate(index for shard in self.shards() for index in shard):
            cache[at] = self.row(index)
        cache.done()
        cache.merge()

    def loader(self, num_workers=0, prefetch_factor=None):
        from litdata import StreamingDataLoader, StreamingDataset

        class Samples(StreamingDataset):
            def __next__(stream):
                while not self.keeps((row := super().__next__())["cls"]):
                    pass
                return self.sample(row)

        samples = Samples(str(self.folder), shuffle=True, drop_last=False)
        return StreamingDataLoader(
            samples, batch_size=BATCH, num_workers=num_workers, prefetch_factor=prefetch_factor
        )


LIBRARIES = {
    each.__name__: each
    for each in (PyTorch, Torchdata, WebDataset, FFCV, DeepLake, Squirrel, LitData)
}
