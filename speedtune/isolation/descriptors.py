"""Gives a forked child its own file positions and connections, so it can't disturb the caller's."""

import io
import os
import re
import socket
import stat
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

Inherited = dict[int, int]  # Descriptor to inode, which tells whether it is still the same file.
Identity = tuple[int, int]  # A file's device and inode.

TORCHS_SOCKET = "torch-shm"  # In the address of its manager, which serves every process.
# Readers write to these too: shared memory, the sample cache, and the lock tables of databases.
_SHARED_BY_DESIGN = re.compile(r"^/dev/shm/|^/memfd:|/pym-|/speedtune-|-shm$|[/-]lock(\.mdb)?$")


def _listed() -> list[int]:
    """Those of this process, where /proc can name and reopen them."""
    try:
        return [*map(int, os.listdir("/proc/self/fd"))]
    except OSError:
        return []


def _access(fd: int) -> int:
    """`O_RDONLY`, `O_WRONLY` or `O_RDWR`. Under gVisor, its link in /proc doesn't tell."""
    import fcntl

    return fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE


def inherited(connections: Iterable[int]) -> Inherited:
    """The regular files open for reading in this process, and the given pipes and sockets."""
    found = {}
    for fd in _listed():
        with suppress(OSError):
            status = os.fstat(fd)
            readable = _access(fd) != os.O_WRONLY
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
                _replace(fd, _reopened(fd, flags))
            else:
                _replace(fd, _dead_end())


def _reopened(fd: int, flags: int) -> int:
    own = os.open(f"/proc/self/fd/{fd}", flags)
    os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
    return own


def _dead_end() -> int:
    near, far = socket.socketpair()
    far.close()
    return near.detach()


def _replace(fd: int, own: int) -> None:
    os.dup2(own, fd)
    os.close(own)


def _identity(fd: int) -> Identity | None:
    with suppress(OSError):
        status = os.fstat(fd)
        return status.st_dev, status.st_ino
    return None


def shared_with_children() -> set[Identity]:
    """All that this process has open now, except its standard output and error."""
    outputs = _identity(1), _identity(2)
    return {each for each in map(_identity, _listed()) if each and each not in outputs}


def _in_place_of_socket(fd: int) -> int | None:
    with socket.socket(fileno=os.dup(fd)) as old:
        peer = None
        with suppress(OSError):
            peer = old.getpeername()
        if TORCHS_SOCKET in str(peer):
            return None
        if old.type != socket.SOCK_DGRAM:
            return _dead_end()
        new = socket.socket(old.family, old.type)  # Metrics are sent so, and no client reconnects.
        with suppress(OSError, TypeError):
            new.connect(peer)  # type: ignore[arg-type]
        return new.detach()


def _stand_in(fd: int) -> int | None:
    mode = os.fstat(fd).st_mode
    access = _access(fd)
    if stat.S_ISSOCK(mode):
        return _in_place_of_socket(fd)
    if stat.S_ISFIFO(mode):
        return os.open(os.devnull, os.O_WRONLY) if access == os.O_WRONLY else _dead_end()
    if not stat.S_ISREG(mode) or _SHARED_BY_DESIGN.search(name_of(fd)):
        return None
    if access == os.O_WRONLY:
        return os.open(os.devnull, os.O_WRONLY)
    return _reopened(fd, os.O_RDONLY) if access == os.O_RDWR or fd == 0 else None


def cut_off(callers: Collection[Identity]) -> set[int]:
    """Keeps this process from reaching the outside through what it shares with the caller.

    Connections are dead, what is only written goes nowhere, and other files can only be read. It
    goes by identity, since a child that is not forked has other numbers. Gives those it replaced.
    """
    replaced = set()
    for fd in _listed():
        with suppress(OSError):
            if _identity(fd) in callers and (own := _stand_in(fd)) is not None:
                _replace(fd, own)
                replaced.add(fd)
    return replaced


def silence(*kept: int) -> None:
    """Points all that is open for writing at /dev/null, except `kept`. Where there is no /proc, as
    on macOS, nothing was detached, so what is open for reading goes too."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    is_detached = bool(_listed())
    for fd in set(map(int, os.listdir("/dev/fd"))) - {*kept}:
        with suppress(OSError):
            if _access(fd) != os.O_RDONLY or not is_detached:
                os.dup2(nowhere, fd)


class Watch:
    """Tells which files a read has gone through since this was made.

    A file that fits in its buffer is at its end after any read, so the buffer's position counts.
    """

    def __init__(self, descriptors: Iterable[int], buffers: Mapping[int, io.IOBase]) -> None:
        self._buffers = buffers
        self._before = {fd: place for fd in descriptors if (place := self._place(fd))}

    def _place(self, fd: int) -> tuple[int, int] | None:
        """Inode and offset."""
        with suppress(OSError, ValueError):
            status = os.fstat(fd)
            offset = os.lseek(fd, 0, os.SEEK_CUR)
            if offset == status.st_size and fd in self._buffers:
                offset = self._buffers[fd].tell()
            return status.st_ino, offset
        return None

    def used(self) -> set[int]:
        return {
            fd
            for fd, (inode, offset) in self._before.items()
            if (now := self._place(fd)) and now[0] == inode and now[1] != offset
        }
