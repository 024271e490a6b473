"""Judges speedtune's picks, and those of other methods, against a grid of whole epochs.

    python -m studies.search.picks [--rivals] [WORKLOAD ...]

--rivals adds the other tuners.
Each workload runs in its own process. A run resumes from studies/results/picks.jsonl; delete that
to start over. At the end it prints its tables for docs/benchmarks.md and draws its plot.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any
from unittest import mock

from workloads import WORKLOADS, Flaky, Workload

import speedtune
from speedtune.search.sampler import candidates, cheapest_of_best
from studies.search import picks_report, rivals
from studies.search.picks_grid import GRID, name_of
from studies.tools.stopwatch import Record, epoch_rate

SEEDS, RANDOM_SEEDS, REPEATS, FROM_BEST = 5, 2, 3, 4
NEAR = 0.8  # Picks above this share of the grid's best are timed again, interleaved.


def _timed(method: Callable[..., dict[str, Any]], workload: Workload, *arguments: Any) -> Any:
    start = time.perf_counter()
    # The rivals would end at a failed read, and so have no pick to judge.
    is_spared = method is not tuned and isinstance(workload.dataset, Flaky)
    with nullcontext() if is_spared else workload.trouble():
        return {**method(workload, *arguments), "seconds": time.perf_counter() - start}


def _tune(workload: Workload, own: tuple[int, int] = (0, 2), cache: bool = False) -> Any:
    # Stock settings only: whole-batch indexing and reused buffers are judged in faster.py.
    with mock.patch("speedtune.loading.build.can_index_batches", return_value=False):
        arguments = {"step": workload.step, "restore": workload.restore, "verbose": False}
        return speedtune.tune(workload.loader(*own), cache=cache, reuse_buffers=False, **arguments)


def _pick(settings: Any) -> list[int]:
    return [settings.num_workers, settings.prefetch_factor or 2]


def tuned(workload: Workload, *arguments: Any) -> dict[str, Any]:
    result = _tune(workload, *arguments)
    return {
        "pick": _pick(result.config),
        "claimed": result.samples_per_second,
        "interval": result.samples_per_second_interval,
        "speedup": result.speedup,
        "cached": result.cached,
        "trials": [[*_pick(t), t.samples_per_second] for t in result.trials if not t.failure],
    }


def model_alone(workload: Workload) -> dict[str, Any]:
    """The pipeline model's favourite after the probe, with no trial to correct it."""
    found = {}

    def stop(runner: Any, explores: bool) -> None:
        best = cheapest_of_best(runner.history, candidates(runner.history))
        found.update(pick=_pick(best), claimed=runner.history.forecast.expected(best))
        raise StopIteration

    with mock.patch("speedtune.search.explore._search", stop), suppress(StopIteration):
        _tune(workload)
    return found


def measure(name: str, with_rivals: bool) -> None:
    workload, record = WORKLOADS[name](), Record("picks")

    def once(key: str, function: Callable[..., Any], *arguments: Any) -> Any:
        return record.once(f"{name}/{key}", function, *arguments)

    def epoch(key: str, pick: str) -> float:
        loader = workload.loader(*map(int, pick.split(",")))
        return once(key, epoch_rate, loader, workload.step)

    grid = {pick: epoch(f"grid/{pick}", pick) for pick in map(name_of, GRID[name])}
    once("tuned/model alone/0", _timed, model_alone, workload)
    # The first tune also fills the cache.
    ours = [
        once(f"tuned/speedtune/{seed}", _timed, tuned, workload, (0, 2), seed == 0)
        for seed in range(SEEDS)
    ]
    once("again", _timed, tuned, workload, (0, 2), True)
    seconds = statistics.median(run["seconds"] for run in ours)
    if with_rivals:
        once("tuned/plain TPE/0", _timed, rivals.plain_tpe, workload, 0)
        once("tuned/loadtune/0", _timed, rivals.loadtune, workload)
        for n in range(RANDOM_SEEDS):
            once(f"tuned/random search/{n}", _timed, rivals.random_search, workload, n, seconds)

    own = {name_of(run["pick"]) for run in ours}
    for pick in {name_of(run["pick"]) for run in record.under(f"{name}/tuned").values()} - own:
        if pick not in grid:
            grid[pick] = epoch(f"grid/{pick}", pick)
    ranked = sorted(grid, key=grid.__getitem__, reverse=True)
    contenders = sorted(own | {pick for pick in ranked[:2] if grid[pick] > NEAR * grid[ranked[0]]})
    for repeat in range(REPEATS):
        for pick in contenders[:: (-1) ** repeat]:
            epoch(f"repeats/{pick}/{repeat}", pick)

    def mean(pick: str) -> float:
        return statistics.harmonic_mean(record.under(f"{name}/repeats/{pick}").values())

    best = tuple(map(int, max(contenders, key=mean).split(",")))
    for seed in range(FROM_BEST):
        once(f"from best/{seed}", _timed, tuned, workload, best)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    flags = [each for each in sys.argv[1:] if each == "--rivals"]
    names = [each for each in sys.argv[1:] if each not in flags]
    if len(names) == 1:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["SPEEDTUNE_CACHE_DIR"] = folder
            measure(names[0], bool(flags))
    else:
        for each in names or WORKLOADS:
            subprocess.run([sys.executable, "-m", __spec__.name, *flags, each], check=True)
        picks_report.main()
