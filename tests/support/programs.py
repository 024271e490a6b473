"""Small training programs, generated from a seed: a sampler, a dataset and a loop.

Each sample is `(index, scale, draw)`. `scale` shows which state it was loaded under, and `draw` is
a random number, or 0.
"""

import itertools
import random
import time
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.utils import data

SIZE, BATCH, EPOCHS = 163, 5, 3
SETTINGS = {"scale": 1}


class Rows(data.Dataset):
    def __init__(self, seconds):
        self.seconds, self.scale = seconds, 1
        self.table, self.weight = np.ones(SIZE, np.int64), torch.ones(300)

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        time.sleep(self.seconds)
        scale = self.scale * SETTINGS["scale"] * self.table[index] * int(self.weight[7])
        return int(index), int(scale), self.draw(index)

    def draw(self, index):
        return 0


def drawing(draw):
    return type("Drawing", (Rows,), {"draw": lambda _, index: draw(index), "__module__": __name__})


class OwnGenerator(Rows):
    def __init__(self, seconds):
        super().__init__(seconds)
        self.rng = np.random.default_rng(0)

    def draw(self, index):
        return int(self.rng.integers(1, 2**40))


class Counting(Rows):
    reads = 0

    def draw(self, index):
        self.reads += 1
        return self.reads


class Stream(data.IterableDataset):
    def __init__(self, seconds):
        self.rows = Rows(seconds)

    def indices(self):
        me = data.get_worker_info()
        return range(me.id, SIZE, me.num_workers) if me else range(SIZE)

    def __iter__(self):
        for index in self.indices():
            yield self.rows[index]


class SizedStream(Stream):
    def __len__(self):
        return SIZE


class UnshardedStream(Stream):
    def indices(self):
        return range(SIZE)


class ReshufflingStream(Stream):
    epoch = 0

    def indices(self):
        self.epoch += 1
        return random.Random(self.epoch).sample(super().indices(), len(super().indices()))


def _numpy_draw(_):
    return int(np.random.randint(1, 2**40))


DRAWING = {
    "torch draws": drawing(lambda _: int(torch.randint(1, 2**40, ()))),
    "NumPy draws": drawing(_numpy_draw),
    "Python draws": drawing(lambda _: random.randrange(1, 2**40)),
    "dormant seed": drawing(_numpy_draw),
}
STREAMS = {"stream": Stream, "sized stream": SizedStream, "unsharded stream": UnshardedStream}
STREAMS["reshuffling stream"] = ReshufflingStream
DATASETS = {"rows": Rows, "own generator": OwnGenerator, "counter": Counting, **DRAWING, **STREAMS}


class Eager:
    """A batch sampler that shuffles as soon as iter() is called."""

    def __len__(self):
        return SIZE // BATCH

    def __iter__(self):
        return iter(torch.randperm(SIZE)[: len(self) * BATCH].view(-1, BATCH).tolist())


class PerBatch(Eager):
    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        return (self.draw() for _ in range(len(self)))


class Fed(Eager):
    """The loop says where the next batch starts."""

    start = 0

    def __iter__(self):
        for _ in range(len(self)):
            yield [(self.start + row) % SIZE for row in range(BATCH)]


class Resuming:
    def __init__(self):
        self.indices = itertools.cycle(range(SIZE))

    def __len__(self):
        return SIZE

    def __iter__(self):
        return itertools.islice(self.indices, SIZE)


class Repeating:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        while True:
            yield from self.batches


