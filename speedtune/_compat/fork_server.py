"""multiprocessing's fork server, which has no public way to be found."""

import sys
from contextlib import suppress
from typing import Any

import psutil


def _server() -> Any:
    return getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)


def server_pid() -> int | None:
    """That of the server which this process has started, while it lives."""
    with suppress(psutil.Error):
        if pid := getattr(_server(), "_forkserver_pid", None):
            return None if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE else int(pid)
    return None


def forget_server() -> None:
    """For a forked child. It would fail on its parent's server, and now starts its own."""
    if server := _server():
        server._forkserver_pid = None
