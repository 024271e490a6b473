"""A folder of images, on a disk or behind a URL, as people keep them."""

import io
import math
import os
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image, UnidentifiedImageError
from torch.utils.data import Dataset
from torchvision import transforms

from speedtune.errors import UsageError
from speedtune.sources.image_depth import Range, UnknownRange, fills_16_bits, to_rgb
from speedtune.sources.image_layout import TRAIN, labelled, training_part
from speedtune.sources.remote import Store

SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
_DAMAGED = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)
_DEPTH_CHECKS = 32
# Kept outside the datasets, so that reading a sample leaves them unchanged.
_FILL_16_BITS: "weakref.WeakSet[_Disk | Store]" = weakref.WeakSet()


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


class _Disk:
    def __init__(self, root: str) -> None:
        self.name, self._path = str(Path(root)), Path(root).expanduser().absolute()
        if not self._path.is_dir():
            raise UsageError(f"There is no folder {root}. Check the path.")

    def paths(self) -> list[str]:
        """Every file, under each name that links give it. Links that lead back up are skipped."""
        paths, above = list[str](), {str(self._path): {*self._path.resolve().parents}}
        for folder, folders, files in os.walk(self._path, followlinks=True):
            real, before = Path(folder).resolve(), above.pop(folder)
            if real in before:
                folders.clear()
                continue
            folders[:] = [name for name in folders if not _is_hidden(name)]
            chain = before | {real, *real.parents}
            above |= {os.path.join(folder, name): chain for name in folders}
            inside = "".join(f"{part}/" for part in Path(folder).relative_to(self._path).parts)
            paths += [inside + name for name in files]
        for name in paths:  # Without its training split, the other splits would pass for classes.
            if name.lower() in TRAIN and not (link := self._path / name).exists():
                raise UsageError(
                    f"{self.name}/{name} is a link to {link.readlink()}, which is missing. "
                    "Repair or remove the link."
                )
        return paths

    def read(self, path: str) -> bytes:
        return (self._path / path).read_bytes()


def _checked_range(given: Any) -> Range:
    with suppress(TypeError, ValueError):
        black, white = given
        if -math.inf < black < white < math.inf:
            return float(black), float(white)
    raise UsageError(
        f"pixel_range must be the values of black and white, such as (0, 4095), not {given!r}."
    )


def augmentation(size: int) -> Any:
    crop, flip = transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip()
    normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    return transforms.Compose([crop, flip, transforms.ToTensor(), normalize])


class ImageFolder(Dataset[tuple[Any, int]]):
    """Images and their labels. Each top folder is a class; of a split, only `train` is read.

    Args:
        root: a folder, or an fsspec URL such as s3://bucket/photos.
        transform: takes an RGB PIL image. By default a random 224-pixel crop, flip and normalise.
        storage_options: fsspec's options for the URL.
        pixel_range: the values of black and white in images of more than 8 bits.
    """

    _pixel_range: Range | None = None  # Older pickles have none.

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: Callable[[Any], Any] | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
        pixel_range: Range | None = None,
    ) -> None:
        self._pixel_range = None if pixel_range is None else _checked_range(pixel_range)
        root = os.fspath(root).removeprefix("file://")  # fsspec doesn't follow links to folders.
        self._files = Store(root, storage_options) if "://" in root else _Disk(root)
        images = (path for path in self._files.paths() if path.lower().endswith(SUFFIXES))
        paths = [path for path in images if not any(map(_is_hidden, path.split("/")))]
        level = training_part(self._files.name, paths)
        self.root = f"{self._files.name}/{level}".rstrip("/")
        found = labelled(
            self.root, [path[len(level) :] for path in paths if path.startswith(level)]
        )
        if not found:
            looked_for = " ".join(SUFFIXES)
            raise UsageError(f"There are no images in {self.root}. Looked for {looked_for}.")
        self._paths = [level + path for path, _ in found]
        self.classes = sorted({name for _, name in found})
        labels = {name: label for label, name in enumerate(self.classes)}
        self.targets = [labels[name] for _, name in found]
        self.transform = transform or augmentation(224)

    def __len__(self) -> int:
        return len(self._paths)

    def _open(self, path: str) -> Image.Image:
        return Image.open(io.BytesIO(self._files.read(path)))

    def _fills_16_bits(self) -> bool:
        """Whether a dark 16-bit image is just dark. Every process checks the same images."""
        if self._files in _FILL_16_BITS:
            return True
        paths = [path for path in self._paths if not path.lower().endswith((".jpg", ".jpeg"))]
        for path in paths[:: max(1, math.ceil(len(paths) / _DEPTH_CHECKS))]:
            with suppress(*_DAMAGED), self._open(path) as file:
                if fills_16_bits(file):
                    _FILL_16_BITS.add(self._files)
                    return True
        return False

    def __getitem__(self, index: int) -> tuple[Any, int]:
        path = self._paths[index]
        try:
            with self._open(path) as file:
                image = to_rgb(file, self._pixel_range, self._fills_16_bits)
        except UsageError:
            raise
        except UnknownRange as error:
            raise UsageError(f"Can't scale the image {self._files.name}/{path}: {error}") from None
        except _DAMAGED as error:
            cause = "it is no image" if isinstance(error, UnidentifiedImageError) else error
            raise UsageError(
                f"Can't read the image {self._files.name}/{path}: {cause}. Replace or remove it."
            ) from None
        return self.transform(image), self.targets[index]
