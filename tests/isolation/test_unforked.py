"""Workers that speedtune adds, and that are not forked, never run the user's modules again."""

import subprocess
import textwrap

import pytest

RUN = ("-m", "speedtune", "run", "--num-workers", "2")
TOP = """
    import multiprocessing, torch, speedtune
    from torch.utils.data import DataLoader, get_worker_info
    log = open("train.log", "w", buffering=1)
    print("top", file=log)
    print("top", flush=True)
    class Base:
        def __init__(self):
            print("made", file=log)
        def __len__(self):
            return 12
        def __getitem__(self, index):
            return self.read(index), get_worker_info() is not None
    def configured(loader):
        config = speedtune.Config(batch_size=None, num_workers=2, baseline={"num_workers": 0})
        return config.loader(loader)
    def check(loader, from_workers=True):
        found = list(loader)
        expected = [loader.dataset.read(index) for index in loader.sampler]
        assert [value for value, _ in found] == expected, (found, expected)
        assert any(is_worker for _, is_worker in found) == from_workers
    def plain(dataset, **arguments):
        return DataLoader(dataset, None, collate_fn=lambda sample: sample, **arguments)
"""


@pytest.fixture
def python(script, tmp_path, start_method, monkeypatch):
    """Runs TOP and `source`, with no guard, beside `modules`. Gives what it wrote to stderr."""

    def run(source, *words, method="forkserver", **modules):
        start_method(method)
        monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
        for name, text in modules.items():
            path = tmp_path / f"{name.replace('__', '/')}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(textwrap.dedent(text))
        executable, path = script(textwrap.dedent(TOP) + textwrap.dedent(source))
        done = subprocess.run(
            [executable, *words, path], capture_output=True, text=True, cwd=tmp_path, timeout=280
        )
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
        assert done.stdout == "top\n"
        assert (tmp_path / "train.log").read_text().startswith("top\nmade\n")
        return done.stderr

    return run


def warnings_in(said):
    """Without those of a tuning, which a busy machine can set off by slowing the loader."""
    of_tuning = ("[cpu-busy]", "[short-budget]", "[erratic-runs]", "within the budget")
    lines = (line for line in said.splitlines() if "arning" in line)
    return [line for line in lines if not any(each in line for each in of_tuning)]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.parametrize("way", ["run", "auto", "config"])
def test_the_script_runs_once(python, method, way):
    tuned = {
        "run": "loader",
        "auto": "simulation.rehearse(loader, num_workers=[0, 3], budget=240).loader()",
        "config": "configured(loader)",
    }
    source = f"""
        import simulation
        class Data(Base):
            def __len__(self):
                return 2000
            def read(self, index):
                return self.transform(index)
        data, scale = Data(), 3
        data.transform = lambda index: scale * index
        loader = plain(data)
        check({tuned[way]})
    """
    assert not warnings_in(python(source, *(RUN if way == "run" else ()), method=method))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--num-workers", "2,4"), "tuned while it ran"),
        (("--watch", "--budget", "5"), "measuring the loader"),
    ],
    ids=["live", "paused"],
)
def test_trials_of_workers_from_a_flag_do_not_run_the_script_either(python, flags, words):
    source = """
        import time
        class Data(Base):
            def __len__(self):
                return 100_000
            def read(self, index):
                time.sleep(0.01)
                return self.transform(index)
        data = Data()
        data.transform = lambda index: index
        for _ in zip(range(600), plain(data)):
            pass
    """
    said = python(source, *RUN, *flags)
    assert words in said and "pickle" not in said


def test_the_users_other_modules_are_not_run_again_and_have_their_current_globals(python):
    source = """
        import project.options, reading
        from reading import Shifted
        class Data(Base, Shifted):
            pass
        project.options.SHIFT, Shifted.sign = 100, -1
        loader = configured(plain(Data()))
        check(loader)
        project.options.SHIFT = 200
        reading.TABLE[3] = 7
        check(loader)
        assert open("options.log").read() == "imported\\n"
    """
    options = """
        with open("options.log", "a") as log:
            print("imported", file=log)
        SHIFT = 0
        def twice(value):
            from .more import FACTOR
            return FACTOR * value
    """
    reading = """
        import project.more, project.options
        TABLE = list(range(12))
        class Shifted:
            sign = 1
            def read(self, index):
                return self.sign * project.options.twice(TABLE[index]) + project.options.SHIFT
    """
    modules = {"project__options": options, "project__more": "FACTOR = 2", "reading": reading}
    assert not python(source, **modules)


