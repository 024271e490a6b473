"""The whole path, on real DataLoaders."""

import collections
import dataclasses
import json
import time

import optuna
import pytest
import torch
from hazards import Healthy, PaddingLoader, Ragged, UnshardedStream
from helpers import assert_whole_epoch, codes, tune
from simulation import IN_MEMORY, STEP_BOUND, rehearse, simulated_times
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, WeightedRandomSampler

import speedtune

FEW = {"num_workers": [0, 3], "prefetch_factor": 2}  # Where the search is not the point.


@pytest.mark.timed
def test_slow_data_gets_workers_and_no_warning(tmp_path, capfd):
    dataset, journal = Healthy(), tmp_path / "studies" / "journal.log"
    result = tune(dataset, 16, shuffle=True, budget=12, verbose=True, storage=journal)

    assert result.config.num_workers >= 3
    assert (result.config.batch_size, result.config.sampling) == (16, "random")
    assert result.warnings == []
    low, high = result.speedup_interval
    assert 1 < low < result.speedup < high
    assert result.speedup == pytest.approx(
        result.samples_per_second / result.baseline_samples_per_second
    )
    loader = result.loader()
    assert type(loader) is DataLoader and loader.dataset is dataset
    assert_whole_epoch(loader, len(dataset))

    storage = optuna.storages.JournalStorage(
        optuna.storages.journal.JournalFileBackend(str(journal))
    )
    stored = optuna.load_study(study_name=result.study.study_name, storage=storage).trials
    assert [t.params["num_workers"] for t in stored] == [t.num_workers for t in result.trials]
    assert {trial.phase for trial in result.trials} == {"probe", "search", "confirm"}
    assert json.loads(json.dumps(result.to_dict()))["config"]["num_workers"] == loader.num_workers

    out, err = capfd.readouterr()
    assert out == "" and "\x1b" not in err and "[I 2" not in err
    for expected in ("pin_memory was not searched", "not measured", "Saved per epoch"):
        assert expected in err
    pasted = next(line for line in err.splitlines() if line.startswith("Paste: "))
    assert eval(pasted.removeprefix("Paste: ")).num_workers == loader.num_workers


def test_a_loader_that_needs_no_change_comes_back_itself():
    loader = DataLoader(list(range(200)), batch_size=50)
    with simulated_times(IN_MEMORY):
        assert speedtune.auto(loader, verbose=False) is loader


def test_fixed_values_stay_and_lists_bound_the_search():
    result = rehearse(Healthy(), 8, num_workers=[1, 3], prefetch_factor=3, pin_memory=False)
    assert (result.config.num_workers, result.config.prefetch_factor) == (3, 3)
    assert {t.num_workers for t in result.trials if t.phase != "probe"} == {1, 3}


def test_a_changed_batch_size_is_announced():
    text = "from 8 to 32, which affects learning"
    with simulated_times(STEP_BOUND), pytest.warns(speedtune.SpeedtuneWarning, match=text):
        loader = speedtune.auto(range(5000), batch_size=[8, 32], step=0.03, verbose=False)
    assert loader.batch_size == 32


def test_a_passed_loader_keeps_its_sampler_collate_function_and_generator():
    generator = torch.Generator().manual_seed(1)
    sampler = WeightedRandomSampler(range(1, 2001), 800, generator=generator)
    loader = DataLoader(Healthy(), 16, sampler=sampler, collate_fn=list, generator=generator)
    result = rehearse(loader, **FEW)
    tuned = result.loader()

    assert tuned.num_workers > 0 and loader.num_workers == 0
    assert (tuned.sampler, tuned.collate_fn, tuned.generator) == (sampler, list, generator)
    assert result.config.requires == ("sampler", "collate_fn", "generator")
    assert result.epoch_samples == 800
    assert torch.equal(generator.get_state(), torch.Generator().manual_seed(1).get_state())


def test_a_batch_sampler_is_kept():
    batches = BatchSampler(RandomSampler(range(600)), 12, False)
    loader = rehearse(Healthy(600), batch_sampler=batches, **FEW).loader()
    assert loader.batch_sampler is batches and loader.num_workers > 0
    assert_whole_epoch(loader, 600)


def test_a_subclass_with_its_own_constructor_keeps_its_behaviour():
    tuned = rehearse(PaddingLoader(Ragged(800), rows=8, fill=-1), **FEW).loader()
    assert type(tuned) is PaddingLoader and tuned.num_workers > 0
    _, padded, mask = next(iter(tuned))
    assert mask.sum(1).tolist() == [1, 2, 3, 4] * 2 and (padded[~mask] == -1).all()


@pytest.mark.torchscript
def test_pytorch_geometric_loader():
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader as GraphLoader

    class Graphs(Healthy):
        def __getitem__(self, index):
            super().__getitem__(index)
            return Data(x=torch.ones(1 + index % 3, 2), y=index)

    tuned = rehearse(GraphLoader(Graphs(800), batch_size=16, shuffle=True), **FEW).loader()
    assert type(tuned) is GraphLoader and tuned.num_workers > 0
    assert sorted(torch.cat([batch.y for batch in tuned]).tolist()) == list(range(800))


