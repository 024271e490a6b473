"""A folder of images, on a disk or behind a URL, as people keep them."""

import io
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from PIL import Image, UnidentifiedImageError
from torch.utils.data import Dataset
from torchvision import transforms

from speedtune.errors import UsageError
from speedtune.sources.remote import Store

SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


class _Disk:
    def __init__(self, root: str) -> None:
        self.name, self._path = str(Path(root)), Path(root).expanduser().absolute()
        if not self._path.is_dir():
            raise UsageError(f"There is no folder {root}. Check the path.")

    def paths(self) -> list[str]:
        paths, visited = list[str](), set()
        for folder, folders, files in os.walk(self._path, followlinks=True):
            if (real := os.path.realpath(folder)) in visited:  # A link that leads back up.
                folders.clear()
                continue
            visited.add(real)
            folders[:] = sorted(name for name in folders if not _is_hidden(name))
            inside = "".join(f"{part}/" for part in Path(folder).relative_to(self._path).parts)
            paths += [inside + name for name in files]
        return paths

    def read(self, path: str) -> bytes:
        return (self._path / path).read_bytes()


def _training_part(paths: list[str]) -> str:
    """The `train/` level, unless that is a class of pictures of trains."""
    tops = {path.partition("/")[0] for path in paths if "/" in path}
    folders = {top.lower(): top for top in tops}
    train = folders.get("train") or folders.get("training")
    is_split = any(name.startswith(("val", "test")) for name in folders)
    nested = (path.count("/") > 1 for path in paths if path.startswith(f"{train}/"))
    return f"{train}/" if train and (is_split or any(nested)) else ""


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
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: Callable[[Any], Any] | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        root = os.fspath(root)
        self._files = Store(root, storage_options) if "://" in root else _Disk(root)
        images = (path for path in self._files.paths() if path.lower().endswith(SUFFIXES))
        paths = sorted(path for path in images if not any(map(_is_hidden, path.split("/"))))
        level = _training_part(paths)
        self.root = f"{self._files.name}/{level}".rstrip("/")
        self._paths = [path for path in paths if path.startswith(level)]
        if not self._paths:
            looked_for = " ".join(SUFFIXES)
            raise UsageError(f"There are no images in {self.root}. Looked for {looked_for}.")
        tops = [path[len(level) :].rpartition("/")[0].partition("/")[0] for path in self._paths]
        self.classes = sorted(set(tops))
        labels = {name: label for label, name in enumerate(self.classes)}
        self.targets = [labels[top] for top in tops]
        self.transform = transform or augmentation(224)

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        path = self._paths[index]
        try:
            with Image.open(io.BytesIO(self._files.read(path))) as file:
                image = file.convert("RGB")
        except UsageError:
            raise
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            cause = "it is no image" if isinstance(error, UnidentifiedImageError) else error
            raise UsageError(
                f"Can't read the image {self._files.name}/{path}: {cause}. Replace or remove it."
            ) from None
        return self.transform(image), self.targets[index]
