"""`keep_workers`: workers serve the next epoch too, and give what new ones would."""

import ctypes
import functools
import gc
import itertools
import multiprocessing
import multiprocessing.util
import os
import random
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from added import engine_of
from torch.utils.data import DataLoader, default_collate, get_worker_info

from speedtune import Config, SpeedtuneWarning
from speedtune.engine.engine import Engine
from speedtune.engine.epochs.start import start_epoch
from speedtune.loading.build import settings_of

OWN_AND_ADDED = pytest.mark.parametrize("own", [2, 0], ids=["own", "added"])
UNFORKED = pytest.mark.parametrize("method", ["spawn", "forkserver"])
SCALE = 1
READS = itertools.count()


@pytest.fixture(autouse=True)
def loaders_end(no_child_is_left):
    yield
    gc.collect()


class Data:
    """Each sample is a value, and the process that read it."""

    def __init__(self, read=int, size=24):
        self.read, self.size, self.offset = read, size, 0
        self.table = np.zeros(5000)
        self.rows = [{"label": 0} for _ in range(300)]

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        stored = self.offset + self.table[-7] + self.rows[217]["label"]
        return float(self.read(index) * SCALE + stored), os.getpid()


def draws(index):
    seed = get_worker_info().seed % 1000
    return index + seed + torch.rand(()).item() + np.random.rand() + random.random()


def draw_in_init(worker_id):
    np.random.seed(torch.initial_seed() % 2**32)
    torch.rand(worker_id + 1)


def tuned(loader, count=2, **settings):
    baseline = {"num_workers": loader.num_workers}
    return Config(count, batch_size=None, keep_workers=True, baseline=baseline, **settings).loader(
        loader
    )


def kept(dataset, own=2, **arguments):
    return tuned(DataLoader(dataset, 4, num_workers=own, **arguments))


def read(batches):
    """The values, and the processes other than this one that read them."""
    batches = list(batches)
    pids = {pid for batch in batches for pid in batch[1].tolist()}
    return [value for batch in batches for value in batch[0].tolist()], pids - {os.getpid()}


def train(loader, between=lambda loader, epoch: None, loop=iter, epochs=3):
    """All that the script sees, and the workers of each epoch."""
    torch.manual_seed(0)
    seen, workers = [], []
    for epoch in range(epochs):
        between(loader, epoch)
        values, pids = read(loop(loader))
        seen.append((values, torch.rand(()).item()))
        workers.append(pids)
    return seen, workers


def are_kept(workers):
    return len(set().union(*workers)) == 2


def have_ended(pids):
    """It waits for that."""
    for _ in range(400):
        if not any(map(psutil.pid_exists, pids)):
            return True
        time.sleep(0.05)
    return False


def by_length(loader):
    batches = iter(loader)
    return [next(batches) for _ in range(len(loader))]


def broken_off(loader):
    return list(itertools.islice(loader, 3))


@pytest.mark.parametrize("loop", [iter, by_length, broken_off])
@pytest.mark.parametrize("settings", [{}, {"prefetch_factor": 4}, {"reuse_buffers": True}])
def test_own_workers_draw_as_new_ones_would(loop, settings):
    def plain():
        return DataLoader(Data(draws), 4, shuffle=True, num_workers=2, worker_init_fn=draw_in_init)

    seen, workers = train(tuned(plain(), **settings), loop=loop)
    assert seen == train(plain(), loop=loop)[0]
    assert are_kept(workers)


@pytest.mark.parametrize("loop", [iter, by_length, broken_off])
@pytest.mark.parametrize("settings", [{}, {"reuse_buffers": True}, {"fetch_threads": 2}])
def test_added_workers_give_the_batches_of_none(loop, settings):
    seen, workers = train(tuned(DataLoader(Data(), 4, shuffle=True), **settings), loop=loop)
    assert seen == train(DataLoader(Data(), 4, shuffle=True), loop=loop)[0]
    assert are_kept(workers)


