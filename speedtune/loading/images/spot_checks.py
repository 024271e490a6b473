"""Compares a kernel's results with its library's while a job runs."""

import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from speedtune.errors import SpeedtuneWarning
from speedtune.notices import warning

T = TypeVar("T")

_EARLY_USES = (1, 8, 64)
_EVERY = 512


def _are_same(ours: Any, theirs: Any) -> bool:
    if type(ours) is not type(theirs):
        return False
    if not isinstance(ours, torch.Tensor):
        return bool(ours == theirs)  # For images, this covers the mode, the size and the `info`.
    layouts = [(each.dtype, each.shape, each.stride()) for each in (ours, theirs)]
    return layouts[0] == layouts[1] and ours.numpy().tobytes() == theirs.numpy().tobytes()


class _Comparing(threading.local):
    is_on = False  # Whether this thread is getting a library's result, in which no kernel may run.


_comparing = _Comparing()


def by_library(function: Callable[[], T]) -> T:
    was_on, _comparing.is_on = _comparing.is_on, True
    try:
        return function()
    finally:
        _comparing.is_on = was_on


class SpotCheck:
    """For one kind of operation, in one process. It counts, and so draws no random number."""

    def __init__(self, operation: str) -> None:
        self._operation = operation
        self.uses = 0
        self.has_failed = False

    @property
    def is_trusted(self) -> bool:
        return not (self.has_failed or _comparing.is_on)

    def is_due(self) -> bool:
        """To be asked once for each use."""
        self.uses += 1
        return self.uses in _EARLY_USES or not self.uses % _EVERY

    def compare(self, ours: Any, theirs: Any) -> None:
        if not _are_same(ours, theirs):
            self.has_failed = True
            text = warning("kernel-differs", operation=self._operation).text
            warnings.warn(text, SpeedtuneWarning, stacklevel=1)

    def checked(self, ours: T, library_result: Callable[[], T]) -> T:
        """Gives `ours`, or the library's result where it is time to compare them."""
        if not self.is_due():
            return ours
        theirs = by_library(library_result)
        self.compare(ours, theirs)
        return theirs


CHECKS = {
    "resize": SpotCheck("resizing"),
    "blend": SpotCheck("blending"),
    "convert": SpotCheck("conversion of colours"),
    "transform": SpotCheck("rotating and shearing"),
    "table": SpotCheck("conversion to a tensor"),
}
