import pickle
import threading

import pytest
import torch
from hazards import Healthy
from helpers import assert_whole_epoch, tune
from simulation import rehearse
from torch.utils.data import DataLoader, Subset, TensorDataset

import speedtune
from speedtune import Config

TENSORS = TensorDataset(torch.randn(5000, 3, 4).transpose(1, 2), torch.arange(5000))


@pytest.mark.parametrize(
    "dataset", [TENSORS, Subset(Subset(TENSORS, range(9, 999)), [5, -1, 7] * 99)]
)
@pytest.mark.parametrize("workers", [0, 1])
def test_whole_batch_indexing_gives_identical_batches(dataset, workers):
    config = Config(workers, batch_size=128, sampling="random", batch_indexing=True)
    torch.manual_seed(0)
    expected = list(DataLoader(dataset, 128, shuffle=True))
    torch.manual_seed(0)
    loader = config.loader(dataset)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(TensorDataset, "__getitem__")  # No sample is read on its own.
        batches = list(loader)
    torch.testing.assert_close(batches, expected, rtol=0, atol=0, check_stride=True)


@pytest.mark.timed
def test_it_turns_on_by_itself_and_the_dataset_still_behaves():
    result = tune(TENSORS, 256, shuffle=True)
    assert result.config.batch_indexing and result.config.num_workers == 0
    dataset = pickle.loads(pickle.dumps(result.loader().dataset))
    assert isinstance(dataset, TensorDataset) and len(dataset) == len(dataset.tensors[0]) == 5000
    assert dataset[7][1] == 7 and len(dataset + dataset) == 10_000
    assert next(iter(DataLoader(dataset, 3)))[1].tolist() == [0, 1, 2]


def test_it_stays_off_for_a_subclass_or_another_collate_function():
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return 2 * self.tensors[1][index]

    config, doubled = Config(batch_size=4, batch_indexing=True), Doubled(*TENSORS.tensors)
    assert next(iter(config.loader(doubled))).tolist() == [0, 2, 4, 6]
    assert [row[1] for row in next(iter(config.loader(TENSORS, collate_fn=list)))] == [0, 1, 2, 3]


def test_threads_fetch_side_by_side_and_in_order():
    class Together(Healthy):
        stage, barrier = 0, threading.Barrier(4, timeout=20)

        def __getitem__(self, index):
            if index >= 4:
                self.barrier.wait()
            return index + self.stage

    dataset = Together(12)
    loader = Config(batch_size=4, fetch_threads=4).loader(dataset)
    assert torch.cat(list(loader)).tolist() == list(range(12))
    loader.dataset.stage = 100
    assert dataset.stage == 100
    loader.num_workers, loader.prefetch_factor = 1, 2  # A fork of a process that has a pool.
    assert torch.cat(list(loader)).tolist() == list(range(100, 112))


@pytest.mark.timed
def test_threads_are_picked_when_allowed():
    result = tune(Healthy(), 32, fetch_threads="auto", num_workers=[0, 2], budget=8)
    assert result.config.fetch_threads > 1
    assert_whole_epoch(result.loader(), 2000)


def test_a_datasets_own_getitems_is_kept():
    class Batched(Healthy):
        def __getitems__(self, indices):
            return [-index for index in indices]

    loader = rehearse(Batched(8), 4, fetch_threads="auto", budget=2).loader()
    assert next(iter(loader)).tolist() == [0, -1, -2, -3]
    with pytest.raises(speedtune.SpeedtuneError, match="__getitems__"):
        rehearse(Batched(8), 4, fetch_threads=4)
