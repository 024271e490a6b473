import time

import numpy as np
import pytest
import torch
from helpers import codes, tune
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation import rehearse
from torch.utils.data import DataLoader, DistributedSampler, Subset, WeightedRandomSampler

import speedtune
from speedtune import Config, PadCollate
from speedtune.loading.lengths import known_lengths

KINDS = ["bucket", "tokens", "block"]
LENGTHS = np.random.default_rng(0).lognormal(3, 0.8, 2000).astype(int) + 1
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def loader(kind, lengths=LENGTHS, size=16, **arguments):
    config = Config(batch_size=size, sampling=kind)
    return config.loader(range(len(lengths)), lengths=lengths, collate_fn=list, **arguments)


@pytest.mark.parametrize("kind", KINDS)
@seeded
@given(st.lists(st.integers(0, 300), min_size=1, max_size=120), st.integers(1, 20), st.booleans())
def test_each_sample_comes_once_and_len_is_right(kind, lengths, size, drop_last):
    batches_of = loader(kind, lengths, size, drop_last=drop_last)
    count = len(batches_of)
    for _ in range(2):
        batches = list(batches_of)
        indices = [index for batch in batches for index in batch]
        assert len(batches) == count == len(batches_of) and all(batches)
        assert len(set(indices)) == len(indices)
        assert drop_last or len(indices) == len(lengths)
        if kind == "tokens":
            budget = batches_of.batch_sampler.token_budget
            assert all(len(batch) * max(lengths[i] for i in batch) <= budget for batch in batches)
        else:
            assert len(indices) == len(lengths) - drop_last * (len(lengths) % size)
            assert all(len(batch) == size for batch in batches[:-1])


@pytest.mark.parametrize("kind", KINDS)
def test_epochs_are_seeded_differ_and_obey_set_epoch(kind):
    torch.manual_seed(1)
    one, with_workers = loader(kind), loader(kind, num_workers=1)
    first, second = list(one), list(one)
    assert list(loader(kind)) != first  # A loader that is built anew each epoch still reshuffles.
    torch.manual_seed(1)
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < len(first) / 4
    assert [list(with_workers), list(with_workers)] == [first, second]
    one.batch_sampler.set_epoch(1)
    assert list(one) == second
    assert list(loader(kind, generator=torch.Generator().manual_seed(2))) != first


@pytest.mark.parametrize("kind", KINDS)
def test_drop_last_does_not_drop_the_same_samples_for_good(kind):
    dropping = loader(kind, LENGTHS[:205], drop_last=True)
    epochs = [{index for batch in dropping for index in batch} for _ in range(8)]
    assert len(epochs[0]) < 205 == len(set().union(*epochs))


@pytest.mark.parametrize("kind", ["bucket", "tokens"])
def test_length_batches_are_tight_and_come_in_no_order(kind):
    batches = list(loader(kind))
    longest = [LENGTHS[batch].max() for batch in batches]
    assert LENGTHS.sum() / np.dot(longest, list(map(len, batches))) > 0.85
    assert abs(np.corrcoef(longest, range(len(longest)))[0, 1]) < 0.3


