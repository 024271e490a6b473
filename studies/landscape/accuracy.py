"""What tuning costs beside training a small network to a fixed accuracy on Fashion-MNIST.

    apt-get install dataset-fashion-mnist
    python -m studies.landscape.accuracy [FOLDER]

The data and its labels are Zalando Research's. A run resumes from studies/results/accuracy.jsonl.
"""

import gzip
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms

import speedtune
from studies import DOCS
from studies.landscape.plots import GREEN, GREY, Figure
from studies.tools.stopwatch import Record

TARGET, MOST_EPOCHS, BATCH, SEEDS = 0.88, 20, 128, 1
AUGMENT = transforms.Compose(
    [
        transforms.RandomAffine(5, translate=(0.04, 0.04)),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
    ]
)


def read(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    images = gzip.decompress((folder / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28)
    return pixels, np.frombuffer(labels, np.uint8, offset=8).astype(np.int64)


class Fashion:
    def __init__(self, folder: Path) -> None:
        self.images, self.labels = read(folder, "train")
        self.transform = AUGMENT

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), int(self.labels[index])


def train(folder: Path, tuned: bool, seed: int) -> dict[str, Any]:
    """Training seconds so far, and test accuracy, after each epoch up to the target."""
    torch.manual_seed(seed)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 49, 64), nn.ReLU(), nn.Linear(64, 10)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()

    loader, found = DataLoader(Fashion(folder), BATCH, shuffle=True), {"history": []}
    if tuned:
        result = speedtune.tune(
            loader, step=step, restore=[model, optimizer], cache=False, verbose=False
        )
        loader = result.loader()
        found |= {"tuning": result.seconds, "workers": loader.num_workers}
    images, labels = map(torch.tensor, read(folder, "t10k"))
    seconds = accuracy = 0.0
    while accuracy < TARGET and len(found["history"]) < MOST_EPOCHS:
        start = time.perf_counter()
        for batch in loader:
            step(batch)
        seconds += time.perf_counter() - start
        with torch.no_grad():
            accuracy = float((model(images[:, None] / 255).argmax(1) == labels).float().mean())
        found["history"].append([seconds, accuracy])
    return found


def main(folder: str = "/usr/share/datasets/fashion-mnist") -> None:
    record, figure, lines = Record("accuracy"), Figure(figsize=(6, 3.2), layout="constrained"), []
    axis = figure.subplots()
    for seed in range(SEEDS):
        for name, colour in (("default", GREY), ("tuned", GREEN))[:: (-1) ** seed]:
            run = record.once(f"{name}/{seed}", train, Path(folder), name == "tuned", seed)
            (seconds, accuracy), epochs = run["history"][-1], len(run["history"])
            tuning = f"{run['tuning']:.1f} s" if "tuning" in run else ""
            cells = [seed, name, run.get("workers", 0), epochs, f"{seconds:.0f} s"]
            lines.append(f"| {' | '.join(map(str, cells))} | {accuracy:.1%} | {tuning} |")
            times, scores = np.transpose(run["history"])
            label = None if seed else name
            axis.plot(times + run.get("tuning", 0), 100 * scores, ".-", color=colour, label=label)
    print(*sorted(lines), sep="\n")
    axis.axhline(100 * TARGET, color="#555", linestyle="--", linewidth=1)
    axis.set(xlabel="seconds, tuning included", ylabel="test accuracy (%)", xlim=0)
    axis.legend(loc="lower right")
    figure.savefig(DOCS / "accuracy.png", dpi=100)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(*sys.argv[1:])
