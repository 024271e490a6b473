"""What speedtune's own ways to load gain over the best stock loader, in whole epochs.

    python -m studies.loading.faster [text tensors remote hdf5 planning]
    python -m studies.loading.faster [volumes_numpy volumes_torch clips]
    python -m studies.loading.faster [detection graphs varying memory picks]

The last two groups need studies/requirements-libraries.txt. Each study runs in its own process, and
a run resumes from studies/results/faster.jsonl.
"""

import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path
from statistics import harmonic_mean
from typing import Any

import numpy as np
import torch
import workloads
from torch.utils.data import DataLoader

import speedtune
from studies.loading import reuse
from studies.tools.stopwatch import Record, epoch_rate

RECORD = Record("faster")


def race(name: str, loaders: dict[str, DataLoader], step: Any = None) -> None:
    """Three interleaved epochs of each."""
    for repeat in range(3):
        for label in list(loaders)[:: (-1) ** repeat]:
            RECORD.once(f"{name}/{label}/{repeat}", epoch_rate, loaders[label], step)
    rates = {label: harmonic_mean(RECORD.under(f"{name}/{label}").values()) for label in loaders}
    for label, rate in rates.items():
        print(f"| {name} | {label} | {rate:,.0f} | {rates['speedtune'] / rate:.2f}x |")


def tuned(name: str, loader: DataLoader, **arguments: Any) -> DataLoader:
    def tune() -> dict[str, Any]:
        result = speedtune.tune(loader, cache=False, verbose=False, **arguments)
        return {
            "settings": result.config.values(),
            "seconds": result.seconds,
            "notes": result.notes,
        }

    found = RECORD.once(f"{name}/tuned", tune)
    config = speedtune.Config(**found["settings"])
    print(f"{name}: {config.describe()} in {found['seconds']:.0f} s")
    return config.loader(loader)


def pad_to_maximum(samples: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, labels = workloads.pad(samples)
    return torch.nn.functional.pad(tokens, (0, 256 - tokens.shape[1])), labels


def text() -> None:
    from transformers.trainer_pt_utils import LengthGroupedSampler

    work = workloads.text()
    grouped = LengthGroupedSampler(32, lengths=[len(tokens) for tokens, _ in work.dataset])
    loaders = {
        "padded to the maximum": DataLoader(work.dataset, 32, True, collate_fn=pad_to_maximum),
        "padded per batch": work.loader(),
        "transformers": DataLoader(work.dataset, 32, sampler=grouped, collate_fn=workloads.pad),
        "speedtune": tuned(
            "text", work.loader(), sampling="auto", step=work.step, restore=work.restore
        ),
    }
    race("text", loaders, work.step)


def tensors() -> None:
    work = workloads.tensors()
    race("tensors", {"0 workers": work.loader(), "speedtune": tuned("tensors", work.loader())})


def remote() -> None:
    work = workloads.remote()
    loaders = {f"{workers} workers": work.loader(workers) for workers in (48, 64)}
    race("remote", {**loaders, "speedtune": tuned("remote", work.loader(), fetch_threads="auto")})


class Hdf5Rows:
    """16,384 rows of 4 KiB, gzipped in chunks of 64, which is far more than the chunk cache."""

    def __init__(self, path: Path) -> None:
        import h5py

        rows = np.random.default_rng(0).integers(16, size=(len(self), 1024), dtype=np.int32)
        with h5py.File(path, "w") as file:
            file.create_dataset("rows", data=rows, chunks=(64, 1024), compression="gzip")
        self.open, self.rows = lambda: h5py.File(path)["rows"], None

    def __len__(self) -> int:
        return 16_384

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        if self.rows is None:
            self.rows = self.open()
        return self.rows[index], index


def hdf5() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows = Hdf5Rows(Path(folder, "rows.h5"))
        ours = tuned("hdf5", DataLoader(rows, 64, shuffle=True), sampling="auto")
        race(
            "hdf5",
            {"random, 2 workers": DataLoader(rows, 64, True, num_workers=2), "speedtune": ours},
        )


def plan_cost(sampling: str, count: int) -> dict[str, float]:
    """For a whole epoch's batches of indices."""
    lengths = np.random.default_rng(0).lognormal(4, 0.8, count).astype(np.int64) + 1
    config = speedtune.Config(batch_size=32, sampling=sampling)
    batches = config.loader(range(count), lengths=lengths).batch_sampler
    start = time.perf_counter()
    assert sum(map(len, batches)) == count
    seconds = time.perf_counter() - start
    tracemalloc.start()
    next(iter(batches))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"seconds_per_million": seconds * 1e6 / count, "bytes_per_sample": peak / count}


def planning() -> None:
    for sampling in ("bucket", "tokens", "block"):
        for count in (10**6, 10**7):
            print(
                sampling,
                count,
                RECORD.once(f"planning/{sampling}/{count}", plan_cost, sampling, count),
            )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    studies = {each.__name__: each for each in (tensors, remote, hdf5, planning, text)}
    studies |= reuse.STUDIES
    asked = sys.argv[1:]
    names = [name for name in studies if not asked or {name, name.split(":")[0]} & set(asked)]
    if len(names) == 1:
        studies[names[0]]()
    else:
        for name in names:
            subprocess.run([sys.executable, "-m", __spec__.name, name], check=True)
