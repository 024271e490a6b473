"""Looks inside samples and batches of any shape, and through the heap."""

import dataclasses
import gc
import math
import types
from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch

_WHOLE = (torch.Tensor, np.ndarray, str, bytes, type, types.ModuleType)


def is_number_list(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(v, Number) for v in value[:16] + value[-1:])


def parts_of(value: Any) -> Iterable[Any] | None:
    """The values directly inside a sample or a batch, or None if it is a leaf."""
    if isinstance(value, _WHOLE):
        return None
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple):
        return None if is_number_list(value) else value
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if hasattr(value, "tobytes") or callable(value):  # An image, or code.
        return None
    return getattr(value, "__dict__", {}).values() or None


def leaves(value: object, depth: int = 8) -> Iterator[Any]:
    """The arrays, strings, lists of numbers and other plain values inside `value`."""
    parts = parts_of(value) if depth else None
    if parts is None:
        yield value
    else:
        for part in parts:
            yield from leaves(part, depth - 1)


def sample_length(sample: object) -> int:
    """The elements in a sample's largest array, or else the characters in its longest string."""
    elements = 0
    characters = 0
    for leaf in leaves(sample):
        if isinstance(leaf, torch.Tensor | np.ndarray) and leaf.ndim:
            elements = max(elements, math.prod(leaf.shape))
        elif isinstance(leaf, list):
            elements = max(elements, len(leaf))
        elif isinstance(leaf, str | bytes):
            characters = max(characters, len(leaf))
    return elements or characters


def instances_of(kind: type) -> list[Any]:
    """All that the process holds. It goes by `type`, since `isinstance` would wake lazy proxies."""
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]
