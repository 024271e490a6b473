"""From the options of `speedtune auto` to the arguments of `tune`."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from speedtune.errors import UsageError
from speedtune.loading.functions import is_function
from speedtune.loading.padding import PadCollate
from speedtune.loading.wrappers import is_wrapper
from speedtune.machine.device import start_device
from speedtune.sources import models, objects, text_files
from speedtune.sources.texts import Texts

_ONLY_FOR = {
    "model": "an image folder or a text file; give other data a --step",
    "image_size": "an image folder",
    **dict.fromkeys(("tokenizer", "text_column", "max_length"), "a text file"),
}


@dataclass(frozen=True)
class Job:
    data: Any
    description: str
    arguments: dict[str, Any]


def _images(root: Path | str, options: dict[str, Any]) -> tuple[Any, str]:
    from speedtune.sources.images import ImageFolder, augmentation

    size = options.pop("image_size", 224)
    images = ImageFolder(root, augmentation(size))
    if model := options.pop("model", None):
        device = start_device(options.get("device")).place
        options |= models.image_training(model, len(images.classes), size, device)
    return images, f"{len(images):,} images in {len(images.classes)} classes from {images.root}"


def _texts(path: Path, options: dict[str, Any]) -> tuple[Any, str]:
    lines, column = text_files.read_texts(path, options.pop("text_column", None))
    texts = Texts(lines, options.pop("tokenizer", None), options.pop("max_length", 512))
    options.setdefault("collate_fn", PadCollate(texts.pad_id))
    if model := options.pop("model", None):
        device = start_device(options.get("device")).place
        options |= models.text_training(model, texts.vocabulary, device)
    return texts, f"{len(texts):,} texts from {column!r} in {path}"


def _data(target: str | None, options: dict[str, Any], stack: ExitStack) -> tuple[Any, str]:
    if target is None:
        from speedtune.sources.demo import write_demo_images

        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="speedtune-demo-")))
        write_demo_images(root)
        options["cache"] = False
        images, _ = _images(root, options)
        return images, f"a demo of {len(images):,} generated JPEGs; name a folder to tune your own"
    path = Path(target).expanduser()
    if "://" in target:
        options.setdefault("fetch_threads", "auto")  # Our own dataset is thread-safe.
        return _images(target, options)
    if path.is_dir():
        return _images(path, options)
    if path.is_file() and path.suffix.lower() in text_files.SUFFIXES:
        return _texts(path, options)
    if path.is_file():
        raise UsageError(
            f"Can't tell what to tune in {path}. Name a folder of images, a text file "
            f"({' '.join(text_files.SUFFIXES)}), a study file, or an object as file.py:name."
        )
    if ":" not in target:
        raise UsageError(f"There is no file or folder {target}. Check the path.")
    return objects.find_data(target), target


@contextmanager
def open_job(options: dict[str, Any]) -> Iterator[Job]:
    options = dict(options)
    if "model" in options and "step" in options:
        raise UsageError("--model and --step both give the step. Leave one out.")
    for name in ("step", "restore", "collate_fn", "lengths"):
        if isinstance(options.get(name), str):
            options[name] = objects.find(options[name])
    if callable(options.get("step")):
        options.setdefault("restore", objects.state_of(options["step"]))
    with ExitStack() as stack:
        data, description = _data(options.pop("target", None), options, stack)
        for name in _ONLY_FOR.keys() & options.keys():
            raise UsageError(f"--{name.replace('_', '-')} is only for {_ONLY_FOR[name]}.")
        # A bare dataset is taken to be for training.
        if not (isinstance(data, DataLoader) or is_function(data) or is_wrapper(data)):
            options.setdefault("batch_size", "auto")
            if not isinstance(data, IterableDataset) and options.get("shuffle") is not False:
                options.setdefault("sampling", "auto")
        yield Job(data, description, options)