def test_the_scripts_classes_come_back_as_they_are(python):
    source = """
        import abc, collections, dataclasses, enum, functools, threading, typing
        Key = collections.namedtuple("Key", "number")
        LOCK, T = threading.Lock(), typing.TypeVar("T")
        class Split(enum.Enum):
            TRAIN, TEST = (1, "a"), (2, "b")
            def __init__(self, number, letter):
                self.letter = letter
        class Flag(enum.IntFlag):
            A, B = 1, 2
        class Pair(typing.NamedTuple):
            left: int
            right: str = "r"
        class Row(typing.TypedDict):
            value: int
        @dataclasses.dataclass(slots=True)
        class Slotted:
            parts: list = dataclasses.field(default_factory=list)
        @dataclasses.dataclass(frozen=True)
        class Frozen(typing.Generic[T]):
            value: T
            def name(self):
                return NAMES[self]
        NAMES = {Frozen(0): "even", Frozen(1): "odd"}
        class Registered(abc.ABC):
            kinds = []
            def __init_subclass__(cls, name):
                cls.kinds.append(name)
        @functools.lru_cache(8)
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
        @functools.singledispatch
        def kind(value):
            return "other"
        kind.register(int, lambda value: "int")
        from functools import _NOT_FOUND as MISSING
        def first():
            return 1
        class Data(Base, Registered, name="data"):
            class Inner(str):
                pass
            @functools.cached_property
            def size(self):
                return super().__len__()
            @torch.no_grad()
            def read(self, key):
                n = key.number
                with LOCK:
                    return (
                        key, Split.TEST, Split.TEST.letter, Flag.B, Pair(n), Row(value=n),
                        Slotted([n]), dataclasses.replace(Frozen(0), value=n % 2).name(), Frozen(n),
                        type(self.Inner("a")), fibonacci(n), kind(n), self.size, self.kinds[:],
                        globals()[self.function](), MISSING is functools._NOT_FOUND,
                    )
        data = Data()
        data.size, setattr(data, "function", "first")
        before = [dict(vars(each)) for each in (Key, Pair, Frozen)]
        check(configured(plain(data, sampler=[Key(n) for n in range(12)])))
        for members, each in zip(before, (Key, Pair, Frozen)):
            assert all(vars(each)[name] is value for name, value in members.items())
    """
    assert not python(source)


def test_an_error_of_the_scripts_own_class_is_caught(python):
    source = """
        class Damaged(Exception):
            pass
        class Data(Base):
            def read(self, index):
                if index == 5:
                    raise Damaged(index)
        from speedtune.isolation.unforked.context import without_script
        context = without_script(multiprocessing)
        assert multiprocessing.get_start_method(True) is None
        try:
            list(plain(Data(), num_workers=1, multiprocessing_context=context))
        except Damaged as error:
            assert "worker process" in str(error) and "raise Damaged(index)" in str(error)
        else:
            raise AssertionError
        assert multiprocessing.get_start_method(True) is None
    """
    assert not python(source)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_what_is_shared_stays_shared(python, method):
    source = """
        import numpy as np
        from speedtune.isolation.unforked.context import without_script
        np.save("table.npy", np.arange(48).reshape(12, 4))
        MAPPED = np.load("table.npy", mmap_mode="r+")[2:, 1]
        COUNT, MARKS = multiprocessing.Value("i"), torch.zeros(12).share_memory_()
        class Data(Base):
            def read(self, index):
                with COUNT.get_lock():
                    COUNT.value += 1
                MARKS[index] = 1
                MAPPED[0] += 1
                self.queue.put(index)
        data = Data()
        data.queue = multiprocessing.SimpleQueue()
        list(plain(data, num_workers=1, multiprocessing_context=without_script(multiprocessing)))
        assert COUNT.value == MARKS.sum() == 12 and MAPPED[:2].tolist() == [21, 13]
        assert [data.queue.get() for _ in range(12)] == list(range(12))
        import threading
        for thread in threading.enumerate()[1:]:
            thread.join(5)  # Python reports a leak if it exits while a queue's thread cleans up.
    """
    assert not python(source, method=method)


def test_other_tensors_are_copied_and_stay_where_they_are(python):
    source = """
        import numpy as np
        array = np.zeros(12)
        VIEW, MANY = torch.from_numpy(array)[2:], [torch.full((2,), n) for n in range(400)]
        class Data(Base):
            def read(self, index):
                return VIEW.sum().item(), MANY[index].tolist()
        loader = plain(Data())
        check(loader)
        array[5] = 1
        assert VIEW[3] == 1 and not MANY[0].is_shared() and MANY[0].untyped_storage().resizable()
        check(loader)
    """
    assert "arning" not in python(source, *RUN)


def test_a_log_file_that_two_loggers_share_gets_the_lines_of_spawned_workers(python):
    source = """
        import logging
        handler, logger = logging.FileHandler("info.log", "w"), logging.getLogger("data")
        logger.addHandler(handler), logging.getLogger("other").addHandler(handler)
        class Data(Base):
            def read(self, index):
                logger.warning("%s", bool(get_worker_info()))
        check(plain(Data()))
        assert open("info.log").read().split().count("True") >= 12
    """
    assert "arning" not in python(source, *RUN, method="spawn")


