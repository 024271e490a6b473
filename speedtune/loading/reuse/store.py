"""The two files that hold a cache's entries, and how the processes of a job come to share them.

One is in memory, and takes entries until it is full. The other is on disk, and takes only those
that are far slower to make than to read from there: the system may drop a disk file's pages at any
time. Neither has a name, so they go with the last process that has them open.
"""

import os
import shutil
import socket
import struct
import tempfile
import weakref
from contextlib import suppress
from multiprocessing import reduction
from pathlib import Path
from typing import Any

import torch

from speedtune.loading.reuse import buffers
from speedtune.machine.limits import read_limits

_PAIR = struct.Struct("QQ")  # A file's end and its limit; then each sample's place and size.
_ON_DISK = 2**62  # Added to a place.
_MEMORY_SHARE, _DISK_SHARE = 1 / 3, 1 / 2  # Of what is free.
_DISK_BYTES_PER_SECOND, _DISK_SEEK_SECONDS = 2e8, 5e-4  # Those of a modest network disk.
_MOST_REFUSALS = 16  # In a row. After that, this process offers nothing more.


def is_available() -> bool:
    return buffers.are_available()


def room_bytes(free_memory_bytes: float) -> tuple[int, int]:
    """What one cache may take of the memory, and of the disk."""
    disk = 0
    with suppress(OSError):
        disk = shutil.disk_usage(tempfile.gettempdir()).free
    return int(_MEMORY_SHARE * free_memory_bytes), int(_DISK_SHARE * disk)


def is_worth_disk(size: float, saved_seconds: float) -> bool:
    return saved_seconds > 2 * (_DISK_SEEK_SECONDS + size / _DISK_BYTES_PER_SECOND)


def _reserve(fd: int, size: int) -> int:
    import fcntl

    fcntl.lockf(fd, fcntl.LOCK_EX)
    try:
        end, limit = _PAIR.unpack(os.pread(fd, _PAIR.size, 0))
        if end + size > limit:
            raise OSError("The file has reached its limit.")
        os.pwrite(fd, _PAIR.pack(end + size, limit), 0)
        return int(end)
    finally:
        fcntl.lockf(fd, fcntl.LOCK_UN)


def _close(fds: list[int]) -> None:
    for fd in fds:
        os.close(fd)


def _received(handles: list[Any]) -> "Store":
    return Store([handle.detach() for handle in handles])


class Store:
    """Entries by index. A failure to read or write is only a miss.

    `fds` are the file in memory and, if there is one, that on disk.
    """

    def __init__(self, fds: list[int], beacon: socket.socket | None = None) -> None:
        self._fds, self._refusals = fds, 0
        weakref.finalize(self, _close, fds)
        if beacon:
            weakref.finalize(self, beacon.close)

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, ([*map(reduction.DupFd, self._fds)],)

    @property
    def is_full(self) -> bool:
        return self._refusals >= _MOST_REFUSALS

    def get(self, index: int) -> memoryview | None:
        """A copy, which transforms may write to."""
        with suppress(OSError, struct.error, IndexError):
            place, size = _PAIR.unpack(os.pread(self._fds[0], _PAIR.size, _PAIR.size * (index + 1)))
            if size:
                head, entry = bytearray(_PAIR.size), buffers.aligned_bytes(size)
                read = os.preadv(self._fds[place // _ON_DISK], [head, entry.data], place % _ON_DISK)
                if read == _PAIR.size + size and head == _PAIR.pack(index, size):
                    return entry.data
        return None

    def put(self, index: int, chunks: list[bytes], saved_seconds: float) -> None:
        size = sum(map(len, chunks))
        chunks = [b"".join(chunks)] if len(chunks) > 500 else chunks  # One call takes 1024.
        self._refusals += 1
        for tier, fd in enumerate(self._fds[: 1 + is_worth_disk(size, saved_seconds)]):
            with suppress(OSError, struct.error):
                place = _reserve(fd, _PAIR.size + size)
                if os.pwritev(fd, [_PAIR.pack(index, size), *chunks], place) == _PAIR.size + size:
                    slot = _PAIR.pack(place + tier * _ON_DISK, size)
                    os.pwrite(self._fds[0], slot, _PAIR.size * (index + 1))
                    self._refusals = 0
                    return

    def destroy(self) -> None:
        """For every process: it holds nothing, and takes nothing more."""
        for fd in self._fds:
            with suppress(OSError):
                os.ftruncate(fd, 0)


def _job() -> str | None:
    """The same for the ranks of one job on one node."""
    is_rank = torch.distributed.is_available() and torch.distributed.is_initialized()
    if is_rank or "LOCAL_RANK" in os.environ:
        return os.environ.get("MASTER_PORT") or f"child-of-{os.getppid()}"
    return None


def _neighbours_files(address: str, name: str) -> list[int]:
    """Those of the process that listens at `address`, which never has to answer."""
    found: dict[str, int] = {}
    with suppress(OSError), socket.socket(socket.AF_UNIX) as caller:
        caller.setblocking(False)
        caller.connect(address)
        credentials = caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, user, _ = struct.unpack("3i", credentials)
        for link in Path(f"/proc/{pid}/fd").iterdir() if user == os.geteuid() else ():
            with suppress(OSError):
                tier = os.readlink(link).partition(name)[2][:1]
                if tier and tier not in found:
                    found[tier] = os.open(link, os.O_RDWR)
    fds = [found[tier] for tier in sorted(found)]
    if "0" in found:
        return fds
    _close(fds)
    return []


def _own_files(name: str, count: int) -> list[int]:
    limits, fds = read_limits(), []
    memory, disk = room_bytes(limits.memory_bytes * limits.local_ranks)
    with suppress(OSError):
        fds.append(buffers.memory_file(f"{name}0"))
        os.pwrite(fds[0], _PAIR.pack(_PAIR.size * (count + 1), memory), 0)
        fd, path = tempfile.mkstemp(prefix=f"{name}1")
        fds.append(fd)
        os.unlink(path)
        os.pwrite(fd, _PAIR.pack(_PAIR.size, disk), 0)
    return fds


def open_store(key: str, count: int, shared: bool) -> Store:
    """For `count` samples: a new one, or that of a rank on this node with the same `key`."""
    name, job = f"speedtune-samples-{key}-", _job() if shared else None
    fds = _own_files(name, count)
    if not job:
        return Store(fds)
    address, beacon = f"\0{name}{job}", socket.socket(socket.AF_UNIX)
    with suppress(OSError):
        beacon.bind(address)  # Only the first rank can.
        beacon.listen(1024)
        return Store(fds, beacon)
    beacon.close()
    if theirs := _neighbours_files(address, name):
        _close(fds)
    return Store(theirs or fds)
