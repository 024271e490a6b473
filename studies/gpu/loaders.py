"""Trains ResNets with mixed precision on JPEGs, with stock loaders and with the tuned one.

    python -m studies.gpu.loaders [MODEL ...]

The photographs come from scikit-image and scikit-learn. A run resumes from
studies/results/gpu-loaders.jsonl.
"""

import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision import datasets, models

import speedtune
from speedtune.engine.mark import mark_of
from speedtune.machine.device import Device, find_device
from speedtune.machine.fingerprint import fingerprint
from speedtune.sources.images import augmentation
from studies.tools.stopwatch import Record

Step = Callable[[Any], None]
WORKERS_PER_CPU = (0.5, 0.75, 1, 1.5)


@dataclass(frozen=True, kw_only=True)
class Scale:
    pixels: int = 224
    batch_size: int = 128
    epoch_batches: int = 300
    repeats: int = 3  # Whole epochs of the best stock loader and of the tuned one, in turn.
    part_seconds: float = 2  # For each other loader, once its workers have started.
    budget: float = 30


def training(name: str, device: torch.device) -> tuple[Step, list[Any]]:
    """A step, and what it changes."""
    torch.backends.cudnn.benchmark = True
    layout = torch.channels_last if device.type == "cuda" else torch.contiguous_format
    model = models.get_model(name).to(device, memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step(batch: Any) -> None:
        images, labels = (part.to(device, non_blocking=True) for part in batch)
        with torch.autocast("cuda", torch.bfloat16, enabled=device.type == "cuda"):
            scores = model(images.contiguous(memory_format=layout))
            loss = torch.nn.functional.cross_entropy(scores, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step, [model, optimizer]


@dataclass
class Timer:
    step: Step
    device: Device

    def whole(self, batches: Iterable[Any]) -> dict[str, Any]:
        """With the time that workers take to start and to end."""
        samples = 0
        self.device.synchronize()
        with self.device.open_card() as card, card.watch() as reading:
            start = time.perf_counter()
            for batch in batches:
                self.step(batch)
                samples += len(batch[1])
            self.device.synchronize()
            seconds = time.perf_counter() - start
        return {"rate": samples / seconds, "utilization": reading.utilization_percent}

    def part(self, loader: DataLoader, seconds: float) -> dict[str, Any]:
        """The steady pace. Workers finish their batches at about the same time, so this counts
        whole rounds of one batch from each, and leaves out the first two."""
        batches, workers = iter(loader), max(1, loader.num_workers)
        for batch in itertools.islice(batches, 2 * workers):
            self.step(batch)

        def rounds() -> Iterable[Any]:
            end = time.perf_counter() + seconds
            for count, batch in enumerate(batches, 1):
                yield batch
                if count % workers == 0 and time.perf_counter() > end:
                    return

        return self.whole(rounds())


def described(loader: DataLoader, reuse_buffers: bool = False) -> str:
    parts = [f"{loader.num_workers} workers"]
    if loader.prefetch_factor not in (None, 2):
        parts.append(f"prefetch {loader.prefetch_factor}")
    if loader.pin_memory:
        parts.append("pinned")
    if reuse_buffers:
        parts.append("reused buffers")
    return ", ".join(parts)


def repeated_images(root: Path, scale: Scale) -> Dataset:
    images = datasets.ImageFolder(root, augmentation(scale.pixels))
    count = scale.batch_size * scale.epoch_batches
    return Subset(images, [index % len(images) for index in range(count)])


def row(name: str, settings: str, timed: str, runs: list[dict[str, Any]], ceiling: float) -> str:
    rates = [run["rate"] for run in runs]
    rate = statistics.mean(rates)
    spread = f" ({min(rates):,.0f} to {max(rates):,.0f})" if len(rates) > 1 else ""
    percents = [run["utilization"] for run in runs]
    utilization = "not measured" if None in percents else f"{statistics.mean(percents):.0f}%"
    cells = [name, settings, timed, f"{rate:,.0f}{spread}", f"{rate / ceiling:.0%}", utilization]
    return f"| {' | '.join(cells)} |"


def compare_loaders(root: Path, model: str, scale: Scale, once: Callable[..., Any]) -> list[str]:
    """The lines of a report. `once(name, measure, *arguments)` takes each measurement."""
    device = Device(find_device(None))
    dataset = repeated_images(root, scale)
    step, restore = training(model, device.place)
    timer = Timer(step, device)

    def stock(workers: int, **settings: Any) -> DataLoader:
        return DataLoader(dataset, scale.batch_size, True, num_workers=workers, **settings)

    def part(loader: DataLoader, reuse_buffers: bool = False) -> dict[str, Any]:
        kind = "stock" if mark_of(loader) is None else "speedtune"
        name = f"{model}/{kind}/{described(loader, reuse_buffers)}"
        return once(name, timer.part, loader, scale.part_seconds)

    def tune() -> dict[str, Any]:
        result = speedtune.tune(
            stock(0), step=step, restore=restore, budget=scale.budget, cache=False
        )
        names = ("num_workers", "prefetch_factor", "pin_memory", "reuse_buffers")
        return {
            "pick": {name: getattr(result.config, name) for name in names},
            "seconds": result.seconds,
            "rate": result.samples_per_second or math.nan,
            "warnings": result.warnings,
        }

    def picked(pick: dict[str, Any]) -> DataLoader:
        """As `auto` builds it, with the checks that keep the training the same."""
        config = speedtune.Config(
            **pick, batch_size=scale.batch_size, sampling="random", baseline={"num_workers": 0}
        )
        return config.loader(dataset)

    batch = [each.to(device.place) for each in next(iter(stock(0)))]
    timer.whole([batch] * 5)
    count = math.ceil(scale.part_seconds * timer.whole([batch] * 5)["rate"] / scale.batch_size)
    alone = once(f"{model}/alone", timer.whole, [batch] * count)

    tuning = once(f"{model}/tuning", tune)
    tuned = picked(tuning["pick"])
    reuses = tuning["pick"]["reuse_buffers"]

    cpus = float(fingerprint()["cpus"])
    counts = sorted({min(64, math.ceil(share * cpus)) for share in WORKERS_PER_CPU})
    grid = [stock(count, pin_memory=pin) for count in counts for pin in (False, True)]
    best = max(grid, key=lambda loader: part(loader)["rate"])
    grid.append(stock(best.num_workers, pin_memory=best.pin_memory, prefetch_factor=4))
    best = max(grid, key=lambda loader: part(loader)["rate"])
    own_grid = [
        picked({"num_workers": count, "pin_memory": True, "reuse_buffers": True})
        for count in counts
    ]
    own_best = max(own_grid, key=lambda loader: part(loader, True)["rate"])

    epochs: dict[str, list[dict[str, Any]]] = {"stock": [], "tuned": []}
    for repeat in range(scale.repeats):
        for name, loader in [("stock", best), ("tuned", tuned)][:: (-1) ** repeat]:
            epochs[name].append(once(f"{model}/epoch/{name}/{repeat}", timer.whole, loader))

    rows = [
        ("the step alone", "a batch on the GPU", "steady", [alone]),
        ("torch's default", described(stock(0)), "steady", [part(stock(0))]),
        ("4 workers", described(stock(4)), "steady", [part(stock(4))]),
        ("best stock", described(best), "steady", [part(best)]),
        ("best with reuse", described(own_best, True), "steady", [part(own_best, True)]),
        ("tuned", described(tuned, reuses), "steady", [part(tuned, reuses)]),
        ("best stock", described(best), "epochs", epochs["stock"]),
        ("tuned", described(tuned, reuses), "epochs", epochs["tuned"]),
    ]
    return [
        f"{model} at {scale.pixels} pixels, on {len(dataset):,} JPEGs in batches of "
        f"{scale.batch_size}.",
        "",
        "| loader | settings | timed | samples/s | of the step alone | GPU utilization |",
        "| --- " * 6 + "|",
        *(row(*each, ceiling=alone["rate"]) for each in rows),
        "",
        f"speedtune took {tuning['seconds']:.0f} s and reported {tuning['rate']:,.0f} samples/s.",
        *tuning["warnings"],
    ]


def machine_line() -> str:
    machine = fingerprint()
    cpu = f"{machine['cpus']:g} of {machine['cpu']}"
    return f"GPU: {machine['gpu']}. CPU: {cpu}. torch {torch.__version__}."


if __name__ == "__main__":
    from workloads import photo_folder

    record = Record("gpu-loaders")
    for name in sys.argv[1:] or ["resnet50", "resnet18"]:
        print(*compare_loaders(photo_folder(1200), name, Scale(), record.once), sep="\n")
    print(machine_line())
