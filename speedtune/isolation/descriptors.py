"""Gives a forked child its own file positions and connections, so it can't disturb the caller's."""

import io
import os
import socket
import stat
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

Inherited = dict[int, int]  # Descriptor to inode, which tells whether it is still the same file.


def _listed() -> list[int]:
    """Those of this process, where /proc can name and reopen them."""
    try:
        return [*map(int, os.listdir("/proc/self/fd"))]
    except OSError:
        return []


def inherited(connections: Iterable[int]) -> Inherited:
    """The regular files open for reading in this process, and the given pipes and sockets."""
    found = {}
    for fd in _listed():
        with suppress(OSError):
            status = os.fstat(fd)
            link = Path(f"/proc/self/fd/{fd}")
            readable = link.lstat().st_mode & stat.S_IRUSR
            is_file = stat.S_ISREG(status.st_mode) and not name_of(fd).startswith("/dev/shm/")
            is_output = any(os.path.sameopenfile(fd, stream) for stream in (1, 2))
            if fd > 2 and not is_output and ((is_file and readable) or fd in connections):
                found[fd] = status.st_ino
    return found


def name_of(fd: int) -> str:
    return os.readlink(f"/proc/self/fd/{fd}")


def detach(descriptors: Inherited) -> None:
    """Reopens each file at the same position, and replaces each connection with a closed one."""
    for fd, inode in descriptors.items():
        import fcntl

        with suppress(OSError):
            status = os.fstat(fd)
            if status.st_ino != inode:
                continue
            if stat.S_ISREG(status.st_mode):
                flags = fcntl.fcntl(fd, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
                own = os.open(f"/proc/self/fd/{fd}", flags)
                os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
            else:
                near, far = socket.socketpair()
                far.close()
                own = near.detach()
            os.dup2(own, fd)
            os.close(own)


def silence(*kept: int) -> None:
    """Points all that is open for writing at /dev/null, except `kept`. Where there is no /proc, as
    on macOS, nothing was detached, so what is open for reading goes too."""
    import fcntl

    nowhere = os.open(os.devnull, os.O_RDWR)
    is_detached = bool(_listed())
    for fd in set(map(int, os.listdir("/dev/fd"))) - {*kept}:
        with suppress(OSError):
            if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY or not is_detached:
                os.dup2(nowhere, fd)


class Watch:
    """Tells which descriptors a read has gone through since this was made.

    A file that fits in its buffer is at its end after any read, so the buffer's position counts.
    """

    def __init__(self, descriptors: Iterable[int], buffers: Mapping[int, io.IOBase]) -> None:
        self._buffers = buffers
        self._before = {fd: place for fd in descriptors if (place := self._place(fd))}

    def _place(self, fd: int) -> tuple[int, int, int | None] | None:
        """Inode, size and offset. A connection has no offset."""
        with suppress(OSError, ValueError):
            status = os.fstat(fd)
            offset = os.lseek(fd, 0, os.SEEK_CUR) if stat.S_ISREG(status.st_mode) else None
            if offset == status.st_size and fd in self._buffers:
                offset = self._buffers[fd].tell()
            return status.st_ino, status.st_size, offset
        return None

    def used(self) -> set[int]:
        """Files that moved without growing, as a log would; and connections that were replaced."""
        return {
            fd
            for fd, before in self._before.items()
            if (now := self._place(fd)) != before
            and (before[2] is None or (now is not None and now[:2] == before[:2]))
        }
