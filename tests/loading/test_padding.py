import numpy as np
import pytest
import torch

from speedtune import PadCollate, SpeedtuneError


def test_tensors_arrays_and_lists_pad_alike():
    for make in (torch.tensor, np.array, list):
        padded, mask = PadCollate(-1, mask=True)([make([1, 0]), make([3])])
        assert padded.tolist() == [[1, 0], [3, -1]] and padded.dtype == torch.int64
        assert mask.tolist() == [[True, True], [True, False]]


def test_dicts_pad_by_key_to_a_multiple():
    samples = [
        {"ids": [5, 6, 7], "labels": [1, 1, 1], "box": torch.ones(2), "name": "a", "words": ["x"]},
        {"ids": [], "labels": [2], "box": torch.zeros(2), "name": "b", "words": ["y", "z"]},
    ]
    batch = PadCollate({"labels": -100, "box": None}, mask="attention_mask", multiple=4)(samples)
    assert (
        batch["ids"].tolist() == [[5, 6, 7, 0], [0, 0, 0, 0]] and batch["ids"].dtype == torch.int64
    )
    assert batch["labels"].tolist() == [[1, 1, 1, -100], [2, -100, -100, -100]]
    assert batch["attention_mask"].sum(1).tolist() == [3, 0] and batch["box"].shape == (2, 2)
    assert (batch["name"], batch["words"]) == (["a", "b"], [["x"], ["y", "z"]])


def test_tuples_of_audio_pad_along_their_last_dimension():
    samples = [(torch.ones(2, 3), 0), (torch.ones(2, 5), 1)]
    audio, labels, mask = PadCollate(mask=True, dim=-1)(samples)
    assert audio.shape == (2, 2, 5) and audio.sum() == 16
    assert labels.tolist() == [0, 1] and mask.sum(1).tolist() == [3, 5]
    with pytest.raises(SpeedtuneError, match="dimension that varies"):
        PadCollate()(samples)
