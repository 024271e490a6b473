"""Other ways to choose workers and prefetch. Each returns its pick and the rate that it claims."""

import itertools
import random
import time
from typing import Any

import optuna
import torch
from workloads import Workload

WORKERS = [0, 1, 2, 4, 8, 16, 32, 64]
PREFETCH = [2, 8, 32]


def ten_batches(workload: Workload, workers: int, prefetch: int) -> float:
    """The usual short trial: skip the first batch, then time ten."""
    batches = iter(workload.loader(workers, prefetch))
    next(batches)
    samples, start = 0, time.perf_counter()
    for batch in itertools.islice(batches, 10):
        if workload.step:
            workload.step(batch)
        samples += len(batch[1])
    return samples / (time.perf_counter() - start)


def plain_tpe(workload: Workload, seed: int) -> dict[str, Any]:
    """Twenty trials of Optuna's default sampler."""

    def objective(trial: optuna.Trial) -> float:
        workers = WORKERS[trial.suggest_int("workers", 0, len(WORKERS) - 1)]
        prefetch = PREFETCH[trial.suggest_int("prefetch", 0, len(PREFETCH) - 1)]
        trial.set_user_attr("pick", [workers, prefetch])
        return ten_batches(workload, workers, prefetch)

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(objective, n_trials=20)
    return {"pick": study.best_trial.user_attrs["pick"], "claimed": study.best_value}


def random_search(workload: Workload, seed: int, seconds: float) -> dict[str, Any]:
    """Settings in random order until the time is up; the last trial may overrun."""
    settings = list(itertools.product(WORKERS, PREFETCH))
    random.Random(seed).shuffle(settings)
    rates, end = {}, time.perf_counter() + seconds
    while settings and time.perf_counter() < end:
        pick = settings.pop()
        rates[pick] = ten_batches(workload, *pick)
    best = max(rates, key=rates.__getitem__)
    return {"pick": list(best), "claimed": rates[best]}


def loadtune(workload: Workload) -> dict[str, Any]:
    """loadtune with its defaults. Only the workers and prefetch of its pick are judged."""
    import loadtune

    def train_step(model: Any, optimizer: Any, batch: Any, device: Any) -> torch.Tensor:
        if workload.step:
            workload.step(batch)
        return torch.zeros(())

    wrapped = loadtune.Workload(
        "benchmark",
        lambda: workload.dataset,
        lambda: torch.nn.Linear(1, 1),
        train_step,
        lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
        workload.batch_size,
        workload.collate_fn,
    )
    threads = torch.get_num_threads()
    result = loadtune.tune(wrapped, verbose=False)
    torch.set_num_threads(threads)
    if result.speedup <= 1:
        return {"pick": [0, 2], "claimed": result.baseline.throughput}
    knobs = result.best.knobs
    return {
        "pick": [knobs.num_workers, knobs.prefetch_factor or 2],
        "claimed": result.best.throughput,
    }
