"""Checks speedtune on a real GPU: `make gpu-check`. It downloads no data and no weights.

It runs the tests marked `gpu`, then trains ResNet-50 on generated JPEGs with four loaders, and
writes one table. With --emulated it runs on the emulated accelerator, at a size that suits a CPU.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset

import speedtune
from speedtune.machine.device import Device, find_device
from speedtune.machine.fingerprint import fingerprint
from speedtune.sources.demo import write_demo_images
from speedtune.sources.images import ImageFolder, augmentation
from speedtune.sources.models import image_training

STUDIES = Path(__file__).parent
SUPPORT = STUDIES.parent / "tests/support"
TESTS_SECONDS = 170


@dataclass(frozen=True)
class Scale:
    pixels: int
    batch_size: int
    epoch_seconds: float  # At the speed of the step alone. A slower epoch ends at three times this.
    budget: float


@dataclass(frozen=True)
class Timed:
    rate: float
    utilization_percent: float | None
    is_whole: bool


def run_tests(emulated: bool) -> tuple[bool, str]:
    """Whether they passed, and pytest's last line."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/machine/test_gpu.py"]
    try:
        done = subprocess.run(
            [*command, *["-p", "emulator"] * emulated],
            cwd=STUDIES.parent,
            env={**os.environ, "PYTHONPATH": str(SUPPORT)},
            capture_output=True,
            text=True,
            timeout=TESTS_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return False, f"not finished after {TESTS_SECONDS} s"
    print(done.stdout, done.stderr, file=sys.stderr)
    return done.returncode == 0, done.stdout.strip().rpartition("\n")[2].strip("= ")


def time_epoch(batches: Any, step: Any, device: Device, seconds: float) -> Timed:
    samples, is_whole = 0, True
    device.synchronize()
    with device.open_card() as card, card.watch() as reading:
        start = time.perf_counter()
        for batch in batches:
            step(batch)
            samples += len(batch[1])
            if not (is_whole := time.perf_counter() - start < seconds):
                break
        device.synchronize()
        took = time.perf_counter() - start
    return Timed(samples / took, reading.utilization_percent, is_whole)


def compare_loaders(root: Path, device: Device, scale: Scale) -> list[str]:
    write_demo_images(root)
    images, size = ImageFolder(root, augmentation(scale.pixels)), scale.batch_size
    training = image_training("resnet50", len(images.classes), scale.pixels, device.place)
    step, batch = training["step"], next(iter(DataLoader(images, size)))
    time_epoch([batch] * 3, step, device, math.inf)
    alone = time_epoch([batch] * 20, step, device, scale.epoch_seconds / 3).rate
    count = size * max(4, round(alone * scale.epoch_seconds / size))
    dataset = Subset(images, [index % len(images) for index in range(count)])

    def loader(workers: int, pin: bool = False) -> DataLoader:
        return DataLoader(dataset, size, shuffle=True, num_workers=workers, pin_memory=pin)

    def timed(batches: DataLoader, patience: float = 3) -> Timed:
        return time_epoch(batches, step, device, patience * scale.epoch_seconds)

    result = speedtune.tune(loader(0), budget=scale.budget, cache=False, **training)
    cpus = math.ceil(float(fingerprint()["cpus"]))
    counts = sorted({min(64, max(1, round(share * cpus))) for share in (0.25, 0.5, 1, 1.5)})
    grid = [loader(workers, pin) for workers in counts for pin in (False, True)]
    loaders = {
        "default": loader(0),
        "4 workers": loader(4),
        "grid best": max(grid, key=lambda each: timed(each, 2).rate),
        "tuned": result.loader(),
    }
    lines = ["| loader | workers | prefetch | pinned | samples/s | GPU utilization |"]
    lines.append("| --- " * 6 + "|")
    for name, each in loaders.items():
        found = timed(each)
        percent = found.utilization_percent
        cells = [name, each.num_workers, each.prefetch_factor or "-"]
        cells += ["yes" if each.pin_memory else "no"]
        cells += [f"{found.rate:,.0f}" + " (part of an epoch)" * (not found.is_whole)]
        cells += ["not measured" if percent is None else f"{percent:.0f}%"]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return [
        f"ResNet-50 at {scale.pixels} pixels, on {count:,} JPEGs in batches of {size}.",
        *("", *lines, ""),
        f"speedtune took {result.seconds:.0f} s and reported "
        f"{result.samples_per_second or math.nan:,.0f} samples/s.",
        *result.warnings,
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulated", action="store_true")
    parser.add_argument("--output", type=Path, default=STUDIES / "results/gpu-check.md")
    options, began = parser.parse_args(), time.perf_counter()
    if options.emulated:
        sys.path.append(str(SUPPORT))
        import_module("emulator")
    device = Device(find_device(None))
    if not device.accelerated:
        print("torch finds no GPU here. Without one, pass --emulated.", file=sys.stderr)
        return 2
    passed, summary = run_tests(options.emulated)
    scale = Scale(32, 2, 1, 15) if options.emulated else Scale(224, 64, 7, 30)
    with tempfile.TemporaryDirectory() as folder:
        table = compare_loaders(Path(folder), device, scale)
    machine = fingerprint()
    lines = [
        f"GPU: {machine['gpu']}. CPU: {machine['cpus']:g} of {machine['cpu']}. "
        f"torch {torch.__version__}.",
        *table,
        f"The gpu tests: {summary}. The whole check took {time.perf_counter() - began:.0f} s.",
    ]
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text("\n".join(lines) + "\n")
    print(*lines, f"Wrote {options.output}.", sep="\n")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
