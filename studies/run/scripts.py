"""What `speedtune run` gains on a slow script, and costs a well-tuned one.

    python -m studies.run.scripts

Each script has 5 ms samples, batch 25 and a 20 ms step. A run resumes from
studies/results/scripts.jsonl.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from statistics import mean, stdev

from studies.tools.stopwatch import Record

REPEATS = 9  # Single runs differ by more than the 2% in question.


def train(workers: int, epochs: int) -> None:
    from torch.utils.data import DataLoader
    from workloads import Waits

    loader = DataLoader(Waits([0.005] * 4000, (64,)), 25, shuffle=True, num_workers=workers)
    times = []
    for _ in range(epochs):
        start = time.perf_counter()
        for _ in loader:
            time.sleep(0.02)
        times.append(time.perf_counter() - start)
    print(json.dumps(times))


def launch(tuned: bool, workers: int, epochs: int) -> dict:
    tuner = ["-m", "speedtune", "run"] if tuned else []
    command = [sys.executable, *tuner, "-m", __spec__.name, workers, epochs]
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    return {"seconds": time.perf_counter() - start, "epochs": json.loads(done.stdout)}


def main() -> None:
    record = Record("scripts")
    plain = record.once("slow/plain", launch, False, 0, 2)["epochs"]
    for name in ("first", "second"):
        tuned = record.once(f"slow/{name}", launch, True, 0, 3)["epochs"]
        print(f"{name} run: first epoch {tuned[0]:.1f} s against {plain[0]:.1f} s, ", end="")
        print(f"later ones {plain[1] / mean(tuned[1:]):.2f}x faster")
    launch(True, 8, 6)  # Fills the cache.
    for repeat in range(REPEATS):
        for tuned in (False, True)[:: (-1) ** repeat]:
            record.once(f"good/{tuned}/{repeat}", launch, tuned, 8, 6)
    runs = [record.under(f"good/{tuned}").values() for tuned in (False, True)]
    for label, seconds in (
        ("process", lambda r: r["seconds"]),
        ("epochs", lambda r: sum(r["epochs"])),
    ):
        before, after = (mean(map(seconds, each)) for each in runs)
        error = stdev(seconds(b) - seconds(a) for a, b in zip(*runs, strict=True)) / REPEATS**0.5
        change = f"{after / before - 1:+.1%}, standard error {error / before:.1%}"
        print(f"well tuned, {label}: {before:.2f} s to {after:.2f} s ({change})")


if __name__ == "__main__":
    if sys.argv[1:]:
        train(*map(int, sys.argv[1:]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["SPEEDTUNE_CACHE_DIR"] = folder
            main()
