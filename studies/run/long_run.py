"""One long script under `speedtune run`, whose storage and step change now and then.

    python -m studies.run.long_run [MINUTES]

Samples and steps only sleep. For each phase it prints the workers, the pace against the step's own,
the changes of workers, and what the script and its workers hold at the phase's end.
"""

import itertools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time

import psutil
import torch
from torch.utils.data import DataLoader, get_worker_info

BATCH = 8
# Seconds for a sample and for a step. An hour goes through them three times.
PHASES = [(0.006, 0.025), (0.04, 0.025), (0.04, 0.1), (0.002, 0.025)]
ROUNDS = 3


class Storage:
    def __init__(self) -> None:
        self.latency = multiprocessing.RawValue("d", 0.0)

    def __len__(self) -> int:
        return 500 * BATCH

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        time.sleep(self.latency.value)
        return torch.zeros(3, 64, 64), getattr(get_worker_info(), "num_workers", 0)


def train(minutes: float) -> None:
    data, me = Storage(), psutil.Process()
    loader = DataLoader(data, BATCH, shuffle=True)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    print("sample, step | workers | pace / step | changes: all, last at batch | MiB | descriptors")
    for latency, step in PHASES * ROUNDS:
        data.latency.value = latency
        began, counts = time.perf_counter(), []
        while (seconds := time.perf_counter() - began) < 60 * minutes / ROUNDS / len(PHASES):
            counts.append(int(next(batches)[1][0]))
            time.sleep(step)
        changes = [at for at in range(1, len(counts)) if counts[at] != counts[at - 1]]
        print(
            f"{latency * 1000:g} ms, {step * 1000:g} ms | {counts[-1]} | "
            f"{seconds / len(counts) / step:.2f} | {len(changes)}, {max(changes, default=0)} of "
            f"{len(counts)} | {me.memory_info().rss / 2**20:.0f} | {me.num_fds()}",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["train"]:
        train(float(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            command = ["-m", "speedtune", "run", "-m", __spec__.name, "train", *sys.argv[1:2], "60"]
            environment = os.environ | {"SPEEDTUNE_CACHE_DIR": folder}
            subprocess.run([sys.executable, *command], env=environment, check=True)