class Delegating(DataLoader):
    def __init__(self, dataset):
        super().__init__(dataset, 4)
        self.inner = DataLoader(dataset, 4)

    def __iter__(self):
        return iter(self.inner)


class Handwritten(DataLoader):
    def __iter__(self):
        return (self.dataset[index] for index in range(len(self.dataset)))


@pytest.mark.parametrize("kind", [Delegating, Handwritten])
def test_a_loader_that_cannot_be_rebuilt_is_returned_unchanged(kind):
    loader = kind(Healthy(40))
    result = rehearse(loader)
    assert result.loader() is loader and result.samples_per_second is None
    assert "can't be rebuilt" in result.warnings[0] and kind.__name__ in result.warnings[0]


@dataclasses.dataclass
class Record:
    name: str
    parts: dict


Pair = collections.namedtuple("Pair", "left right")


class Shaped(Healthy):
    def __getitem__(self, index):
        return {"id": index, "record": Record(f"n{index}", {"pair": Pair(torch.ones(2), [1.5])})}


def test_nested_samples_without_batching():
    result = rehearse(
        Shaped(400), None, step=lambda sample: sample["record"].name, restore=[], **FEW
    )
    assert result.config.batch_size is None and result.config.num_workers > 0
    assert [sample["id"] for sample in result.loader()] == list(range(400))


@pytest.mark.parametrize("size", [1, 5])
def test_a_tiny_dataset_says_how_far_to_trust_it(size):
    result = rehearse(Healthy(size), 4, shuffle=True)
    assert result.config.num_workers == 0 and result.samples_per_second > 0
    assert any("rates are rough" in note for note in result.notes)


@pytest.mark.usefixtures("virtual_time")
def test_a_very_small_budget_keeps_the_settings_and_says_so():
    result = tune(Healthy(), 16, budget=0.05, clock=time.perf_counter)
    assert result.config.num_workers == 0
    assert "budget" in result.warnings[0]


@pytest.mark.usefixtures("virtual_time")
def test_a_slow_step_is_run_only_a_few_times():
    steps = []
    result = tune(
        Healthy(), 128, step=lambda _: steps.append(time.sleep(0.4)), restore=[], budget=6
    )
    assert len(steps) <= 3 and result.estimated
    assert 1 <= result.config.num_workers <= 2
    assert result.samples_per_second < 128 / 0.4


@pytest.mark.usefixtures("virtual_time")
def test_very_slow_batches_are_read_in_part():
    class Slow(Healthy):
        def __getitem__(self, index):
            time.sleep(0.05)
            return index

    result = tune(Slow(50_000), 256, num_workers=[0, 4])  # One whole batch would take 13 s.
    assert result.config.num_workers == 4 and result.estimated and codes(result) == set()
    assert 3 < result.speedup < 5


@pytest.mark.parametrize(
    ("dataset", "arguments", "message"),
    [
        ([], {"batch_size": 4}, "dataset is empty"),
        ("photos", {"batch_size": 4}, "Pass a Dataset or a DataLoader, not str. For a folder"),
        (dict, {"batch_size": 4}, "Pass an instance"),
        ([1], {}, "needs batch_size"),
        ([1], {"batch_size": 0}, "whole number from 1"),
        ([1], {"batch_size": []}, "empty list"),
        ([1], {"batch_size": [1, None]}, "can't be mixed"),
        ([1], {"batch_size": 4, "drop_last": True}, "leaves no batch"),
        ([1], {"batch_size": 1, "num_worker": 2}, "Did you mean 'num_workers'"),
        ([1], {"batch_size": 1, "step": print}, r"restore=\[model, optimizer\]"),
        ([1], {"batch_size": 1, "step": print, "restore": [3]}, "Can't restore a int"),
        ([1], {"batch_size": 1, "step": -1}, "number of seconds"),
        ([1], {"batch_size": 1, "budget": 0}, "more than 0"),
        ([1], {"batch_size": 1, "device": "gpu"}, "Can't use device"),
        ([1], {"batch_size": 1, "lengths": [1, 2]}, "2 entries"),
        ([1], {"batch_size": 1, "sampling": "buckets"}, "must be one of"),
        ([1], {"batch_size": 1, "shuffle": True, "sampling": "sequential"}, "contradicts"),
        ([1], {"batch_size": 1, "shuffle": False, "sampling": "auto"}, "contradicts"),
        ([1], {"batch_size": 1, "shuffle": True, "sampler": [0]}, "mutually exclusive"),
        ([1], {"batch_size": 1, "sampler": [0], "sampling": "random"}, "replace your sampler"),
        ([1], {"batch_size": 2, "batch_sampler": [[0]]}, "Leave batch_size out"),
        ([1], {"batch_size": 1, "num_workers": 0, "prefetch_factor": 4}, "needs workers"),
        (
            [1],
            {"batch_size": 1, "storage": "nosuch://me:secret@/x"},
            r"storage nosuch:///x(?!.*secret)",
        ),
        (UnshardedStream(), {"batch_size": 1, "sampling": "bucket"}, "its own order"),
        (UnshardedStream(0), {"batch_size": 1}, "stream is empty"),
    ],
)
def test_bad_arguments_name_the_cause(dataset, arguments, message):
    with pytest.raises(speedtune.SpeedtuneError, match=message):
        speedtune.tune(dataset, verbose=False, **arguments)
