"""Looks inside samples and batches of any shape, and through the heap."""

import dataclasses
import gc
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch


def is_number_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(v, Number) for v in value[:16] + value[-1:])


def leaves(value: Any, depth: int = 8) -> Iterator[Any]:
    """The arrays, strings, lists of numbers and other plain values inside `value`."""
    parts: Any = None
    if depth and not isinstance(value, torch.Tensor | np.ndarray | type):
        if isinstance(value, Mapping):
            parts = value.values()
        elif isinstance(value, list | tuple):
            parts = None if is_number_list(value) else value
        elif dataclasses.is_dataclass(value):
            parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        elif hasattr(value, "__dict__") and not hasattr(value, "tobytes") and not callable(value):
            parts = vars(value).values()
    if parts is None:
        yield value
    else:
        for part in parts:
            yield from leaves(part, depth - 1)


def sample_length(sample: Any) -> int:
    """The elements in a sample's largest array, or else the characters in its longest string."""
    arrays, strings = [0], [0]
    for leaf in leaves(sample):
        if isinstance(leaf, torch.Tensor | np.ndarray) and leaf.ndim:
            arrays.append(int(np.prod(leaf.shape)))
        elif isinstance(leaf, list):
            arrays.append(len(leaf))
        elif isinstance(leaf, str | bytes):
            strings.append(len(leaf))
    return max(arrays) or max(strings)


def instances_of(kind: type) -> list[Any]:
    """All that the process holds. It goes by `type`, since `isinstance` would wake lazy proxies."""
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]