class Endless:
    """Keeps one iterator for all epochs, as the loaders of timm and YOLO do."""

    def __init__(self, loader):
        self.iterator = iter(loader)

    def __iter__(self):
        return itertools.islice(self.iterator, -(-SIZE // BATCH))


def _seeded():
    return torch.Generator().manual_seed(5)


SAMPLERS = {
    "sequential": lambda rows: {},
    "shuffled": lambda rows: {"shuffle": True},
    "own generator": lambda rows: {"shuffle": True, "generator": _seeded()},
    "distributed": lambda rows: {"sampler": data.DistributedSampler(rows, 1, 0)},
    "endless": lambda rows: {
        "batch_sampler": Repeating(data.BatchSampler(data.RandomSampler(rows), BATCH, False))
    },
    "weighted": lambda rows: {"sampler": data.WeightedRandomSampler(range(1, SIZE + 1), SIZE)},
    "resuming": lambda rows: {"sampler": Resuming()},
    "eager": lambda rows: {"batch_sampler": Eager()},
    "torch per batch": lambda rows: {
        "batch_sampler": PerBatch(lambda: torch.randperm(SIZE)[:BATCH].tolist())
    },
    "Python per batch": lambda rows: {
        "batch_sampler": PerBatch(lambda: random.sample(range(SIZE), BATCH))
    },
    "fed": lambda rows: {"batch_sampler": Fed()},
}
PERMUTATIONS = ("sequential", "shuffled", "own generator", "distributed", "endless")
LOOPS = ("whole", "break", "zip", "cycle", "peek", "rebuilt", "evaluation")
WRITES = {
    "attribute": lambda rows: setattr(rows, "scale", rows.scale + 1),
    "global": lambda rows: SETTINGS.update(scale=SETTINGS["scale"] + 1),
    "array": lambda rows: np.add(rows.table, 1, out=rows.table),
    "weights": lambda rows: rows.weight.data.add_(1),
}
WHEN = {
    "each step": lambda step: True,
    "now and then": lambda step: step % 20 == 19,
    "later": lambda step: step > 45,
    "between epochs": lambda step: False,
}


@dataclass(frozen=True)
class Program:
    dataset: str
    sampler: str
    loop: str
    workers: int = 0
    persistent: bool = False
    drop_last: bool = False
    writes: str | None = None
    when: str = "between epochs"


def generate(seed):
    rng = random.Random(seed)
    dataset = "rows" if rng.random() < 0.5 else rng.choice(list(DATASETS))
    sampler = "sequential" if dataset in STREAMS else rng.choice(list(SAMPLERS))
    workers = rng.choice([0, 0, 0, 0, 1, 2])
    persistent = workers > 0 and rng.random() < 0.4
    loop, drop_last = rng.choice(LOOPS), rng.random() < 0.3
    writes = rng.choice(list(WRITES)) if rng.random() < 0.4 else None
    when = rng.choice(list(WHEN))
    # Writes to a stream that begin once it has workers are beyond detection, as the docs say.
    if dataset in STREAMS and when in ("later", "now and then"):
        when = "each step"
    if dataset == "unsharded stream":
        workers = min(workers, 1)  # With more, the script itself repeats samples.
    return Program(dataset, sampler, loop, workers, persistent, drop_last, writes, when)


@dataclass
class Trace:
    epochs: list = field(default_factory=list)  # Each one's batches, as lists of samples.
    numbers: list = field(default_factory=list)  # The script's own random numbers.
    workers: set = field(default_factory=set, compare=False)  # The counts that loaded its batches.


def _with_worker_count(samples):
    return *data.default_collate(samples), getattr(data.get_worker_info(), "num_workers", 0)


def _constant_seed(worker):
    np.random.seed(7 + worker)


def _forever(loader):
    while True:
        yield from loader


def train(program, seconds=0.0, tuned=lambda loader, step: loader):
    """`seconds` is a sample's, and `tuned` is what the program passes its loader through."""
    random.seed(1), np.random.seed(2), torch.manual_seed(3)
    SETTINGS["scale"] = 1
    dataset = DATASETS[program.dataset](seconds)
    rows, trace, steps = getattr(dataset, "rows", dataset), Trace(), itertools.count()
    order = SAMPLERS[program.sampler](dataset)

    def step(batch, number=0):
        time.sleep(seconds)
        if program.sampler == "fed":
            order["batch_sampler"].start = int(batch[0].sum()) * 7 + 1
        if program.writes and WHEN[program.when](number):
            WRITES[program.writes](rows)

    def make():
        sized = {"batch_size": BATCH, "drop_last": program.drop_last}
        loader = data.DataLoader(
            dataset,
            **order,
            **({} if "batch_sampler" in order else sized),
            collate_fn=_with_worker_count,
            num_workers=program.workers,
            persistent_workers=program.persistent,
            worker_init_fn=_constant_seed if program.dataset == "dormant seed" else None,
        )
        loader = tuned(loader, step)
        return Endless(loader) if program.sampler == "endless" else loader

    loader = None if program.loop == "rebuilt" else make()
    other = data.DataLoader(range(400), 2, shuffle=True)
    forever = _forever(loader)
    if program.loop == "peek":
        trace.numbers.append(len(next(iter(loader))[0]))
    for epoch in range(EPOCHS):
        if program.sampler == "distributed":
            order["sampler"].set_epoch(epoch)
        if program.loop == "break":
            batches = itertools.islice(loader, 25)
        elif program.loop == "zip":
            batches = (trace.numbers.append(b.tolist()) or a for a, b in zip(loader, other))  # noqa: B905
        elif program.loop == "cycle":
            batches = itertools.islice(forever, 40)
        else:
            batches = make() if program.loop == "rebuilt" else loader
        trace.epochs.append([])
        for batch in batches:
            *columns, workers = batch
            columns = [column.tolist() for column in columns]
            trace.epochs[-1].append(list(zip(*columns, strict=True)))
            trace.workers.add(workers)
            trace.numbers.append(torch.rand(1).item())
            step(batch, number := next(steps))
            if program.loop == "evaluation" and number % 14 == 13:
                trace.numbers.append([each.tolist() for each in itertools.islice(other, 3)])
        del batches
        if program.writes and program.when == "between epochs" and program.loop != "cycle":
            WRITES[program.writes](rows)
    trace.numbers.append((random.random(), np.random.rand(), torch.rand(1).item()))
    return trace
