"""Chains of transforms give the same results and draws fused as they do stage by stage."""

import ctypes
import functools
import io
from unittest import mock

import numpy as np
import pytest
import torch
from fused_images import (
    MEAN,
    OF_ANY_MODULE,
    STD,
    assert_unchanged,
    doubled,
    encoded,
    outcome,
    picture,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from test_operations import MODES, SIZES, needs_arrow, seeded
from torchvision import transforms, tv_tensors
from torchvision.transforms import InterpolationMode, functional, v2

from speedtune.errors import SpeedtuneWarning
from speedtune.loading.images import machine_code, random_stages
from speedtune.loading.images.fusing import fused

INTERPOLATIONS = st.sampled_from(["bilinear", "bicubic", "lanczos", "nearest"])
TARGETS = st.integers(2, 60) | st.tuples(st.integers(1, 60), st.integers(1, 60))


def scribble(image):
    """A stage of the user's, which edits in place and looks at the type."""
    if type(image) is Image.Image:
        ImageDraw.Draw(image).line((0, 0, 9, 9), "white")
    return image


def stages(library):
    filters = INTERPOLATIONS.map(InterpolationMode)
    return st.one_of(
        st.builds(library.Resize, TARGETS, filters),
        st.builds(library.RandomResizedCrop, TARGETS, interpolation=filters),
        st.builds(library.RandomResizedCrop, TARGETS, st.just((0.9, 1)), st.just((2, 3))),
        st.builds(library.CenterCrop, TARGETS),
        st.builds(
            library.RandomCrop,
            TARGETS,
            st.sampled_from([None, 0, 4, (1, 2)]),
            st.booleans(),
            st.sampled_from([0, 0, 9]),
            st.sampled_from(["constant", "constant", "edge"]),
        ),
        st.builds(library.RandomHorizontalFlip, st.sampled_from([0.5, 0.3, 1])),
        st.just(library.ColorJitter(0.4, 0.4, 0.4, 0.1)),
        st.just(library.RandAugment(interpolation=InterpolationMode.BILINEAR)),
        st.just(scribble),
    )


ENDINGS = {
    transforms: [
        [],
        [transforms.ToTensor()],
        [transforms.ToTensor(), transforms.Normalize(MEAN, STD), transforms.RandomErasing()],
        [transforms.ToTensor(), transforms.Normalize((0.5,), (0.2,), inplace=True)],
        [transforms.ToTensor(), transforms.Normalize(torch.tensor(MEAN), np.array(STD))],
        [transforms.ToTensor(), transforms.Normalize(MEAN, [0, 1, 1])],
        [transforms.PILToTensor(), transforms.ConvertImageDtype(torch.float32)],
        [transforms.PILToTensor(), transforms.ConvertImageDtype(torch.bfloat16)],
    ],
    v2: [
        [v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(MEAN, STD)],
        [v2.PILToTensor(), v2.ToDtype(torch.float32), v2.ToPureTensor()],
        [v2.ToImage(), v2.CenterCrop(5), v2.ToDtype(torch.float32, True), v2.Normalize([0.5], [2])],
        [v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(torch.tensor(MEAN), STD)],
        [v2.Normalize(MEAN, STD)],
    ],
}


def chains(library):
    parts = st.tuples(st.lists(stages(library), max_size=4), st.sampled_from(ENDINGS[library]))
    return parts.map(lambda both: library.Compose(both[0] + both[1]))


@pytest.mark.slow
@pytest.mark.parametrize("library", [transforms, v2])
@seeded
@given(data=st.data(), size=SIZES, mode=MODES)
def test_generated_chains(library, kernel_calls, data, size, mode):
    chain = data.draw(chains(library))
    for seed in range(4):
        assert_unchanged(lambda: chain(picture(*size, mode)), seed)


def training(library=transforms):
    ending = ENDINGS[library][2 if library is transforms else 0][: 2 + (library is v2)]
    return library.Compose([library.RandomResizedCrop(24), library.RandomHorizontalFlip(), *ending])


@needs_arrow
@pytest.mark.parametrize("library", [transforms, v2])
def test_the_usual_chain_is_one_resize_and_one_look_up(library, kernel_calls):
    for seed in range(20):
        assert_unchanged(lambda: training(library)(picture(90, 70)), seed)
    assert [kernel_calls[name] for name in ("resample_rows", "look_up")] == [20, 20]


@pytest.mark.parametrize("library", [transforms, v2])
def test_padded_crops_from_memory(library, kernel_calls):
    chain = library.Compose([library.RandomCrop(32, 4), library.RandomHorizontalFlip()])
    for seed in range(30):
        assert_unchanged(lambda: chain(picture(32, 32)), seed)


@pytest.mark.parametrize("kind", [torch.Tensor, tv_tensors.Image])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_tensors_in_any_layout(kind, channels, kernel_calls):
    chain = v2.Compose([v2.ToDtype(torch.float32, True), v2.Normalize([0.4], [0.3])])
    last = torch.randint(256, (9, 11, channels), dtype=torch.uint8).permute(2, 0, 1)
    for whole in (last, last.clone(memory_format=torch.contiguous_format)):
        for view in (whole, whole[:, 1:8, 2:9], whole[:, ::2, ::3], whole.mT, whole[:, :1]):
            assert_unchanged(functools.partial(chain, view.as_subclass(kind)))
    assert kernel_calls["look_up"] == (1 if channels == 1 else 6)


def test_several_inputs_and_structures(kernel_calls):
    image, mask = picture(50, 40), tv_tensors.Mask(torch.arange(2000).reshape(40, 50))
    assert_unchanged(lambda: training(v2)(image, mask))
    assert_unchanged(lambda: training(v2)({"image": image, "mask": mask}))


@needs_arrow
@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"auto_augment": "rand-m9", "re_prob": 0.5}, {"is_training": False}]
)
def test_timms_pipelines(options, kernel_calls):
    from timm.data import create_transform

    chain = create_transform(32, **{"is_training": True, "interpolation": "bicubic"} | options)
    for seed in range(30):
        assert_unchanged(lambda: chain(picture(90, 70)), seed)
    assert kernel_calls["look_up"] == 30 and kernel_calls["resample_rows"] >= 29


