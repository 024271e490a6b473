"""Checks the rows that one batch is made from, in tables too large to compare for every batch.

In a list or dict, these are the entries that the worker has read. In an array with a row for each
sample, they are those of the batch's samples. Few arrays need that where the kernel watches pages.
"""

import bisect
import itertools
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, get_worker_info

from speedtune.common.stand_in import innermost
from speedtune.engine.workers.recorded_keys import RECORDABLE, record_keys
from speedtune.engine.workers.row_digests import MOST_ITEMS, method_and_digest, row_digests
from speedtune.state.held import is_dataset
from speedtune.state.reachable import Reachable
from speedtune.state.walk import Found, tables_of

_SMALL_TABLE = 16
_MOST_TABLES = 64  # Of lists and dicts. Those that a batch does not read cost nothing.
_MOST_ARRAYS = 16
_BATCH_BYTES = 2**20  # Of one array. Beyond that, only some places in each row are compared.
# A table that is read more, as a vocabulary is, is left to the watch for writes.
_READS_PER_SAMPLE = 32
_ENTRIES_PER_SAMPLE = 4
_LEAST_SAMPLES = 16  # A smaller batch may read as much as one of this size.
_MOST_EXCESSES = 3  # The first batches may build an index.
_PLAIN_KEYS = (int, str, bytes, float, tuple, slice)

_Entry = tuple[Any, int, int]  # Its key, a method of `row_digests` and the digest by that.


