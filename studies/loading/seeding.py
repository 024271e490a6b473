"""What `reproducible` costs on the photos, measured in turns with and without it.

    python -m studies.loading.seeding

Without workers the two loaders take turns at each batch, and with workers at each epoch. A run
resumes from studies/results/seeding.jsonl.
"""

import time
from statistics import mean, stdev

from workloads import photos

import speedtune
from studies.tools.stopwatch import Record, epoch_rate

PAIRS = 30  # Single epochs differ by far more than the 2% in question.


def loaders(workers: int) -> list:
    dataset = photos().dataset
    config = speedtune.Config(workers, batch_size=32, sampling="random")
    return [config.loader(dataset, reproducible=seeds) for seeds in (False, True)]


def by_batch(pair: int) -> float:
    epochs, seconds = [*map(iter, loaders(0))], [0.0, 0.0]
    for number in range(len(epochs[0])):
        for at in (0, 1)[:: (-1) ** (number + pair)]:
            start = time.perf_counter()
            next(epochs[at])
            seconds[at] += time.perf_counter() - start
    return seconds[1] / seconds[0] - 1


def by_epoch(pair: int) -> float:
    both = loaders(2)
    rates = {at: epoch_rate(both[at]) for at in (0, 1)[:: (-1) ** pair]}
    return rates[0] / rates[1] - 1


def main() -> None:
    record = Record("seeding")
    for workers, measure in ((0, by_batch), (2, by_epoch)):
        costs = [record.once(f"{workers}/{pair}", measure, pair) for pair in range(PAIRS)]
        error = stdev(costs) / PAIRS**0.5
        print(f"{workers} workers: {mean(costs):+.1%} of an epoch, standard error {error:.1%}")


if __name__ == "__main__":
    main()
