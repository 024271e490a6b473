"""Images, and a comparison of whatever a transform does with and without `fuse_transforms`."""

import functools
import io
import random
import warnings
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch.nn.modules import module as modules

from speedtune.loading.images.fusing import fused

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def picture(width, height, mode="RGB", seed=0):
    """Noise beside flat areas of the extreme values, where filters overshoot."""
    values = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    values[: height // 4], values[:, : width // 5] = 255, 0
    image = Image.fromarray(values).convert(mode)
    image.info["dpi"] = (72, 72)
    return image


def encoded(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def described(value):
    if isinstance(value, torch.Tensor):
        memory = value.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        return type(value), value.dtype, value.shape, value.stride(), value.requires_grad, memory
    if isinstance(value, Image.Image):
        return type(value), value.mode, value.size, value.info, value.tobytes()
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.strides, value.tobytes()
    if hasattr(value, "items"):
        return described(list(value.items()))
    return [*map(described, value)] if isinstance(value, list | tuple) else value


def outcome(function, seed=0):
    """Its result or its error, its warnings, and the next random numbers."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            result = described(function())
        except Exception as error:
            result = type(error), str(error).partition(" at 0x")[0]
    return result, [str(each.message) for each in warned], torch.rand(1).item(), random.random()


def assert_unchanged(function, seed=0):
    stock = outcome(function, seed)
    with fused():
        assert outcome(function, seed) == stock
    return stock[0]


class Photos:
    def __init__(self, transform, count=16):
        self.transform, self.count = transform, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.transform(picture(40 + index % 7, 36, seed=index)), index % 2


def doubled(owner, name):
    stock = getattr(owner, name)
    doubling = functools.wraps(stock)(lambda *args, **kwargs: 2 * stock(*args, **kwargs))
    return mock.patch.object(owner, name, doubling)


def after(module, given, result):
    return 2 * result


def before(module, given):
    return 2 * given[0]


OF_ANY_MODULE = {
    "hook": lambda module: module.register_forward_hook(after),
    "pre-hook": lambda module: module.register_forward_pre_hook(before),
    "global hook": lambda module: modules.register_module_forward_hook(after),
    "global pre-hook": lambda module: modules.register_module_forward_pre_hook(before),
    "own forward": lambda module: doubled(module, "forward"),
    "patched forward": lambda module: doubled(type(module), "forward"),
    "patched call": lambda module: doubled(type(module), "__call__"),
}