def _inner_keys(dataset: Any, keys: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
    """Each dataset in torch's wrappers, with the keys that it gets."""
    if type(dataset) is Subset:
        yield from _inner_keys(dataset.dataset, [dataset.indices[key] for key in keys])
    elif type(dataset) is ConcatDataset:
        ends = dataset.cumulative_sizes
        for number, (inner, start) in enumerate(zip(dataset.datasets, [0, *ends], strict=False)):
            own = [key - start for key in keys if bisect.bisect(ends, key) == number]
            yield from _inner_keys(inner, own)
    else:
        yield dataset, keys


def _by_rows(array: Any, counts: Iterable[int]) -> Any:
    """A DataFrame keeps its columns as the rows of an array."""
    return array.T if array.ndim == 2 and len(array) not in counts else array


def _array_digest(array: Any, keys: list[Any]) -> object:
    if array.dtype == object:
        return [method_and_digest(row, in_fork=False)[1] for row in array[keys].ravel()]
    step = array[:1].nbytes * len(keys) // _BATCH_BYTES + 1
    if step > 1:
        return [zlib.crc32(array[key, ...].flat[:: 64 * step + 1].tobytes()) for key in keys]
    return zlib.crc32(array[keys].tobytes())


def _filled_fields(row: Any) -> int:
    fields = row if type(row) is dict else next(iter(tables_of(row)), {})
    return sum(value is not None for value in fields.values())


class _Table:
    """A list or dict. In a worker, `entries` are those that the current batch has read."""

    def __init__(self, found: Found) -> None:
        self.path = found.path
        self.thing = found.thing
        base: Any = type(self.thing)  # Its own methods will record the keys.
        self._get = dict.get if issubclass(base, dict) else base.__getitem__
        self.entries: list[_Entry] = []
        self._in_fork = True
        self._fields: dict[str, int] = {}  # How many each of those entries had, by its name.
        self._edited: dict[Any, _Entry] = {}  # How entries were before loading changed them.
        self._samples = self._reads = self._excesses = 0

    def __getstate__(self) -> dict[str, Any]:
        """A worker that is not forked has to find its own, which may be a global variable."""
        return vars(self) | {"thing": None, "_in_fork": False}

    def _rows(self, keys: Iterable[Any]) -> Iterator[Any]:
        return map(self._get, itertools.repeat(self.thing), keys)

    def holds(self, entries: list[_Entry]) -> bool:
        """Whether those entries are as they were."""
        try:
            keys, methods, digests = zip(*entries, strict=True)
            if methods.count(methods[0]) == len(methods):
                return row_digests(self._rows(keys), methods[0]) == digests
        except Exception:  # One is gone, or of another kind now.
            return False
        return all(self.holds([entry]) for entry in entries)

    def begin_batch(self, samples: int, records: bool) -> None:
        if records and not self._samples and self.thing is not None:
            record_keys(self.thing, self.on_read)
        self.entries, self._fields = [], {}
        self._excesses += self._is_read_too_much()
        self._samples, self._reads = max(samples, _LEAST_SAMPLES), 0

    def end_batch(self) -> bool:
        """Whether loading has changed an entry, other than by filling in a field of it."""
        is_changed = False
        for entry in self.entries:
            if not self.holds([entry]):
                name = repr(entry[0])
                is_first_change = name not in self._edited
                self._edited[name] = entry
                with suppress(LookupError):  # It has removed the entry.
                    (row,) = self._rows([entry[0]])
                    is_changed |= is_first_change and _filled_fields(row) <= self._fields[name]
        return is_changed

    def _is_read_too_much(self) -> bool:
        return self._reads > _READS_PER_SAMPLE * self._samples

    def on_read(self, key: Any) -> bool:
        self._reads += 1
        if len(self.entries) >= _ENTRIES_PER_SAMPLE * self._samples:
            self._reads += _READS_PER_SAMPLE * self._samples
        if self._is_read_too_much():
            return self._excesses < _MOST_EXCESSES
        with suppress(Exception):  # The read itself raises that too.
            if isinstance(key, np.generic | torch.Tensor):
                key = key.item()
            if _is_plain(key) and (name := repr(key)) not in self._fields:
                (row,) = self._rows([key])
                self._fields[name] = _filled_fields(row)
                entry = self._edited.get(name) or (key, *method_and_digest(row, self._in_fork))
                self.entries.append(entry)
        return True


def _is_plain(key: Any) -> bool:
    return all(map(_is_plain, key)) if type(key) is tuple else type(key) in _PLAIN_KEYS


class SampleRows:
    """A worker's digests equal the script's unless the script has changed those rows since."""

    def __init__(self, dataset: Any, reached: Iterable[Found], *, records: bool) -> None:
        """Unless it `records` the keys, it compares the entries at the samples' own indices."""
        self._records = records
        self._dataset = innermost(dataset)
        self._tables: list[_Table] = []
        self._arrays: list[Found] = []
        self._is_pickled = False
        self._counts: set[int] = set()  # Of the samples in each dataset.
        with suppress(Exception):
            self._counts = {len(each) for each, _ in _inner_keys(self._dataset, [])}
        for found in reached:
            if self._is_table(found) and len(self._tables) < _MOST_TABLES:
                self._tables.append(_Table(found))
            elif self._has_row_for_each(found.thing) and len(self._arrays) < _MOST_ARRAYS:
                self._arrays.append(found)

    @property
    def paths(self) -> list[str]:
        """Of its tables and arrays. Digests can be compared where these are the same."""
        return [table.path for table in self._tables] + [found.path for found in self._arrays]

    def _is_table(self, found: Found) -> bool:
        """A library's dict may be a cache. A short one in a table is compared with its row."""
        thing = found.thing
        if type(thing) not in RECORDABLE or len(thing) <= _SMALL_TABLE:
            return False
        if type(thing) is list and is_dataset(thing[0]):
            return False
        paths = tuple(f"{each.path}[" for each in self._tables)
        is_in_row = len(thing) <= MOST_ITEMS and found.path.startswith(paths)
        return not is_in_row and (found.users or not isinstance(thing, dict))

    def _has_row_for_each(self, array: Any) -> bool:
        if not issubclass(type(array), np.ndarray) or not array.ndim or not array.flags.writeable:
            return False
        count = len(_by_rows(array, self._counts))
        return count > _SMALL_TABLE and count in self._counts

    def __getstate__(self) -> dict[str, Any]:
        arrays = [Found(each.path, each.thing, each.users) for each in self._arrays]
        return vars(self) | {"_arrays": arrays, "_is_pickled": True}

    def _find_tables(self) -> None:
        info: Any = get_worker_info()
        reached = Reachable({"dataset": info.dataset}).objects
        things = {each.path: each.thing for each in reached if type(each.thing) in RECORDABLE}
        for table in self._tables:
            table.thing = things.get(table.path)

    def _keys_by_length(self, index: Any) -> dict[int, list[Any]]:
        """Those of a batch, by the length of their dataset."""
        keys: dict[int, list[Any]] = {}
        outer_keys = index if type(index) is list else [index]
        with suppress(Exception):  # The dataset's keys may be anything.
            for dataset, own in _inner_keys(self._dataset, outer_keys):
                keys.setdefault(len(dataset), []).extend(own)
        return keys

    def _array_digests(self, index: Any) -> dict[int, object]:
        digests: dict[int, object] = {}
        keys = self._keys_by_length(index)
        with suppress(Exception):
            for number, found in enumerate(self._arrays):
                array = _by_rows(found.thing, self._counts)
                if keys.get(len(array)):
                    digests[number] = _array_digest(array, keys[len(array)])
        return digests

    def digests(self, index: Any) -> dict[str, Any]:
        """For a worker to call before it loads a batch. Loading the batch fills them in."""
        if self._is_pickled:
            self._is_pickled = False
            self._find_tables()
        for table in self._tables:
            table.begin_batch(len(index) if type(index) is list else 1, self._records)
            if not self._records and table.thing is not None:
                for key in self._keys_by_length(index).get(len(table.thing), ()):
                    table.on_read(key)
        arrays = self._array_digests(index) if self._arrays else {}
        return {"entries": [table.entries for table in self._tables], "arrays": arrays}

    def edited(self) -> tuple[str, ...]:
        """In a worker, after each batch: the tables in which loading it has changed an entry."""
        return tuple(table.path for table in self._tables if table.end_batch())

    def entries_read(self) -> list[tuple[Any, Any]]:
        """In a worker: the table and the key of each, for the latest batch."""
        return [(table.thing, entry[0]) for table in self._tables for entry in table.entries]

    def changed(self, index: Any, earlier: dict[str, Any]) -> str | None:
        """The path of a table whose rows are no longer as the worker had them."""
        for table, entries in zip(self._tables, earlier.get("entries", ()), strict=False):
            if entries and not table.holds(entries):
                return table.path
        if earlier.get("arrays"):
            now = self._array_digests(index)
            for number, digest in earlier["arrays"].items():
                if now.get(number) != digest:
                    return str(self._arrays[number].path)
        return None