@pytest.mark.parametrize("own", [2, 1, 0])
@pytest.mark.parametrize("reproducible", [False, True])
def test_keeping_changes_no_draw_of_any_kind_of_worker(own, reproducible):
    def loader(keep):
        config = Config(
            2, 2, batch_size=None, keep_workers=keep, reproducible=reproducible,
            baseline={"num_workers": own},
        )  # fmt: skip
        noisy = Data(lambda index: index + torch.rand(()).item())
        return config.loader(DataLoader(noisy, 4, shuffle=True, num_workers=own))

    def seed_all(loader, epoch):
        if not epoch:
            random.seed(0), np.random.seed(0)

    seen, workers = train(loader(True), seed_all)
    assert seen == train(loader(False), seed_all)[0]
    assert are_kept(workers)


@pytest.mark.slow
def test_a_generator_and_a_sampler_move_as_they_would():
    class Order:
        starts = 0

        def __iter__(self):
            self.starts += 1
            return iter(torch.randperm(24).tolist())

    def run(make):
        generator, order = torch.Generator().manual_seed(1), Order()
        plain = DataLoader(Data(draws), None, sampler=order, num_workers=2, generator=generator)
        plain.collate_fn = lambda sample: default_collate([sample])
        change = lambda loader, epoch: setattr(loader.dataset, "offset", epoch // 2)  # noqa: E731
        return train(make(plain), change, epochs=4)[0], order.starts, generator.get_state().tolist()

    assert run(tuned) == run(lambda loader: loader)


def add_to_values(amount):
    def collate(samples):
        return default_collate([(value + amount, pid) for value, pid in samples])

    return collate


CHANGES = {
    "attribute": lambda loader, _: setattr(loader.dataset, "offset", 5),
    "array": lambda loader, _: loader.dataset.table.put(-7, 5),
    "row": lambda loader, _: loader.dataset.rows[217].update(label=5),
    "function": lambda loader, _: setattr(loader.dataset, "read", lambda index: -index),
    "collate_fn": lambda loader, _: setattr(loader, "collate_fn", add_to_values(5)),
    "worker_init_fn": lambda loader, _: setattr(loader, "worker_init_fn", draw_in_init),
    "global": lambda _, patch: patch.setitem(globals(), "SCALE", 3),
    "method": lambda _, patch: patch.setattr(Data, "__len__", lambda self: 20),
    "environment": lambda _, patch: patch.setenv("ANY_VARIABLE", "5"),
    "folder": lambda _, patch: patch.chdir(os.sep),
}


@OWN_AND_ADDED
@pytest.mark.parametrize("change", CHANGES)
def test_forked_workers_start_again_after_a_change_by_the_script(own, change, monkeypatch):
    loader = kept(Data(), own)
    _, first = read(loader)
    CHANGES[change](loader, monkeypatch)
    values, second = read(loader)
    assert values == read(DataLoader(loader.dataset, 4, collate_fn=loader.collate_fn))[0]
    assert len(second) == 2 and first.isdisjoint(second)
    assert read(loader) == (values, second)


def test_a_write_to_shared_memory_needs_no_new_workers():
    shared, epoch = torch.zeros(1).share_memory_(), multiprocessing.Value("i", 0)
    loader = kept(Data(lambda index: shared.item() + epoch.value))
    _, workers = read(loader)
    shared += 1
    epoch.value = 2
    assert read(loader) == ([3.0] * 24, workers)
    shared = shared.clone().share_memory_()  # The same values, in memory that they don't have.
    assert workers.isdisjoint(read(loader)[1])


def counting():
    reads = []
    return lambda index: reads.append(index) or len(reads)


def own_generator():
    generator = np.random.default_rng(0)
    return lambda index: generator.random()


def filling_a_cache():
    cached = functools.lru_cache(100)(lambda index: torch.rand(()).item())
    return lambda index: cached(index)


def counting_globally(index):
    return next(READS)


def libc_draw(index):
    return ctypes.CDLL(None).rand()


def opencv_draw():
    cv2 = pytest.importorskip("cv2")
    return lambda index: cv2.randu(np.zeros(1), 0, 1).item()


@pytest.mark.parametrize(
    "make",
    [
        counting,
        filling_a_cache,
        opencv_draw,
        lambda: counting_globally,
        lambda: libc_draw,
    ],
)
def test_forked_workers_start_again_after_a_change_by_loading(make):
    seen, workers = train(kept(Data(make())), epochs=2)
    assert seen == train(DataLoader(Data(make()), 4, num_workers=2), epochs=2)[0]
    assert workers[0].isdisjoint(workers[1])


def albumentations_draw():
    library = pytest.importorskip("albumentations")
    noise = library.OneOf([library.GaussNoise(), library.RandomBrightnessContrast()], p=0.8)
    transform = library.Compose([library.RandomCrop(4, 4), noise], seed=0)
    image = np.arange(192, dtype=np.uint8).reshape(8, 8, 3)
    return lambda index: transform(image=image)["image"].sum()


def monai_draw():
    library = pytest.importorskip("monai.transforms")
    steps = library.RandSpatialCrop(4), library.RandFlip(0.5), library.RandGaussianNoise(0.5)
    transform = library.Compose([*steps, library.SpatialPad(6)])
    transform.set_random_state(0)
    return lambda index: transform(torch.arange(64.0).view(1, 8, 8)).sum()


class Drawing:
    """As `Data`, but its code does not name its process, which could be where a seed comes from."""

    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return float(self.read(index)), threading.get_native_id()


@pytest.mark.slow
@pytest.mark.parametrize("make", [own_generator, albumentations_draw, monai_draw])
def test_forked_workers_take_back_their_draws_from_the_datas_generators(make):
    seen, workers = train(kept(Drawing(make()), shuffle=True))
    assert seen == train(DataLoader(Drawing(make()), 4, shuffle=True, num_workers=2))[0]
    assert are_kept(workers)


class WithGenerator(Drawing):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def read(self, index):
        return self.generator.random()


def test_forked_workers_are_kept_if_worker_init_fn_replaces_a_generator():
    def init(_):
        info = get_worker_info()
        info.dataset.generator = np.random.default_rng(info.seed)

    seen, workers = train(kept(WithGenerator(), worker_init_fn=init))
    assert seen == train(DataLoader(WithGenerator(), 4, num_workers=2, worker_init_fn=init))[0]
    assert are_kept(workers)


def test_forked_workers_start_again_once_the_script_has_drawn_from_the_datas_generator():
    def peek(loader, epoch):
        loader.dataset[0]

    seen, workers = train(kept(Drawing(own_generator())), peek)
    assert seen == train(DataLoader(Drawing(own_generator()), 4, num_workers=2), peek)[0]
    assert workers[0].isdisjoint(workers[1])


@pytest.mark.parametrize("when", ["at the fork", "in worker_init_fn"])
def test_a_generator_that_is_seeded_for_each_process_gives_new_draws_in_each_epoch(when):
    generator = random.Random(0)
    init = None
    if when == "at the fork":
        multiprocessing.util.register_after_fork(generator, random.Random.seed)
    else:
        init = lambda _: generator.seed(os.getpid())  # noqa: E731
    seen, _ = train(kept(Drawing(lambda index: generator.random()), worker_init_fn=init))
    assert len({value for values, _ in seen for value in values}) == 3 * 24


def test_a_generator_that_hides_its_state_costs_only_speed():
    class Stateless(random.Random):
        def getstate(self):
            raise NotImplementedError

    generator = Stateless(0)
    data = Drawing(lambda index: generator.random())
    assert train(kept(data))[0] == train(DataLoader(data, 4, num_workers=2))[0]


def test_workers_that_seed_themselves_by_their_process_are_not_kept():
    def init(_):
        np.random.seed(os.getpid())

    seen, _ = train(kept(Data(lambda index: np.random.rand()), worker_init_fn=init), epochs=2)
    assert seen[0][0] != seen[1][0]


def hidden_place():
    """A dict in a library, into which no comparison looks."""
    return sys.path_importer_cache


def test_a_file_that_a_worker_left_open_is_opened_again(tmp_path):
    path = tmp_path / "value"

    def read_file(index):
        if "file" not in hidden_place():
            hidden_place()["file"] = os.open(path, os.O_RDONLY)
        return int(os.pread(hidden_place()["file"], 8, 0))

    loader = kept(Data(read_file))
    for value in (1, 2):
        path.with_suffix(".new").write_text(str(value))
        path.with_suffix(".new").replace(path)
        assert read(loader)[0] == [value] * 24


def test_an_init_that_can_run_only_once_costs_only_speed():
    def init(_):
        assert "ran" not in hidden_place()
        hidden_place()["ran"] = None

    seen, _ = train(kept(Data(draws), shuffle=True, worker_init_fn=init))
    assert seen == train(DataLoader(Data(draws), 4, shuffle=True, num_workers=2))[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "make", "reason"),
    [
        ("read", counting, "changes the data"),
        ("other", lambda: (each for each in ()), "holds a generator"),
        ("other", lambda: np.zeros(2**30), "would take longer"),
    ],
)
def test_keeping_is_given_up_with_a_reason(name, make, reason):
    dataset = Data()
    setattr(dataset, name, make())
    loader = kept(dataset)
    with pytest.warns(SpeedtuneWarning, match=f"start again for each epoch, as .*{reason}"):
        _, workers = train(loader, epochs=4)
    assert not any(map(psutil.pid_exists, workers[-1]))


