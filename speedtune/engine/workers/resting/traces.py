"""Looks, inside a worker, for what an epoch has left behind outside of Python's objects."""

import ctypes
import functools
import os
import stat
import sys
import threading
from contextlib import suppress
from typing import Any

from speedtune.isolation.descriptors import name_of

_STATE_BYTES = 128  # Of the C library's generator, unless a program has given it others.
_NO_DATA = ("/dev/shm/", "/memfd:", "/proc/", "/sys/")
# Beyond those at its first rest. Sending batches may open a few later.
_SPARE_DESCRIPTORS, _SPARE_THREADS = 32, 8


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None)
    libc.initstate.restype = ctypes.c_void_p
    libc.initstate.argtypes = [ctypes.c_uint, ctypes.c_void_p, ctypes.c_size_t]
    libc.setstate.argtypes = [ctypes.c_void_p]
    return libc


def _state_of_rand() -> bytes | None:
    """The C library shows it only in exchange for another."""
    if sys.platform != "linux":
        return None
    spare = ctypes.create_string_buffer(_STATE_BYTES)
    own = _libc().initstate(1, spare, _STATE_BYTES)
    _libc().setstate(own)
    return ctypes.string_at(own, _STATE_BYTES)


def _descriptors() -> list[int]:
    with suppress(OSError):
        return [*map(int, os.listdir("/dev/fd"))]
    return []


def _open_files() -> set[tuple[int, int]]:
    """Each as its descriptor and inode. Shared memory and speedtune's own are left out."""
    found = set()
    for fd in _descriptors():
        with suppress(OSError):
            if stat.S_ISREG((status := os.fstat(fd)).st_mode):
                name = name_of(fd) if sys.platform == "linux" else ""
                is_own = os.path.basename(name).startswith(("speedtune-", "pym-"))
                if not (name.startswith(_NO_DATA) or is_own):
                    found.add((fd, status.st_ino))
    return found


class Traces:
    """Is made before the worker's first epoch."""

    def __init__(self) -> None:
        self._rand = _state_of_rand()
        self._files = _open_files()
        self._first_counts: tuple[int, int] | None = None

    def expect_open_files(self) -> None:
        """Those that came with the data of a new epoch."""
        self._files = _open_files()

    def has_opened_file(self) -> bool:
        """A new worker would open it again, and so find whatever has taken its place."""
        return not _open_files() <= self._files

    def found(self) -> str | None:
        """To be asked after each epoch. The text continues "..., as"."""
        if _state_of_rand() != self._rand:
            return "loading draws from the C library's generator"
        if self.has_opened_file():
            return "loading leaves a file open"
        descriptors, threads = len(_descriptors()), threading.active_count()
        self._first_counts = first = self._first_counts or (descriptors, threads)
        if descriptors > first[0] + _SPARE_DESCRIPTORS or threads > first[1] + _SPARE_THREADS:
            return "each epoch leaves descriptors or threads behind"
        return None
