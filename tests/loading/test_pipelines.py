"""Running a chain stage by stage from the cache skips nothing that it would run."""

import pytest
import torch
from fused_images import OF_ANY_MODULE
from PIL import Image
from test_buffers import assert_same
from test_sample_cache import cached, seeded_epoch
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.transforms import v2


class Photos:
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.transform(Image.new("RGB", (3, 3), (index, 128, 255)))


@pytest.mark.parametrize("kind", [v2.Compose, lambda stages: torch.nn.Sequential(*stages)])
@pytest.mark.parametrize("change", OF_ANY_MODULE)
def test_the_cache_skips_no_change_to_a_chain(change, kind):
    inner = kind([transforms.CenterCrop(2), transforms.RandomErasing(0.5, (0.2, 0.3))])
    photos = Photos(transforms.Compose([transforms.ToTensor(), inner]))
    ours, stock = cached(photos), DataLoader(photos, 8, True)
    with OF_ANY_MODULE[change](inner):
        for epoch in range(2):
            assert_same(seeded_epoch(ours, epoch), seeded_epoch(stock, epoch))


def test_the_cache_runs_a_hook_on_a_kept_stage_from_the_moment_it_is_added():
    crop, calls = transforms.CenterCrop(2), []
    chain = transforms.Compose([transforms.ToTensor(), torch.nn.Sequential(crop)])
    loader = cached(Photos(chain))
    list(loader)
    next(batches := iter(loader))
    crop.register_forward_hook(lambda *_: calls.append(1))
    next(batches)
    assert len(calls) == 8