def test_a_notebooks_cells_are_sent(python):
    source = """
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell(user_ns={"Base": Base, "configured": configured, "plain": plain})
        shell.user_ns["check"] = check
        for cell in [
            "from PIL import ImageFile; ImageFile.LOAD_TRUNCATED_IMAGES = True",
            "class Data(Base): read = lambda self, n: (SCALE * n, ImageFile.LOAD_TRUNCATED_IMAGES)",
            "SCALE = 2; loader = configured(plain(Data())); check(loader)",
            "SCALE = 3; check(loader)",
        ]:
            shell.run_cell(cell, store_history=True).raise_error()
    """
    assert not python(source)


def test_workers_have_the_scripts_settings_and_patches(python):
    source = """
        import csv, functools, logging, math, os, statistics
        import numpy as np
        from PIL import Image
        import plugin
        def set_up():
            from PIL import ImageFile
            ImageFile.LOAD_TRUNCATED_IMAGES = True
        stock_mean, stock_erf = statistics.mean, math.erf
        @functools.wraps(stock_mean)
        def mean(values):
            return stock_mean(values) + 100
        statistics.mean, math.erf = mean, lambda value: stock_erf(value) + 1
        statistics.median = functools.partial(max, default=0)
        np.whole, Image.Image.area = int, lambda image: image.width * image.height
        class Data(Base):
            def read(self, index):
                from PIL import ImageFile
                if get_worker_info():
                    logging.info("sample %d", index)
                return (
                    ImageFile.LOAD_TRUNCATED_IMAGES, statistics.mean([index]), math.erf(index),
                    statistics.median([1, 2, 9]), np.whole(2.5), Image.new("L", (2, index)).area(),
                    torch.ones(1).dtype, torch.multiprocessing.get_sharing_strategy(),
                    os.environ.get("STAGE"), csv.field_size_limit(), np.geterr(), Image.PLUGGED,
                )
        loader = configured(plain(Data()))
        check(loader)
        set_up()
        logging.basicConfig(filename="info.log", filemode="w", level="INFO", format="%(message)s")
        logging.info("first")
        torch.set_default_dtype(torch.float64)
        torch.multiprocessing.set_sharing_strategy("file_system")
        os.environ["STAGE"] = "2"
        csv.field_size_limit(999)
        np.seterr(divide="raise")
        check(loader)
        logging.info("last")
        first, *samples, last = open("info.log").read().splitlines()
        assert (first, last, len(set(samples))) == ("first", "last", 12)
    """
    assert not python(source, plugin="import PIL.Image; setattr(PIL.Image, 'PLUGGED', 1)")


def test_a_draw_that_was_imported_by_name_follows_the_workers_seed(python):
    source = """
        from random import random, randint
        from numpy.random import rand
        class Data(Base):
            def read(self, index):
                return random(), randint(0, 2**60), rand()
        loader = configured(plain(Data()))
        draws = [draw for _ in range(2) for values, _ in loader for draw in values]
        assert len(set(draws)) == 72
    """
    assert "own settings" not in python(source)


@pytest.mark.parametrize("way", ["run", "config"])
@pytest.mark.parametrize("use", ["print(index, file=log)", "source.tell()"])
def test_an_open_file_that_loading_uses_keeps_the_users_settings(python, way, use):
    source = f"""
        source = open(__file__)
        class Data(Base):
            def read(self, index):
                return {use}
        check({"configured" if way == "config" else ""}(plain(Data())), from_workers=False)
    """
    err = python(source, *(RUN if way == "run" else ()))
    assert f"global variable {'log' if 'log' in use else 'source'}" in err and "open file" in err


def test_a_stream_that_writes_to_the_log_keeps_the_users_settings(python):
    source = """
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                print("read", file=log)
                yield get_worker_info()
        Base()
        assert list(configured(plain(Stream()))) == [None]
    """
    assert "global variable log" in python(source)


def test_the_scripts_own_processes_still_import_it(script, start_method, tmp_path):
    start_method("forkserver")
    source = """
        import multiprocessing, speedtune, torch
        STAGE = "imported"
        def stage(batch):
            return STAGE
        if __name__ == "__main__":
            STAGE = "guarded"
            config = speedtune.Config(num_workers=1, baseline={"num_workers": 0})
            added = config.loader(torch.utils.data.DataLoader([1], collate_fn=stage))
            own = torch.utils.data.DataLoader([1], collate_fn=stage, num_workers=1)
            print(*added, *own, *added)
    """
    assert subprocess.check_output(script(source), text=True) == "guarded imported guarded\n"


def test_no_background_thread_is_left_to_remove_a_semaphore(python):
    """An exit would cut it off, and multiprocessing would then warn of a leak."""
    source = """
        import multiprocessing.synchronize, threading, time
        removers, remove = [], multiprocessing.synchronize.SemLock._cleanup
        def noting(name):
            removers.append(threading.current_thread().name)
            remove(name)
        multiprocessing.synchronize.SemLock._cleanup = staticmethod(noting)
        class Data(Base):
            def read(self, index):
                return index
        check(configured(plain(Data())))
        while any(each.name == "speedtune-supervisor" for each in threading.enumerate()):
            time.sleep(0.05)
        assert set(removers) == {"MainThread"}, removers
    """
    assert not python(source)
