"""Streams that draw their files with replacement, and those that only look alike."""

import time

import pytest
import webdataset as wds
from torch.utils.data import DataLoader

from speedtune.checks.sharding import MOST_SHARDS, Sharding, find_sharding
from speedtune.isolation.reader_process import Reader


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for shard in range(3):
        with wds.TarWriter(str(folder / f"{shard}.tar")) as writer:
            for index in range(shard, 750, 3):
                writer.write({"__key__": str(index), "cls": index})
    return sorted(map(str, folder.iterdir()))


def verdicts(dataset, runs, seconds=0.5):
    with Reader(DataLoader(dataset, 16), "fork", {}, lambda: time.perf_counter() + 60) as reader:
        return {reader.call(find_sharding, seconds, False) for _ in range(runs)}


def resampled(urls):
    return wds.WebDataset(urls, resampled=True, shardshuffle=False)


def pipeline(source):
    return wds.DataPipeline(source, wds.tarfile_to_samples())


RESAMPLED = {
    "plain": resampled,
    "shuffle buffer": lambda urls: resampled(urls).shuffle(100).decode(),
    "with_epoch": lambda urls: resampled(urls).with_epoch(50),
    "batched": lambda urls: resampled(urls).to_tuple("cls").batched(2),
    "mixed": lambda urls: wds.RandomMix([resampled(urls[:1]), resampled(urls[1:])]),
    "no splitter": lambda urls: pipeline(wds.ResampledShards(urls)),
    "deterministic": lambda urls: pipeline(wds.ResampledShards(urls, deterministic=True)),
}


@pytest.mark.parametrize("name", RESAMPLED)
def test_a_resampled_webdataset_always_serves_any_number_of_workers(urls, name):
    assert verdicts(RESAMPLED[name](urls), 10, seconds=0.05) == {Sharding(MOST_SHARDS)}


def test_one_resampled_file_is_one_shard(urls):
    assert verdicts(resampled(urls[:1]), 2) == {Sharding(1, exact=True)}


def undivided(urls):
    return wds.WebDataset(urls, shardshuffle=False, workersplitter=None)


REPEATING = {
    "not resampled": undivided,
    "beside a resampled one": lambda urls: wds.RoundRobin(
        [undivided(urls[1:]), resampled(urls[:1])]
    ),
    "the same draws in each worker": lambda urls: pipeline(
        wds.ResampledShards(urls, deterministic=True, worker_seed=lambda: 0)
    ),
}


@pytest.mark.parametrize("name", REPEATING)
def test_a_webdataset_that_repeats_in_each_worker_is_still_found(urls, name):
    (verdict,) = verdicts(REPEATING[name](urls), 2)
    assert verdict.shards is None and verdict.repeats
