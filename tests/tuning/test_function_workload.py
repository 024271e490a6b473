"""Other libraries' loaders, built by a function from settings."""

import time
from functools import partial

import hazards
import pytest
import torch
import webdataset
from helpers import assert_whole_epoch, codes
from simulation import rehearse
from torch.utils.data import DataLoader, default_collate
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import speedtune


def slowly(sample):
    time.sleep(hazards.DELAY)
    return sample["cls"], hazards.value_of(sample["cls"])


def test_webdataset_gets_no_more_workers_than_shards(tmp_path):
    with webdataset.ShardWriter(str(tmp_path / "%d.tar"), maxcount=400, verbose=0) as writer:
        for index in range(1200):
            writer.write({"__key__": str(index), "cls": index})
    shards = sorted(map(str, tmp_path.glob("*.tar")))

    def make_loader(num_workers):
        samples = webdataset.WebDataset(shards, shardshuffle=False).decode().map(slowly)
        return webdataset.WebLoader(samples, batch_size=16, num_workers=num_workers)

    result = rehearse(make_loader, num_workers=[0, 3, 8])
    assert result.config.num_workers == 3 and result.speedup > 1
    result.config.save(tmp_path / "tuned.yaml")
    config = speedtune.load(tmp_path / "tuned.yaml")
    assert_whole_epoch(config.loader(make_loader), 1200)
    with pytest.raises(speedtune.SpeedtuneError, match="tuned on a loader function"):
        config.loader([1, 2])
    with pytest.raises(speedtune.SpeedtuneError, match="Pass a function that builds it"):
        rehearse(make_loader(0), None)


def test_torchdata_nodes_with_a_real_step():
    dataset, weight = hazards.Healthy(), torch.zeros(1)

    def make_loader(num_workers, batch_size):
        indices = nodes.SamplerWrapper(range(len(dataset)))
        samples = nodes.ParallelMapper(indices, dataset.__getitem__, num_workers)
        return nodes.Loader(nodes.Mapper(nodes.Batcher(samples, batch_size), default_collate))

    result = rehearse(make_loader, 16, step=lambda batch: weight.add_(1), restore=[weight])
    assert result.config.num_workers > 1 and weight == 0
    assert_whole_epoch(result.loader(), len(dataset))


def test_a_partial_of_a_loader_class():
    result = rehearse(
        partial(StatefulDataLoader, hazards.Healthy()), 16, shuffle=True, num_workers=[0, 3]
    )
    loader = result.loader()
    assert type(loader) is StatefulDataLoader and (loader.num_workers, loader.batch_size) == (3, 16)
    assert result.epoch_samples == hazards.SIZE


def test_a_stream_that_shuffles_but_does_not_shard_gets_one_worker():
    class Shuffled(hazards.UnshardedStream):
        def __iter__(self):
            return map(hazards.Healthy().__getitem__, torch.randperm(self.size).tolist())

    result = rehearse(lambda num_workers: DataLoader(Shuffled(), 16, num_workers=num_workers))
    assert result.config.num_workers <= 1 and codes(result) == {"unsharded-stream"}


def test_workers_that_repeat_samples_are_ruled_out():
    def make_loader(num_workers):  # As a generator, it hides its DataLoader.
        yield from DataLoader(hazards.UnshardedStream(), 16, num_workers=num_workers)

    result = rehearse(make_loader, num_workers=[0, 2, 4])
    assert result.config.num_workers == 0 and codes(result) == {"trial-failed"}
    assert "repeat each other's samples" in result.warnings[-1]


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (lambda: [], {}, "takes its settings by name"),
        (lambda num_workers: [], {}, "is empty"),
        (lambda num_workers: 3, {}, "Return an iterable"),
        (lambda num_workers: 1 / 0, {}, "(?s)test_function_workload.py.*ZeroDivisionError"),
        (lambda num_workers, root: [], {}, "missing a required argument: 'root'"),
        (lambda num_workers, batch_size: [], {}, "needs batch_size"),
        (lambda num_workers: [], {"batch_size": 4}, "can't be given batch_size"),
        (lambda **settings: [], {"sampling": "bucket"}, "can't be given sampling"),
    ],
)
def test_mistakes_name_the_cause(function, arguments, message):
    with pytest.raises(speedtune.SpeedtuneError, match=message):
        rehearse(function, **arguments)
