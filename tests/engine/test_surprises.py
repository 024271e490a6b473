"""Scripts that do something which workers would get wrong, run plain and on the engine."""

import gc
import multiprocessing
import warnings

import numpy as np
import pytest
import torch
from comparison import Tuner, under_run
from torch.utils.data import DataLoader, IterableDataset, Subset, get_worker_info

from speedtune import Config, SpeedtuneWarning
from speedtune.engine.prediction.forked import forked_prediction
from speedtune.engine.workers.prefetcher import is_same_index
from speedtune.notices import ROUNDING_DIFFERS


@pytest.fixture(params=["run", "config"])
def both(request, capsys):
    """Gives what a program returns alone, what it returns when tuned, and what speedtune said.

    The program makes its loaders by calling its argument, which takes DataLoader's.
    """

    def from_config(*arguments, **named):
        own = DataLoader(*arguments, **named)
        persists = own.persistent_workers
        baseline = {"num_workers": own.num_workers}
        return Config(3, batch_size=None, persistent_workers=persists, baseline=baseline).loader(
            own
        )

    def run(program):
        plain = program(DataLoader)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", SpeedtuneWarning)
            if request.param == "config":
                torch.manual_seed(0)  # Only a seeded script is told that it may differ.
                tuned = program(from_config)
            else:
                with under_run(tuner := Tuner(1, False)):
                    tuned = program(DataLoader)
                assert tuner.workers > 1
        gc.collect()
        ours = (each.message for each in caught if each.category is SpeedtuneWarning)
        return plain, tuned, capsys.readouterr().err + "".join(map("warning: {}".format, ours))

    return run


class Reading:
    def __init__(self, read=int, size=320):
        self.read, self.size = read, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.read(index)


def share(size):
    me = get_worker_info()
    return iter(range(me.id, size, me.num_workers) if me else range(size))


@pytest.mark.parametrize("kind", ["records", "array", "memmap"])
def test_a_few_rows_of_a_large_table_are_never_stale(both, kind, tmp_path):
    def program(make):
        if kind == "records":
            table = [[0] for _ in range(50_000)]
        elif kind == "array":
            table = np.zeros((50_000, 200))
        else:
            table = np.memmap(tmp_path / "rows", float, "w+", shape=(50_000, 200))
        rows, seen = Subset(Reading(lambda at: table[at][0], 50_000), range(40_001, 40_321)), []
        for number, batch in enumerate(make(rows, 4)):
            seen += batch.tolist()
            if number in (30, 60):
                table[40_006 + 4 * number][0] = number
        return seen

    plain, tuned, said = both(program)
    assert plain == tuned and sum(tuned) == 90 and "warning" not in said


def test_what_a_workers_first_batch_writes_reaches_the_script(both):
    def program(make):
        broken, skipped = set(), []
        loader = make(Reading(lambda at: int(at in broken and not skipped.append(at))), 4)
        for _ in range(2):
            list(loader), broken.update((1, 6))
        return skipped

    assert both(program)[:2] == ([1, 6], [1, 6])


def test_a_handle_for_each_process_keeps_its_workers(both):
    def program(make):
        handles = {}

        def read(index):
            return handles.setdefault(pid := multiprocessing.current_process().pid, pid)

        return len({pid for batch in make(Reading(read), 4) for pid in batch.tolist()})

    plain, tuned, said = both(program)
    assert plain == 1 and tuned > 2 and "warning" not in said


def test_a_batch_that_cannot_be_pickled_is_loaded_in_place(both):
    dataset = Reading(lambda at: memoryview(b"rare") if at == 300 else at)
    plain, tuned, said = both(lambda make: list(make(dataset, 4, collate_fn=list)))
    assert plain == tuned and "can't send its batch" in said


@pytest.mark.parametrize("both", ["run"], indirect=True)
def test_a_peek_is_not_taken_for_a_short_epoch(both):
    def program(make):
        next(iter(loader := make(Reading(lambda _: bool(get_worker_info())), 4)))
        return bool(list(loader)[-1].all())

    assert both(program)[:2] == (False, True)


def test_other_rounding_in_workers_is_told(both):
    dataset = Reading(lambda at: torch.tensor(1 + 1e-6 * torch.get_num_threads()))
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert both(lambda make: list(make(dataset, 4)))[2].count(ROUNDING_DIFFERS) == 1
    finally:
        torch.set_num_threads(threads)


def test_a_stream_goes_on_after_an_error_that_the_script_catches(both):
    class Stream(IterableDataset):
        def __iter__(self):
            return share(320)

    def program(make):
        fails, given = [], 0
        loader = make(Stream(), 4, collate_fn=lambda rows: 1 // (not set(fails) & set(rows)))
        list(loader), list(loader), fails.append(40)
        epoch = iter(loader)
        for _ in range(80):
            try:
                given += next(epoch)
            except ZeroDivisionError:
                continue
        return given

    assert both(program)[:2] == (79, 79)


@pytest.mark.parametrize("both", ["run"], indirect=True)
def test_a_stream_that_loses_samples_in_workers_gets_its_settings_back(both):
    class Packing(IterableDataset):
        def __iter__(self):
            return zip(*[share(319)] * 11, strict=False)

    def program(make):
        loader = make(Packing(), 1)
        return [len(list(loader)) for _ in range(3)]

    plain, tuned, said = both(program)
    assert plain[2] == tuned[2] > tuned[1] and f"gave {tuned[1]} batches" in said


def test_persistent_workers_that_get_their_settings_back_draw_no_new_seed(both):
    class Drawing(Reading):
        def __iter__(self):
            return (int(torch.randint(160, ())) for _ in range(160))

    def program(make):
        torch.manual_seed(0)
        loader = make(Reading(), 4, sampler=Drawing(), num_workers=1, persistent_workers=True)
        return [(batch.tolist(), torch.rand(1).item()) for _ in range(4) for batch in loader]

    plain, tuned, said = both(program)
    assert plain == tuned and "its sampler depends on" in said


def test_a_samplers_copy_changes_no_file(tmp_path):
    (saved := tmp_path / "position").write_text("0")

    def indices(log, change):
        print("first", file=log, flush=True)
        yield 1
        change()
        yield 2

    with (tmp_path / "log").open("w") as log:
        for change in (lambda: saved.write_text("2"), saved.unlink):
            assert list(forked_prediction(indices(log, change))) == [1]
    assert saved.read_text() == "0" and not (tmp_path / "log").read_text()


def test_indices_are_compared_with_their_structure():
    assert is_same_index([(1, np.arange(2))], [(1, np.arange(2))])
    assert not is_same_index([(1, 23)], [(12, 3)]) and not is_same_index({"a": 1}, {"b": 1})
    assert not is_same_index(torch.zeros(2, 3), torch.zeros(3, 2))
