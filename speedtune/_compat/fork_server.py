"""multiprocessing's fork server, which has no public way to be found."""

import sys
from contextlib import suppress

import psutil


def server_pid() -> int | None:
    """That of the server which this process has started, while it lives."""
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    with suppress(psutil.Error):
        if pid := getattr(server, "_forkserver_pid", None):
            return None if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE else int(pid)
    return None
