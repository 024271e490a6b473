"""Times whole training scripts on a GPU: plain, under `speedtune run`, and under it once more.

    python -m studies.gpu.scripts [KIND ...]

The scripts are in train.py. A run resumes from studies/results/gpu-scripts.jsonl.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from workloads import photo_folder

from studies.gpu.loaders import machine_line
from studies.tools.stopwatch import Record

BATCH_SIZE = 128
# In an epoch. The Trainer has no workers, so its plain run takes as long with fewer.
BATCHES = {"plain": 160, "compiled": 160, "lightning": 160, "transformers": 50}


def launch(kind: str, batches: int, cache: str | None = None) -> dict[str, Any]:
    """Under `speedtune run` if there is a folder for its cache."""
    tuner = ["-m", "speedtune", "run"] if cache else []
    script = ["-m", "studies.gpu.train", kind, photo_folder(1200), batches, BATCH_SIZE]
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *tuner, *map(str, script)],
        env={**os.environ, "SPEEDTUNE_CACHE_DIR": cache or ""},
        capture_output=True,
        text=True,
    )
    seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(done.stderr)
    return {
        "seconds": seconds,
        "said": [line for line in done.stderr.splitlines() if line.startswith("speedtune")],
        "losses": done.stdout.splitlines()[-1],  # As text, which the record does not round.
    }


def launch_twice(kind: str) -> list[dict[str, Any]]:
    """With an empty cache, and then with what the first run has left there."""
    with tempfile.TemporaryDirectory() as cache:
        return [launch(kind, BATCHES[kind], cache) for _ in range(2)]


def compare(kind: str, record: Record) -> str:
    plain = record.once(f"{kind}/plain", launch, kind, BATCHES[kind])
    cells = [kind, f"{plain['seconds']:.1f} s"]
    runs = record.once(f"{kind}/tuned", launch_twice, kind)
    for run in runs:
        print(*run["said"], sep="\n")
        cells.append(f"{run['seconds']:.1f} s ({plain['seconds'] / run['seconds']:.2f}x)")
    is_same = all(run["losses"] == plain["losses"] for run in runs)
    cells.append(f"all {len(json.loads(plain['losses']))} equal" if is_same else "different")
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    record = Record("gpu-scripts")
    kinds = sys.argv[1:] or list(BATCHES)
    photo_folder(1200)
    with ThreadPoolExecutor() as pool:  # Fills the page cache and the compiler's.
        list(pool.map(launch, kinds, [1] * len(kinds)))
    rows = [compare(kind, record) for kind in kinds]
    print("| script | plain | first run | second run | losses |", "| --- " * 5 + "|", sep="\n")
    print(*rows, machine_line(), sep="\n")
