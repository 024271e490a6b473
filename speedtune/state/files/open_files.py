"""The files that a process, or its dataset, keeps open."""

import io
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import psutil

from speedtune.state.held import NEAREST, held_by


def _linked_files(folder: str) -> set[str]:
    paths = set()
    for link in os.listdir(folder):
        with suppress(OSError):  # It is closed by now.
            paths.add(os.readlink(os.path.join(folder, link)))
    return {path for path in paths if os.path.isabs(path) and os.path.isfile(path)}


def open_files() -> set[str]:
    """psutil is asked only where there is no /proc, since it can't parse gVisor's."""
    with suppress(OSError):
        return _linked_files("/proc/self/fd")
    with suppress(psutil.Error):
        return {each.path for each in psutil.Process().open_files()}
    return set()


def file_behind(handle: Any) -> str | None:
    """The path of an open file, a mapped array, or a database of HDF5, LMDB or SQLite."""
    kind = type(handle)
    with suppress(Exception):  # It may be closed, and each library has its own error for that.
        if issubclass(kind, np.memmap):
            return os.fsdecode(handle.filename)
        if issubclass(kind, io.IOBase) and handle.readable():
            return os.fsdecode(handle.name)
        if kind.__module__.startswith("h5py._hl"):
            return os.fsdecode(handle.file.filename)
        if kind.__name__ == "Environment" and hasattr(kind, "readers"):
            path = os.fsdecode(handle.path())
            return os.path.join(path, "data.mdb") if os.path.isdir(path) else path
        if kind.__module__ == "sqlite3" and kind.__name__ == "Connection":
            return str(handle.execute("PRAGMA database_list").fetchone()[2])
    return None


def files_behind(data: Mapping[str, Any]) -> set[str]:
    """Those of the handles that `data` holds, with the log that SQLite may write in their place."""
    things = (found.thing for found in held_by(data, most_objects=NEAREST))
    # The watch for writes sees those to a mapped array, and can tell loading's own.
    paths = {path for each in things if type(each) is not np.memmap and (path := file_behind(each))}
    return paths | {f"{path}-wal" for path in paths if os.path.exists(f"{path}-wal")}
