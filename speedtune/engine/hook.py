"""A hook on the DataLoader class, through which the engine starts the epochs of marked loaders."""

import functools
from collections.abc import Callable
from typing import Any

import wrapt
from torch.utils.data import DataLoader

from speedtune._compat import dataloader, torchdata
from speedtune._compat.dataloader import Loader

StartIfMarked = Callable[[Loader], Any]  # Gives a loader's epoch, or None to leave it to torch.


def _hook(kind: type, start_if_marked: StartIfMarked) -> None:
    stock = getattr(kind, dataloader.START)

    @functools.wraps(stock)
    def start(loader: Loader) -> Any:
        epoch = start_if_marked(loader)
        return stock(loader) if epoch is None else epoch

    setattr(kind, dataloader.START, start)


@functools.cache
def install_hook(start_if_marked: StartIfMarked) -> None:
    """It stays for the rest of the process."""
    _hook(DataLoader, start_if_marked)
    # torchdata's loader has a start of its own, and accelerate may turn a marked loader into one.
    wrapt.register_post_import_hook(
        lambda _: _hook(torchdata.stateful_class(), start_if_marked), torchdata.MODULE
    )
