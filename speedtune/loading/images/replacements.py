"""The functions that take the place of Pillow's and torchvision's while fusing is on.

Each passes whatever it has no kernel for on to the library's own, which it gets as `stock`.
"""

import functools
from collections.abc import Callable
from typing import Any

from PIL import Image

from speedtune.loading.images import chains, tables
from speedtune.loading.images.machine_code import proved
from speedtune.loading.images.operations import OPERATIONS
from speedtune.loading.images.pixels import is_pillows_own, is_rgb_once_loaded
from speedtune.loading.images.spot_checks import CHECKS
from speedtune.loading.pipelines import V1, V2, imported
from speedtune.loading.stock_code import REPLACED, is_unpatched, unreplaced

Function = Callable[..., Any]


def _with_kernel(operation: Function) -> Function:
    name = operation.__name__
    check = CHECKS[name]

    def run(stock: Function, *args: Any, **named: Any) -> Any:
        ours = operation(*args, **named) if name in proved and check.is_trusted else None
        if ours is None:
            return stock(*args, **named)
        return check.checked(ours, lambda: stock(*args, **named))

    return run


_PILLOWS = [(owner, each.__name__, _with_kernel(each)) for each, owner in OPERATIONS.items()]


def _compose_v1(stock: Function, chain: Any, *args: Any, **named: Any) -> Any:
    if len(args) != 1 or named or type(chain.transforms) not in (list, tuple):
        return stock(chain, *args, **named)
    return chains.run_chain(chain.transforms, args[0])


def _compose_v2(stock: Function, chain: Any, *args: Any, **named: Any) -> Any:
    is_empty = not chain.transforms  # That is an error there.
    return stock(chain, *args, **named) if is_empty else _compose_v1(stock, chain, *args, **named)


def _to_tensor(stock: Function, *args: Any, **named: Any) -> Any:
    if len(args) != 1 or named or not is_pillows_own(args[0]):
        return stock(*args, **named)
    return tables.looked_up(args[0], stock, "to_tensor")


def _pil_loader(stock: Function, *args: Any, **named: Any) -> Any:
    """torchvision's copies each RGB image, though nobody else holds it."""
    if len(args) != 1 or named or not is_unpatched(Image.Image.convert, "convert"):
        return stock(*args, **named)
    with open(args[0], "rb") as file:
        image = Image.open(file)
        if is_rgb_once_loaded(image) and not image.readonly:
            return image._new(image.im)
        return image.convert("RGB")


def _sites() -> list[tuple[Any, str, Function]]:
    """The class or module that has each function, if that is imported, and its name."""
    return [
        *_PILLOWS,
        (imported(V1, "Compose"), "__call__", _compose_v1),
        (imported(V2, "Compose"), "forward", _compose_v2),
        (imported(V1, "functional"), "to_tensor", _to_tensor),
        (imported("torchvision.datasets", "folder"), "pil_loader", _pil_loader),
    ]


@functools.cache
def _replacement(ours: Function, stock: Function) -> Function:
    @functools.wraps(stock)
    def replacement(*args: Any, **named: Any) -> Any:
        return ours(stock, *args, **named)

    REPLACED[replacement] = stock
    return replacement


def install() -> None:
    """A function that someone else has patched stays."""
    chains.look_again()
    for owner, name, ours in _sites():
        function = getattr(owner, name, None)
        if is_unpatched(function, name):
            setattr(owner, name, _replacement(ours, unreplaced(function)))


def remove() -> None:
    for owner, name, _ in _sites():
        function = getattr(owner, name, None)
        if unreplaced(function) is not function:
            setattr(owner, name, unreplaced(function))
