"""What it costs to check each batch, as a share of a batch that takes 10 ms.

    python -m studies.run.guards

A plain DataLoader and a guarded one, each with two workers, take turns for an epoch each. What
counts is the training process's time in next(), without torch's exchange with the workers. That is
the same work for both, and varies by more than the checks cost. The step either computes or sleeps.
A run resumes from studies/results/guards.jsonl.
"""

import itertools
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils.data import DataLoader, dataloader
from torchvision import transforms

import speedtune
from speedtune._compat import workers
from speedtune.script.hooks import Hooks
from speedtune.script.monitor import Phase
from studies.tools.stopwatch import Record

BATCH_SECONDS, BATCHES, BATCH, REPEATS = 0.01, 400, 16, 7
Step = Callable[[], None]


class Catalogue:
    """It holds what real datasets do: a long list of files, labels, a table and transforms."""

    def __init__(self) -> None:
        self.files = [(f"photos/{index}.jpg", index % 10) for index in range(200_000)]
        self.labels, self.table = torch.arange(200_000), np.ones((50_000, 64), np.float32)
        self.transform = transforms.Compose([transforms.Normalize([0.5], [0.5])])

    def __len__(self) -> int:
        return BATCHES * BATCH

    def __getitem__(self, index: int) -> Any:
        image = torch.from_numpy(self.table[index : index + 64].copy())[None]
        return self.transform(image), self.labels[index], self.files[index][1]


def computes() -> None:
    end, weights = time.perf_counter() + BATCH_SECONDS, torch.ones(64, 64)
    while time.perf_counter() < end:
        (weights @ weights).relu_()


def sleeps() -> None:
    time.sleep(BATCH_SECONDS)


@contextmanager
def timing_torch() -> Iterator[list[float]]:
    """Collects the time that torch takes to ask its workers for a batch, and to receive one."""
    times: list[float] = []

    def timed(stock: Callable[..., Any]) -> Callable[..., Any]:
        def method(*arguments: Any) -> Any:
            start, known = time.perf_counter(), len(times)
            try:
                return stock(*arguments)
            finally:
                times[known:] = [time.perf_counter() - start]

        return method

    kind = dataloader._MultiProcessingDataLoaderIter
    methods = {name: timed(getattr(kind, name)) for name in ("_next_data", "_get_data")}
    send_task = mock.patch.object(workers, "send_task", timed(workers.send_task))
    with mock.patch.multiple(kind, **methods), send_task:
        yield times


def seconds_in_next(loader: Iterable[Any], step: Step) -> float:
    """The mean for a batch, less torch's own part, once the workers have started."""
    with timing_torch() as in_torch:
        batches, times = iter(loader), []
        while True:
            in_torch.clear()
            start = time.perf_counter()
            batch = next(batches, None)
            if batch is None:
                return statistics.mean(times[10:])
            times.append(time.perf_counter() - start - sum(in_torch))
            del batch
            step()


def plain(dataset: Any, step: Step) -> float:
    return seconds_in_next(DataLoader(dataset, BATCH, shuffle=True, num_workers=2), step)


def from_auto(dataset: Any, step: Step) -> float:
    config = speedtune.Config(2, batch_size=BATCH, sampling="random", baseline={"num_workers": 0})
    return seconds_in_next(config.loader(dataset), step)


def under_run(dataset: Any, step: Step) -> float:
    hooks = Hooks(cache=False)
    hooks.install()
    try:
        loader = DataLoader(dataset, BATCH, shuffle=True)
        monitor = hooks.registry.reviewer_of(loader).monitor
        monitor.apply(monitor.own.but(num_workers=2), "set by the study")
        monitor.enter(Phase.STEADY)
        seconds = seconds_in_next(loader, step)
        assert monitor.has_differed and monitor.settings.num_workers == 2, (
            "It did not keep its workers."
        )
        return seconds
    finally:
        hooks.uninstall()


def main() -> None:
    record, dataset = Record("guards"), Catalogue()
    torch.set_num_threads(1)
    ways = [plain, from_auto, under_run]
    for step in (computes, sleeps):
        for repeat in range(REPEATS):
            for way in ways[:: (-1) ** repeat]:
                record.once(f"{step.__name__}/{way.__name__}/{repeat}", way, dataset, step)
    for step, way in itertools.product((computes, sleeps), ways[1:]):
        base, own = (record.under(f"{step.__name__}/{each.__name__}") for each in (plain, way))
        shares = [(own[repeat] - base[repeat]) / BATCH_SECONDS for repeat in own]
        error = statistics.stdev(shares) / REPEATS**0.5
        cost = f"{statistics.mean(shares):+.2%} (standard error {error:.2%})"
        print(f"the step {step.__name__}, {way.__name__}: {cost}")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This DataLoader will create")
    main()
