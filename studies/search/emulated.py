"""Judges speedtune's picks and rates on the emulated accelerator, against whole epochs.

    python -m studies.search.emulated

A run resumes from studies/results/emulated.jsonl; delete that to start over. At the end it prints
its table for docs/benchmarks.md.
"""

import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
import warnings
from typing import Any

import emulator
import torch
import torch.distributed as dist
from device_workloads import WORKLOADS
from servers import free_port
from torch.utils.data import DataLoader

import speedtune
from studies.tools.stopwatch import Record

TUNES = 3
Pick = tuple[int, int, int | None, bool]  # Batch size, workers, prefetch factor and pinning.


def measure(name: str) -> dict[str, Any]:
    workload = WORKLOADS[name]()
    rows, shared = workload.rows, {"shuffle": True, **workload.arguments}

    def tune() -> dict[str, Any]:
        torch.compiler.reset()  # Each tune has to compile for itself.
        given = {"step": workload.step, "restore": [], "cache": False, "verbose": False}
        result = speedtune.tune(rows, list(workload.batch_sizes), **given, **shared)
        won = result.config
        pick = won.batch_size, won.num_workers, won.prefetch_factor, won.pin_memory
        return {"pick": pick, "claimed": result.samples_per_second, "seconds": result.seconds}

    @functools.cache
    def epoch_rate(pick: Pick) -> float:
        settings = dict(
            zip(("num_workers", "prefetch_factor", "pin_memory"), pick[1:], strict=True)
        )
        loader = DataLoader(rows, pick[0], **settings, **shared)
        if dist.is_initialized():
            dist.barrier()
        start = time.perf_counter()
        try:
            for batch in loader:
                workload.step(batch)
        except torch.OutOfMemoryError:
            return 0.0
        emulator.synchronize()
        return len(rows) / (time.perf_counter() - start)

    tunes = [tune() for _ in range(TUNES)]
    grid = itertools.product(workload.batch_sizes[-3:], workload.workers, (False, True))
    picks = [(size, count, 2 if count else None, pin) for size, count, pin in grid]
    best = max([*picks, *(each["pick"] for each in tunes)], key=epoch_rate)
    tunes = [{**each, "rate": epoch_rate(each["pick"])} for each in tunes]
    return {"best": best, "best_rate": epoch_rate(best), "tunes": tunes}


def in_own_processes(name: str) -> Any:
    count = 2 if name == "two_ranks" else 1
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(count)}
    group |= {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_WORLD_SIZE": str(count)}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", __spec__.name, name],
            env={**os.environ, **group, "RANK": str(rank)},
            stdout=subprocess.PIPE,
        )
        for rank in range(count)
    ]
    return [json.loads(rank.communicate()[0]) for rank in ranks][-1]


def report(results: dict[str, Any]) -> None:
    print("| workload | best epoch, samples/s | picks, share of the best | reported rates, error |")
    print("| --- | --- | --- | --- |")
    shares, errors = [], []
    for name, found in results.items():
        own = [each["rate"] / found["best_rate"] for each in found["tunes"]]
        off = [each["claimed"] / each["rate"] - 1 for each in found["tunes"]]
        cells = ", ".join(f"{n:.1%}" for n in own), ", ".join(f"{n:+.1%}" for n in off)
        print(f"| {name} | {found['best_rate']:.0f} | {' | '.join(cells)} |")
        shares, errors = shares + own, errors + [abs(each) for each in off]
    print(f"\nPicks: mean {statistics.mean(shares):.1%}, worst {min(shares):.1%}.")
    print(f"Rates: mean error {statistics.mean(errors):.1%}, worst {max(errors):.1%}.")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if len(sys.argv) == 2:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            dist.init_process_group("gloo")
        print(json.dumps(measure(sys.argv[1])))
    else:
        record = Record("emulated")
        report({name: record.once(name, in_own_processes, name) for name in WORKLOADS})
