"""The file that holds a cache's entries, and how the processes of a job come to share one.

The file has no name, so it goes with the last process that has it open. It is read through the
system's page cache, which gives that memory up when a program needs it.
"""

import os
import shutil
import socket
import struct
import sys
import tempfile
import weakref
from contextlib import suppress
from multiprocessing import reduction
from pathlib import Path
from typing import Any

import torch

from speedtune.loading.reuse.buffers import aligned_bytes
from speedtune.machine.limits import read_limits

_PAIR = struct.Struct("QQ")  # The file's end and its limit; then each sample's place and size.
_SHARE = 0.5  # Of the free memory, and of the free disk.


def is_available() -> bool:
    return sys.platform == "linux"


def room_bytes(memory_bytes: float) -> int:
    """What one cache may take. Beyond the memory, reading it back might gain nothing."""
    with suppress(OSError):
        return int(_SHARE * min(memory_bytes, shutil.disk_usage(tempfile.gettempdir()).free))
    return 0


def _received(handle: Any, count: int) -> "Store":
    return Store(handle.detach(), count)


class Store:
    """Entries for the indices below `count`. A failure to read or write is only a miss."""

    def __init__(self, fd: int, count: int, beacon: socket.socket | None = None) -> None:
        self._fd, self._count, self.is_full = fd, count, False
        weakref.finalize(self, os.close, fd)
        if beacon:
            weakref.finalize(self, beacon.close)

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (reduction.DupFd(self._fd), self._count)

    def get(self, index: int) -> memoryview | None:
        """A copy, which transforms may write to."""
        with suppress(OSError, struct.error):
            slot = os.pread(self._fd, _PAIR.size, _PAIR.size * (index + 1))
            place, size = _PAIR.unpack(slot)
            if size:
                head, entry = bytearray(_PAIR.size), aligned_bytes(size)
                read = os.preadv(self._fd, [head, entry.data], place)
                if read == _PAIR.size + size and head == _PAIR.pack(index, size):
                    return entry.data
        return None

    def _reserve(self, size: int) -> int:
        import fcntl

        fcntl.lockf(self._fd, fcntl.LOCK_EX)
        try:
            end, limit = _PAIR.unpack(os.pread(self._fd, _PAIR.size, 0))
            if end + size > limit:
                raise OSError("The cache is full.")
            os.pwrite(self._fd, _PAIR.pack(end + size, limit), 0)
            return int(end)
        finally:
            fcntl.lockf(self._fd, fcntl.LOCK_UN)

    def put(self, index: int, chunks: list[bytes]) -> None:
        size = sum(map(len, chunks))
        chunks = [b"".join(chunks)] if len(chunks) > 500 else chunks  # One call takes 1024.
        try:
            place = self._reserve(_PAIR.size + size)
            written = os.pwritev(self._fd, [_PAIR.pack(index, size), *chunks], place)
            if written == _PAIR.size + size:
                os.pwrite(self._fd, _PAIR.pack(place, size), _PAIR.size * (index + 1))
        except (OSError, struct.error):
            self.is_full = True

    def destroy(self) -> None:
        """For every process: it holds nothing, and takes nothing more."""
        with suppress(OSError):
            os.ftruncate(self._fd, 0)


def _job() -> str | None:
    """The same for the ranks of one job on one node."""
    is_rank = torch.distributed.is_available() and torch.distributed.is_initialized()
    if is_rank or "LOCAL_RANK" in os.environ:
        return os.environ.get("MASTER_PORT") or f"child-of-{os.getppid()}"
    return None


def _neighbours_file(address: str, name: str) -> int | None:
    """The file of the process that listens at `address`, which never has to answer."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as caller:
        caller.setblocking(False)
        caller.connect(address)
        pid, user, _ = struct.unpack(
            "3i", caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )
        for link in Path(f"/proc/{pid}/fd").iterdir() if user == os.geteuid() else ():
            with suppress(OSError):
                if name in os.readlink(link):
                    return os.open(link, os.O_RDWR)
    return None


def _own_file(name: str, count: int) -> int:
    fd, path = tempfile.mkstemp(prefix=name)
    try:
        os.unlink(path)
        limits = read_limits()
        room = room_bytes(limits.memory_bytes * limits.local_ranks)
        os.pwrite(fd, _PAIR.pack(_PAIR.size * (count + 1), room), 0)
    except OSError:
        os.close(fd)
        raise
    return fd


def open_store(key: str, count: int, shared: bool) -> Store | None:
    """A new store, or that of another rank on this node whose dataset has the same `key`."""
    name, job = f"speedtune-samples-{key}", _job() if shared else None
    try:
        fd = _own_file(name, count)
    except OSError:
        return None
    if not job:
        return Store(fd, count)
    address, beacon = f"\0{name}-{job}", socket.socket(socket.AF_UNIX)
    with suppress(OSError):
        beacon.bind(address)  # Only the first rank can.
        beacon.listen(1024)
        return Store(fd, count, beacon)
    beacon.close()
    if (theirs := _neighbours_file(address, name)) is not None:
        os.close(fd)
    return Store(fd if theirs is None else theirs, count)