def test_a_block_batch_reads_a_few_places_in_order():
    for batch in list(loader("block", LENGTHS[:1024])):
        assert batch == sorted(batch) and 1 < len({index // 16 for index in batch}) <= 9


@pytest.mark.parametrize("kind", KINDS)
def test_ranks_share_the_data_and_get_equally_many_batches(kind):
    ranks = [loader(kind, sampler=DistributedSampler(range(2000), 4, rank)) for rank in range(4)]
    for epoch in (0, 5):
        for rank in ranks:
            rank.sampler.set_epoch(epoch)
        counts, batches = [len(rank) for rank in ranks], [list(rank) for rank in ranks]
        assert len({*counts, *map(len, batches)}) == 1
        for rank, own in zip(ranks, batches, strict=True):
            assert sorted(index for batch in own for index in batch) == sorted(rank.sampler)


@pytest.mark.parametrize("kind", KINDS)
def test_weighted_sampling_survives(kind):
    weighted = loader(kind, sampler=WeightedRandomSampler([0, 1] * 1000, 500))
    count, batches = len(weighted), list(weighted)
    indices = [index for batch in batches for index in batch]
    assert count == len(batches) and len(indices) == 500 and all(index % 2 for index in indices)


class Sentences:
    def __len__(self):
        return len(LENGTHS)

    def __getitem__(self, index):
        return {"ids": torch.ones(LENGTHS[index]), "label": index}


def test_lengths_come_from_a_column_or_a_cached_scan(capsys):
    import datasets

    table = datasets.Dataset.from_dict({"length": [3, 1, 2]})
    assert known_lengths(Subset(table, [2, 0])).tolist() == [2, 3]

    class Noisy(Sentences):
        def __getitem__(self, index):
            print(end=".")
            return super().__getitem__(index)

    dataset, config = Noisy(), Config(batch_size=8, sampling="bucket")
    for _ in range(2):
        assert np.array_equal(config.loader(dataset).batch_sampler.lengths, LENGTHS)
    assert 2000 < len(capsys.readouterr().out) < 2100


@pytest.mark.usefixtures("virtual_time")
def test_the_study_finds_length_batches_and_the_config_rebuilds_them(tmp_path):
    widths = []

    def step(batch):
        widths.append(batch["ids"].shape[1])
        time.sleep(1e-5 * batch["ids"].numel())

    arguments = {"collate_fn": PadCollate(), "step": step, "restore": [], "budget": 12}
    result = tune(Sentences(), 32, shuffle=True, sampling="auto", num_workers=0, **arguments)
    assert result.config.sampling == "bucket" and codes(result) == {"sampling-changed"}
    assert widths[0] == LENGTHS.max()
    assert any(note.startswith("Padding is") and "before" in note for note in result.notes)
    result.config.save(tmp_path / "c.yaml")
    loaded = speedtune.load(tmp_path / "c.yaml").loader(Sentences(), collate_fn=PadCollate())
    torch.manual_seed(0)
    batches = list(loaded.batch_sampler)
    torch.manual_seed(0)
    assert batches == list(result.loader().batch_sampler)


def test_a_scan_that_would_not_fit_is_left_out():
    class Many(Sentences):
        def __len__(self):
            return 10**7

        def __getitem__(self, index):
            return super().__getitem__(index % 2000)

    arguments = {"collate_fn": PadCollate(), "num_workers": 0, "budget": 2}
    result = rehearse(Many(), 32, sampling="auto", **arguments)
    assert result.config.sampling == "random" and codes(result) == {"no-lengths"}
    with pytest.raises(speedtune.SpeedtuneError, match="10,000,000 samples would take"):
        rehearse(Many(), 32, sampling="bucket", **arguments)


def test_samples_that_are_padded_already_are_noticed():
    rows = (torch.arange(64) < torch.tensor(LENGTHS.clip(1, 63))[:, None]) * torch.arange(1, 65)
    result = rehearse(DataLoader(list(rows), 16), num_workers=0)
    assert any("come padded to one length" in note for note in result.notes)


@pytest.mark.timed
def test_blocks_win_on_a_compressed_hdf5_file(tmp_path):
    import h5py

    with h5py.File(tmp_path / "data.h5", "w") as file:
        rows = np.random.default_rng(0).integers(9, size=(8192, 512), dtype=np.int32)
        file.create_dataset("x", data=rows, chunks=(256, 512), compression="gzip")

    class Rows:
        rows = None

        def __len__(self):
            return 8192

        def __getitem__(self, index):
            if self.rows is None:
                self.rows = h5py.File(tmp_path / "data.h5", rdcc_nbytes=2**20)["x"]
            return self.rows[index]

    result = tune(Rows(), 64, shuffle=True, sampling="auto", num_workers=0)
    assert result.config.sampling == "block" and "shuffle is weaker" in result.warnings[0]