@pytest.mark.slow
def test_an_image_processor(kernel_calls):
    from transformers import CLIPImageProcessor

    process = CLIPImageProcessor(size={"shortest_edge": 30}, crop_size=28)
    assert_unchanged(lambda: process([picture(90, 70), picture(50, 60, "L")]))


@pytest.mark.slow
def test_timms_own_to_tensor_keeps_its_dtype(kernel_calls):
    from timm.data.transforms import ToTensor

    for dtype in (torch.float32, torch.float16):
        chain = transforms.Compose([ToTensor(dtype)])
        assert assert_unchanged(functools.partial(chain, picture(9, 9)))[1] is dtype


def test_a_crop_of_a_huge_image_warns(kernel_calls, monkeypatch):
    image, chain = (
        picture(50, 40),
        transforms.Compose([transforms.RandomResizedCrop(9, (0.9, 0.95))]),
    )
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1200)
    assert_unchanged(lambda: chain(image))
    assert "decompression bomb" in outcome(lambda: chain(image))[1][0]


def test_an_untouched_image_stays_the_same_object():
    image, chain = picture(30, 30), transforms.Compose([transforms.Resize(30)])
    with fused():
        assert chain(image) is image


def test_a_damaged_file_raises_after_the_same_draws(kernel_calls):
    data = encoded(picture(90, 70))[:2000]
    assert assert_unchanged(lambda: training()(Image.open(io.BytesIO(data))))[0] is OSError


def test_so_does_a_closed_image(kernel_calls):
    image = picture(50, 40)
    image.close()
    assert assert_unchanged(lambda: training()(image))[0] is ValueError


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return 2 * result if function.__name__ == "div_" else result


