"""What a second run of a script finds in the cache."""

import argparse
import pickle

import datasets
import pytest
from scripted import Rows, scripted, sleep, train, workers
from torch.utils.data import DataLoader, default_collate

COLLATE = "collate = lambda rows: default_collate([row for row in rows if row[0] < 625])"


class Configured(Rows):
    def __init__(self, **args):
        self.args = argparse.Namespace(**args)

    def __len__(self):
        return self.args.size


def is_tuned(dataset, collate):
    names = {"default_collate": default_collate, "__name__": "script"}
    exec(collate, names)
    with scripted() as tuned:
        counts = train(DataLoader(dataset, 10, collate_fn=names["collate"]))[1]
    assert counts[0] == (0 if tuned else 3)
    return bool(tuned)


def test_a_pick_outlasts_moved_lines_and_another_learning_rate():
    runs = [(0.1, COLLATE), (0.3, "\n\n" + COLLATE), (0.1, COLLATE.replace("625", "526"))]
    tuned = [is_tuned(Configured(size=400, lr=lr), collate) for lr, collate in runs]
    assert tuned == [True, False, True]


def slowly(rows):
    sleep(0.02 * len(rows["index"]))
    return quickly(rows)


def quickly(rows):
    return {"index": rows["index"], "workers": [workers()] * len(rows["index"])}


def table(size, transform):
    return datasets.Dataset.from_dict({"index": range(size)}).with_transform(transform)


def last_workers(dataset):
    return train(batch.values() for batch in DataLoader(dataset, 10))[1][-1]


@pytest.mark.parametrize(("size", "transform"), [(400, quickly), (30, slowly)])
def test_hugging_face_training_and_evaluation_sets_are_two_loaders(size, transform):
    both = table(400, slowly), table(size, transform)
    with scripted(cache=False):
        assert [last_workers(each) for each in both] == [3, 0]


def test_a_hugging_face_set_that_is_shuffled_for_each_epoch_is_one_loader():
    rows = table(400, slowly)
    epochs = [rows.shuffle(seed=epoch) for epoch in range(2)]
    with scripted(cache=False) as tuned:
        assert [last_workers(each) for each in epochs] == [3, 3]
    assert len(tuned) == 1


def test_a_dataset_that_holds_a_module_is_reported(capsys):
    rows = Rows(20)
    rows.codec = pickle
    with scripted():
        train(DataLoader(rows, 10))
    assert "(Rows): num_workers=0" in capsys.readouterr().err
