"""Checks the rows that one batch is made from, in tables too large to compare for every batch.

A table here is a list, dict or array with an entry for each sample, such as the labels or a
DataFrame's columns. Tensors are left out, since torch counts the writes to them.
"""

import marshal
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import Subset

from speedtune.state.walk import Found

_SMALL_TABLE = 256  # The watch for writes compares all of these.
_ROW_BYTES, _PROBES = 2048, 8
_MOST_TABLES = 8
Read = Callable[[Sequence[Any]], bytes]


def _entries(get: Callable[[Any], Any], are_objects: bool, keys: Sequence[Any]) -> bytes:
    rows = list(map(get, keys))
    # Unlike pickle it runs no code of the user's. This version ignores which objects are shared.
    return marshal.dumps(list(map(vars, rows)) if are_objects else rows, 2)


def _array_rows(array: Any, keys: Sequence[Any]) -> bytes:
    if array.nbytes > _ROW_BYTES * len(array):
        array = array.reshape(len(array), -1)
        array = array[:, :: array.shape[1] // _PROBES | 1]
    return bytes(array[keys].tobytes())


def _entries_reader(table: Any) -> Read | None:
    read = partial(_entries, table.__getitem__, hasattr(table[0], "__dict__"))
    return read if len(read([0])) <= _ROW_BYTES else None


def _reader(table: Any, count: int) -> Read | None:
    if type(table) is np.ndarray and table.shape[1:] == (count,) and len(table) != count:
        table = table.T  # A DataFrame keeps its columns as the rows of an array.
    if type(table) is np.ndarray and table.dtype == object and table.shape == (count,):
        with suppress(ValueError):  # marshal can't write these, so only their addresses count.
            return _entries_reader(table)
    if isinstance(table, np.ndarray) and table.flags.writeable and len(table) == count:
        is_cheap = table.flags.c_contiguous and not isinstance(table, np.memmap)
        is_wide = table.nbytes > _ROW_BYTES * count
        return partial(_array_rows, table) if is_cheap or not is_wide else None
    if type(table) in (list, dict) and len(table) == count:
        return _entries_reader(table)
    return None


class SampleRows:
    """A worker's digests equal the script's unless the script has changed those rows since."""

    def __init__(self, dataset: Any, reached: Iterable[Found]) -> None:
        self._subsets, self._tables = [], dict[str, Read]()
        while type(dataset) is Subset:
            self._subsets.append(dataset)
            dataset = dataset.dataset
        count = 0
        with suppress(Exception):
            count = len(dataset)
        for found in reached if count > _SMALL_TABLE else ():
            with suppress(Exception):
                if len(self._tables) < _MOST_TABLES and (read := _reader(found.thing, count)):
                    self._tables[found.path] = read

    def digests(self, index: Any) -> dict[str, int]:
        """By the tables' paths."""
        digests = {}
        with suppress(Exception):  # The dataset's keys may be anything.
            keys = index if type(index) is list else [index]
            for subset in self._subsets if self._tables else ():
                keys = [subset.indices[key] for key in keys]
            for path, read in self._tables.items():
                digests[path] = zlib.crc32(read(keys))
        return digests

    def changed(self, index: Any, earlier: dict[str, int]) -> str | None:
        now = self.digests(index)
        return next((path for path, digest in earlier.items() if now.get(path) != digest), None)
