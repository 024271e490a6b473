"""Runs a chain of transforms, with the stages that it knows joined up."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

from PIL import Image

from speedtune.loading.images import tables
from speedtune.loading.images.planned import Planned, can_plan, plain
from speedtune.loading.images.random_stages import SHORTCUTS, run_random_stage
from speedtune.loading.pipelines import V1, V2, Stage, in_turn
from speedtune.loading.stock_code import has_stock_calls, has_torch_mode, is_altered, is_unpatched

_LIBRARIES = (f"{V1}.", "timm.data.transforms")
# These only crop, resize and flip the image that they are given.
_RESIZING = {"Resize", "RandomResizedCrop", "RandomResizedCropAndInterpolation"}
_MOVING = {*_RESIZING, "CenterCrop", "RandomCrop", "RandomHorizontalFlip"}
# These treat each value alone, and draw nothing. With each are the attributes that it reads.
_POINTWISE = {
    "ToTensor": ("dtype",),  # Only timm's has it.
    "MaybeToTensor": (),
    "PILToTensor": (),
    "MaybePILToTensor": (),
    "ToImage": (),
    "ToPureTensor": (),
    "ConvertImageDtype": ("dtype",),
    "ToDtype": ("dtype", "scale"),
    "Normalize": ("mean", "std", "inplace"),
}
# What each kind of stage calls, in the modules where a patch would reach it.
_CALLED = {
    "pointwise": {
        f"{V1}.functional": "to_tensor pil_to_tensor convert_image_dtype normalize",
        f"{V1}._functional_tensor": "convert_image_dtype normalize",
        f"{V2}.functional": "to_tensor pil_to_tensor to_image to_dtype normalize",
    },
    "moving": {
        f"{V1}.functional": "crop center_crop resize resized_crop hflip pad",
        f"{V1}._functional_pil": "crop resize hflip pad",
        f"{V2}.functional": "crop center_crop resize resized_crop horizontal_flip pad",
    },
}
# A stage's own methods, in one version of torchvision or another.
_METHODS = {"transform", "_transform", "make_params", "_get_params", "get_params"}


@functools.cache
def _are_stock(kind: str) -> bool:
    owners = [(sys.modules.get(module), names) for module, names in _CALLED[kind].items()]
    return all(
        is_unpatched(getattr(owner, name, None), name)
        for owner, names in [*owners, (Image.Image, "crop resize transpose")]
        if owner
        for name in names.split()
    )


@functools.cache
def _known_name(kind: type) -> str | None:
    """The name of a library's own class, unless it has been patched."""
    if not (str(kind.__module__).startswith(_LIBRARIES) and has_stock_calls(kind)):
        return None
    methods = (getattr(kind, name) for name in _METHODS if hasattr(kind, name))
    return kind.__name__ if all(is_unpatched(each, *_METHODS) for each in methods) else None


def look_again() -> None:
    """The script may have patched a library since."""
    _are_stock.cache_clear()
    _known_name.cache_clear()


def _name_of(stage: Stage) -> str | None:
    name = _known_name(type(stage))  # type: ignore[arg-type, unused-ignore]
    return (
        name if name and not is_altered(stage) and vars(stage).keys().isdisjoint(_METHODS) else None
    )


def _pointwise(stages: Sequence[Stage], names: Sequence[Any], value: Any) -> Any:
    key = tables.key_of(stages, [_POINTWISE[name] for name in names])
    if key is None or not _are_stock("pointwise"):
        return in_turn(stages, value)
    return tables.looked_up(value, functools.partial(in_turn, stages), key)


def _moved(stage: Stage, name: Any, value: Any) -> Any:
    if type(value) is not Planned:
        if not (can_plan(value) and _are_stock("moving") and not has_torch_mode()):
            return stage(value)
        if name in _RESIZING:
            value = Planned(value, value.size)
    return run_random_stage(SHORTCUTS[name], stage, value) if name in SHORTCUTS else stage(value)


def run_chain(stages: Sequence[Stage], value: Any) -> Any:
    """Gives what calling the stages in turn would."""
    at = 0
    while at < len(stages):
        stage, name = stages[at], _name_of(stages[at])
        at += 1
        if name in _MOVING:
            value = _moved(stage, name, value)
        elif name in _POINTWISE:
            run, names = [stage], [name]
            while at < len(stages) and (name := _name_of(stages[at])) in _POINTWISE:
                run.append(stages[at])
                names.append(name)
                at += 1
            value = _pointwise(run, names, plain(value))
        else:
            value = stage(plain(value))
    return plain(value)
