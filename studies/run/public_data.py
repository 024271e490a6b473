"""What public_programs.py needs on disk: other projects' scripts, and data and models for them.

Each is made on first use, in the user's cache folder.
"""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

CACHE = Path(platformdirs.user_cache_dir("speedtune-studies"))
SIDE = 64  # Of the images that the small ViT takes.


def made(name: str, fill: Callable[[Path], None]) -> Path:
    """A folder that appears only once it is complete."""
    folder = CACHE / name
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            draft = Path(scratch, name)
            draft.mkdir()
            fill(draft)
            draft.rename(folder)
    return folder


def fetched(repository: str, commit: str, path: str) -> Path:
    """One file from GitHub. Without the rest of its repository, it uses the installed library."""

    def fill(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as clone:

            def git(*args: str) -> bytes:
                return subprocess.check_output(["git", "-C", clone, *args])

            git("init", "--quiet", "--bare")
            git("remote", "add", "origin", f"https://github.com/{repository}")
            git("fetch", "--quiet", "--depth=1", "--filter=blob:none", "origin", commit)
            (folder / name).write_bytes(git("show", f"{commit}:{path}"))

    name = Path(path).name
    return made(f"{Path(repository).name}-{commit[:12]}-{Path(path).parent.name}", fill) / name


def photos(count: int) -> Path:
    """ImageNet's layout and size of JPEG: `count` in train/, and a tenth as many in val/."""

    def fill(folder: Path) -> None:
        from workloads import photo_folder

        files = sorted(photo_folder(count + count // 10).glob("*/*"), key=lambda f: int(f.stem))
        for index, file in enumerate(files):
            place = folder / ("train" if index < count else "val") / file.parent.name
            place.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, place)

    return made(f"photos-{count}", fill)


def parquet_photos(count: int) -> Path:
    """The same photos, laid out as the Hugging Face Hub stores a dataset."""

    def fill(folder: Path) -> None:
        from datasets import ClassLabel, Dataset, Features, Image

        for source, split in (("train", "train"), ("val", "test")):
            files = sorted((photos(count) / source).glob("*/*"))
            labels = [file.parent.name for file in files]
            table = Dataset.from_dict(
                {"image": [{"bytes": file.read_bytes()} for file in files], "label": labels},
                Features(image=Image(), label=ClassLabel(names=sorted(set(labels)))),
            )
            (folder / "data").mkdir(exist_ok=True)
            for shard in range(2):
                name = f"{split}-{shard:05}-of-00002.parquet"
                table.shard(2, shard).to_parquet(folder / "data" / name)

    return made(f"parquet-{count}", fill)


def digits() -> Path:
    """scikit-learn's handwritten digits, enlarged and repeated, in the files that MNIST has."""

    def fill(folder: Path) -> None:
        import numpy as np
        from sklearn.datasets import load_digits

        found = load_digits()
        images = np.pad(np.kron(found.images * 15, np.ones((3, 3))), [(0, 0), (2, 2), (2, 2)])
        raw = folder / "MNIST" / "raw"
        raw.mkdir(parents=True)
        for split, count in (("train", 12_000), ("t10k", 2000)):
            rows = np.arange(count) % len(images)
            for kind, values in (("images", images[rows]), ("labels", found.target[rows])):
                header = np.array([0x800 + values.ndim, *values.shape], ">i4").tobytes()
                file = raw / f"{split}-{kind}-idx{values.ndim}-ubyte"
                file.write_bytes(header + values.astype(np.uint8).tobytes())

    return made("digits", fill)


def small_vit() -> Path:
    """An untrained CLIP vision model of two layers, with its image processor."""

    def fill(folder: Path) -> None:
        import torch
        from transformers import CLIPConfig, CLIPForImageClassification, CLIPImageProcessor

        torch.manual_seed(0)
        vision = {
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": SIDE,
            "patch_size": 16,
        }
        CLIPForImageClassification(CLIPConfig(vision_config=vision)).save_pretrained(folder)
        CLIPImageProcessor(size={"shortest_edge": SIDE}, crop_size=SIDE).save_pretrained(folder)

    return made("vit", fill)


def small_unet() -> Path:
    """The config of a diffusion UNet with two levels."""
    config = {
        "sample_size": 32,
        "layers_per_block": 1,
        "block_out_channels": [8, 16],
        "norm_num_groups": 4,
        "down_block_types": ["DownBlock2D"] * 2,
        "up_block_types": ["UpBlock2D"] * 2,
        "add_attention": False,
    }
    return made("unet", lambda folder: (folder / "config.json").write_text(json.dumps(config)))
