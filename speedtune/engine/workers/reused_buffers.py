"""A worker's side of `reuse_buffers`."""

import ctypes
import logging
import socket
from contextlib import suppress
from typing import Any

import torch

from speedtune._compat.workers import replace_shared_storage
from speedtune.loading.buffers import packing
from speedtune.loading.buffers.pool import Pool

logger = logging.getLogger(__name__)

_M_TRIM_THRESHOLD = -1  # These two are glibc's numbers for `mallopt`.
_M_MMAP_MAX = -4

Packed = tuple[bytes, bytes, list[int]]


def _keep_heap() -> None:
    """Otherwise glibc returns each batch's memory to the system, and faults it in again."""
    with suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**30)


class ReusedBuffers:
    """It starts switched off, and can be switched between any two batches."""

    def __init__(self, channel: socket.socket | None) -> None:
        """Without a `channel` to the training process, it stays off."""
        self._channel = channel
        self._pool: Pool | None = None
        self._is_on = False

    def switch(self, on: bool) -> None:
        if on == self._is_on or self._channel is None:
            return
        self._is_on = on
        if self._pool is None:
            self._pool = Pool(self._channel)
            _keep_heap()
            replace_shared_storage(self._storage)

    def _storage(self, size: int) -> torch.UntypedStorage | None:
        if not (self._is_on and self._pool):
            return None
        with suppress(OSError):
            if size >= packing.LENT_BYTES:
                return self._pool.storage(size)
        return torch.UntypedStorage(size)

    def packed(self, message: Any) -> Packed | None:
        """None if it travels, or fails, as it would without reused buffers."""
        if not (self._is_on and self._pool):
            return None
        try:
            return packing.pack(message, self._pool)
        except Exception as error:
            logger.debug("a batch can't go into reused buffers: %r", error)
            return None