def upside_down(owner, name):
    stock = getattr(owner, name)
    turning = functools.wraps(stock)(lambda *args, **kwargs: stock(*args, **kwargs).rotate(180))
    return mock.patch.object(owner, name, turning)


def of_normalize(change):
    return lambda chain: change(chain.transforms[-1])


CHANGES = {
    **{name: of_normalize(each) for name, each in OF_ANY_MODULE.items() if "global" not in name},
    "global hook": lambda _: torch.nn.modules.module.register_module_forward_hook(
        lambda module, given, result: result * 2 if torch.is_tensor(result) else result.rotate(90)
    ),
    "patched ToTensor": lambda _: doubled(transforms.ToTensor, "__call__"),
    "patched Compose": lambda _: doubled(transforms.Compose, "__call__"),
    "patched to_tensor": lambda _: doubled(functional, "to_tensor"),
    "patched normalize": lambda _: doubled(functional, "normalize"),
    "patched kernel": lambda _: doubled(functional.F_t, "normalize"),
    "patched resized_crop": lambda _: upside_down(functional, "resized_crop"),
    "patched resize": lambda _: upside_down(Image.Image, "resize"),
    "patched crop": lambda _: upside_down(Image.Image, "crop"),
    "own box": lambda c: mock.patch.object(c.transforms[0], "get_params", lambda *_: (1, 2, 9, 9)),
    "other size": lambda chain: mock.patch.object(chain.transforms[0], "size", (9, 12)),
    "function mode": lambda _: Doubling(),
    "other mean": of_normalize(lambda each: mock.patch.object(each, "mean", [0.1, 0.2, 0.3])),
    "mean for each row": of_normalize(lambda e: mock.patch.object(e, "mean", torch.rand(24, 1))),
    "trained mean": of_normalize(
        lambda each: mock.patch.object(each, "mean", torch.ones(3).requires_grad_())
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_fusing_skips_no_change(change, kernel_calls):
    chain, image = training(), picture(50, 40)
    unchanged = assert_unchanged(lambda: chain(image))
    with CHANGES[change](chain):
        assert assert_unchanged(lambda: chain(image)) != unchanged


def test_another_default_dtype(kernel_calls):
    assert_unchanged(lambda: training()(picture(50, 40)))
    torch.set_default_dtype(torch.float64)
    try:
        assert assert_unchanged(lambda: training()(picture(50, 40)))[1] is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@needs_arrow
@pytest.mark.parametrize("name", ["resample_rows", "look_up"])
def test_a_wrong_kernel_is_caught_at_once_and_not_used_again(name, monkeypatch):
    chain, image = (
        transforms.Compose([transforms.Resize(9), transforms.ToTensor()]),
        picture(50, 40),
    )
    stock, calls = outcome(lambda: chain(image))[0], []

    def wrong(*arguments):
        calls.append(ctypes.memset(arguments[8], 7, 64))  # That is where both write their result.

    monkeypatch.setattr(machine_code.kernels, name, wrong)
    with fused():
        result, (warned,), *_ = outcome(lambda: chain(image))
        assert result == stock == outcome(lambda: chain(image))[0]
    assert "A spot check found" in warned and len(calls) == 1


@needs_arrow
def test_spot_checks_go_on(monkeypatch):
    image = picture(20, 20)
    with fused():
        for _ in range(600):
            image.resize((9, 9))
        monkeypatch.setattr(machine_code.kernels, "resample_rows", lambda *_: 0)
        with pytest.warns(SpeedtuneWarning, match="resizing differs"):
            for _ in range(512):
                image.resize((9, 9))


def test_a_torchvision_that_draws_otherwise_keeps_its_own_stage(monkeypatch):
    monkeypatch.setattr(random_stages, "_ATTEMPTS", 0)
    for seed in range(12):
        assert_unchanged(lambda: training()(picture(50, 40)), seed)
