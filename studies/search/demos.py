"""Runs the demo ten times in a row, and checks each gain against real epochs.

    python -m studies.search.demos

A run resumes from studies/results/demos.jsonl.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import harmonic_mean
from typing import Any

from speedtune import Config
from speedtune.sources.demo import write_demo_images
from speedtune.sources.images import ImageFolder, augmentation
from studies.tools.stopwatch import Record, epoch_rate

DEMOS, REPEATS = 10, 2


def demo(images: ImageFolder) -> dict[str, Any]:
    command = [sys.executable, "-m", "speedtune", "auto", "--quiet", "--json"]
    result = json.loads(subprocess.check_output(command))
    names = ("batch_size", "num_workers", "prefetch_factor", "reuse_buffers")
    both = [{name: result[role][name] for name in names} for role in ("baseline", "config")]
    rates: list[list[float]] = [[], []]
    for repeat in range(REPEATS):
        for at in (0, 1)[:: (-1) ** repeat]:
            rates[at].append(epoch_rate(Config(**both[at]).loader(images, shuffle=True)))
    real = harmonic_mean(rates[1]) / harmonic_mean(rates[0])
    claimed = {name: result[name] for name in ("speedup", "speedup_interval", "seconds")}
    return {"real": real, **claimed, "pick": both[1]}


def main() -> None:
    record = Record("demos")
    with tempfile.TemporaryDirectory() as folder:
        write_demo_images(Path(folder))
        images = ImageFolder(folder, augmentation(224))
        runs = [record.once(str(number), demo, images) for number in range(DEMOS)]
    gains = [run for run in runs if run["speedup"] > 1]
    covered = sum(r["speedup_interval"][0] <= r["real"] <= r["speedup_interval"][1] for r in gains)
    print(f"{len(gains)} of {DEMOS} confirmed a gain; its interval held the real one in {covered}")
    for name in ("speedup", "real", "seconds"):
        values = [run[name] for run in gains]
        print(f"{name}: {min(values):.2f} to {max(values):.2f}")


if __name__ == "__main__":
    main()