@OWN_AND_ADDED
@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_worker_costs_only_speed(own, number):
    def strike(loader, epoch):
        if epoch == 1:
            psutil.Process().children()[-1].send_signal(number)

    make = lambda: Data(draws if own else int)  # noqa: E731
    seen, workers = train(kept(make(), own, shuffle=True), strike)
    assert seen == train(DataLoader(make(), 4, shuffle=True, num_workers=own))[0]
    assert workers[0] != workers[1] == workers[2]


def test_an_error_in_a_later_epoch_reaches_the_script():
    fails = multiprocessing.RawValue("b", 0)
    loader = kept(Data(lambda index: 1 // (1 - fails.value)))
    read(loader)
    fails.value = 1
    batches = iter(loader)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    batches.close()
    fails.value = 0
    assert read(loader)[0] == [1] * 24


@OWN_AND_ADDED
@pytest.mark.slow
def test_two_iterators_at_once(own):
    def side_by_side(loader):
        return [batch for pair in zip(loader, loader, strict=True) for batch in pair]

    make = lambda: Data(draws if own else int)  # noqa: E731
    seen, _ = train(kept(make(), own, shuffle=True), loop=side_by_side)
    assert seen == train(DataLoader(make(), 4, shuffle=True, num_workers=own), loop=side_by_side)[0]


@OWN_AND_ADDED
def test_an_iterator_that_is_over_leaves_the_next_one_alone(own):
    loader = kept(Data(), own)
    earlier = iter(loader)
    values, workers = read(itertools.islice(earlier, 6))
    later = iter(loader)
    first = next(later)
    assert next(earlier, None) is None
    earlier.close()
    assert read([first, *later]) == (values, workers)


@OWN_AND_ADDED
def test_they_are_no_active_children_and_end_with_their_loader(own):
    loader = kept(Data(), own)
    _, workers = read(loader)
    assert not multiprocessing.active_children() and all(map(psutil.pid_exists, workers))
    del loader
    assert not any(map(psutil.pid_exists, workers))


@OWN_AND_ADDED
def test_they_end_when_they_have_been_idle_for_long(own):
    loader = kept(Data(), own)
    engine_of(loader).kept_workers.idle_seconds = 0.05
    values, workers = read(loader)
    assert have_ended(workers)
    assert read(loader)[0] == values


@pytest.mark.slow
def test_a_program_sees_the_end_of_a_pipe_that_they_inherited():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as program:
        loader = kept(Data())
        _, workers = read(loader)
        program.stdin.close()
        assert program.wait(30) == 0
    assert have_ended(workers)


@pytest.mark.slow
def test_they_outlast_another_loaders_workers():
    other, loader = kept(Data()), kept(Data())
    _, others_workers = read(other)
    _, workers = read(loader)
    del other
    gc.collect()
    assert have_ended(others_workers)
    time.sleep(0.6)  # Resting workers look at their pipes four times a second.
    assert read(loader)[1] == workers


@pytest.mark.slow
def test_forked_workers_start_again_once_either_side_has_patched_a_library(run_script):
    out, _ = run_script(
        """
        import os, speedtune, torch

        class Data:
            def __len__(self):
                return 1

            def __getitem__(self, index):
                return torch.nn.Identity()(1), os.getpid()

        def double(worker_id):
            inner = torch.nn.Identity.__call__
            torch.nn.Identity.__call__ = lambda self, value: 2 * inner(self, value)

        def kept(**arguments):
            loader = torch.utils.data.DataLoader(Data(), num_workers=1, **arguments)
            config = speedtune.Config(1, keep_workers=True, baseline={"num_workers": 1})
            return config.loader(loader)

        loader = kept(worker_init_fn=double)
        print(*(int(value) for _ in range(3) for value, _ in loader))
        loader = kept()
        epochs = [*loader]
        torch.nn.Identity.__call__ = lambda self, value: 5
        epochs += [*loader, *loader]
        print(*(int(value) for value, _ in epochs), len({int(pid) for _, pid in epochs}))
        """
    )
    assert out.splitlines() == ["2 2 2", "1 5 5 2"]


def switched_in_first_epoch(loader, between=lambda loader, epoch: None, **settings):
    """As under `speedtune run`. Gives the engine too."""
    engine = Engine(settings_of(loader), lambda event: None)
    engine.may_switch = True
    engine.use(engine.baseline.but(num_workers=2))

    def loop(loader):
        for number, batch in enumerate(start_epoch(loader, engine)):
            yield batch
            if number == 2:
                engine.use(engine.settings.but(keep_workers=True, **settings))

    return engine, *train(loader, between, loop)


@OWN_AND_ADDED
@pytest.mark.parametrize("change", [{"keep_workers": False}, {"num_workers": 3}])
def test_the_setting_may_come_and_go_in_a_run(own, change):
    loader = DataLoader(Data(draws if own else int), 4, shuffle=True, num_workers=own)
    engine, seen, workers = switched_in_first_epoch(loader, reuse_buffers=True)
    assert seen == train(loader)[0] and are_kept(workers)
    assert engine.board.totals().batches == 18
    engine.use(engine.settings.but(**change))
    assert not any(map(psutil.pid_exists, workers[0]))


class WithSharedEpoch(Data):
    def __init__(self, context, read):
        super().__init__(read)
        self.epoch, self.weights = context.Value("i", 0), torch.zeros(3)

    def __getitem__(self, index):
        value, pid = super().__getitem__(index)
        return value + self.epoch.value + self.weights.sum().item(), pid


def set_epoch(loader, epoch):
    dataset = loader.dataset
    dataset.offset = dataset.epoch.value = epoch
    dataset.weights = torch.full((3,), float(epoch))


@pytest.mark.slow
@OWN_AND_ADDED
@UNFORKED
def test_workers_that_are_not_forked_start_once_and_get_the_data_again(own, method):
    context = multiprocessing.get_context(method)
    dataset = WithSharedEpoch(context, draws if own else int)
    arguments = {
        "shuffle": True,
        "num_workers": own,
        "worker_init_fn": draw_in_init if own else None,
    }
    loader = DataLoader(dataset, 4, **arguments)
    vars(loader)["_DataLoader__multiprocessing_context"] = context  # Also without workers.
    _, seen, workers = switched_in_first_epoch(loader, set_epoch)
    assert are_kept(workers)
    assert seen == train(DataLoader(dataset, 4, **arguments), set_epoch)[0]


@pytest.mark.slow
def test_workers_that_are_not_forked_start_again_once_they_have_changed_a_global():
    loader = tuned(
        DataLoader(Data(counting_globally), 4, num_workers=1, multiprocessing_context="spawn"), 1
    )
    assert read(loader)[0] == read(loader)[0] == list(range(24))


class Opening(Data):
    file = None

    def __getitem__(self, index):
        self.file = self.file or open(self.path)  # noqa: SIM115
        return int(os.pread(self.file.fileno(), 8, 0)), os.getpid()


@pytest.mark.slow
def test_a_worker_that_is_not_forked_opens_its_datasets_files_again(tmp_path):
    dataset = Opening()
    dataset.path, workers = tmp_path / "value", set()
    loader = tuned(DataLoader(dataset, 4, num_workers=1, multiprocessing_context="spawn"), 1)
    for value in (1, 2, 3):
        dataset.path.unlink(missing_ok=True)
        dataset.path.write_text(str(value))
        values, pids = read(loader)
        workers |= pids
        assert values == [value] * 24
    assert len(workers) == 1


class Decoded:
    def __init__(self):
        self.transform = lambda values: values + torch.rand(())

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return self.transform(torch.full((), float(index))), os.getpid()


@pytest.mark.slow
def test_the_sample_cache_serves_kept_workers():
    def plain():
        return DataLoader(Decoded(), 4, shuffle=True, num_workers=2)

    loader = tuned(plain(), sample_cache=True)
    seen, _ = train(loader)
    assert [values for values, _ in seen] == [values for values, _ in train(plain())[0]]
    assert engine_of(loader).kept_workers.epochs_served == 2


@pytest.mark.slow
@OWN_AND_ADDED
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_memory_and_descriptors_stay_flat(own, method):
    context = multiprocessing.get_context(method)
    plain = DataLoader(WithSharedEpoch(context, int), 4, num_workers=own)
    vars(plain)["_DataLoader__multiprocessing_context"] = context
    loader = tuned(plain, reuse_buffers=True)

    def use_after(epochs):
        workers = train(loader, epochs=epochs)[1]
        assert are_kept(workers)
        processes = [psutil.Process(), *map(psutil.Process, sorted(workers[0]))]
        return np.array([(p.num_fds(), p.num_threads(), p.memory_info().rss) for p in processes])

    early = use_after(20)
    assert (use_after(150) - early <= (4, 2, 2**24)).all()


SCRIPT = """
    import multiprocessing, os, speedtune, torch
    from torch.utils.data import DataLoader

    class Pids:
        def __len__(self):
            return 16

        def __getitem__(self, index):
            return os.getpid()

    def kept(own, **settings):
        config = speedtune.Config(2, keep_workers=True, baseline={"num_workers": own}, **settings)
        return config.loader(DataLoader(Pids(), num_workers=own))
"""


def test_they_end_at_exit_in_silence(run_script):
    out, err = run_script(
        SCRIPT
        + """
    loaders = [kept(2), kept(0)]
    print(*{batch.item() for _ in range(3) for loader in loaders for batch in loader})
    for child in multiprocessing.active_children():
        child.join()
    unfinished = iter(loaders[0])
    """,
        prefix=[],
    )
    workers = set(map(int, out.split()))
    assert len(workers) == 4 and not any(map(psutil.pid_exists, workers)) and not err


@pytest.mark.emulated
def test_their_batches_are_pinned(run_script):
    out, _ = run_script(
        "\n    import emulator"
        + SCRIPT
        + """
    for own in (2, 0):
        loader = kept(own, pin_memory=True)
        batches = [batch for _ in range(3) for batch in loader][4:]  # The first are on trial.
        print(all(batch.is_pinned() for batch in batches), len({batch.item() for batch in batches}))
    """
    )
    assert out.split() == ["True", "2"] * 2


@pytest.mark.slow
def test_no_thread_is_left():
    before = set(threading.enumerate())
    loader = kept(Data())
    train(loader)
    del loader
    for thread in set(threading.enumerate()) - before:
        thread.join(20)
    assert set(threading.enumerate()) <= before
