"""Limits the threads of BLAS, OpenMP and OpenCV, which each start one for every core.

torch limits only its own in a worker. With the others, several workers fight over the cores.
"""

import sys
from contextlib import ExitStack


class NativeThreads:
    """For a worker, or for a child that stands for one."""

    def __init__(self) -> None:
        self._limit: int | None = None
        self._modules = 0
        self._undo = ExitStack()

    def limit_to(self, limit: int | None) -> None:
        """None lifts it. To be called before each batch, since loading may import a library."""
        if limit == self._limit and (limit is None or len(sys.modules) == self._modules):
            return
        self._undo.close()
        self._limit = limit
        if limit is None:
            return
        from threadpoolctl import threadpool_limits

        self._undo.enter_context(threadpool_limits(limit))
        opencv = sys.modules.get("cv2")
        if opencv and opencv.getNumThreads() > limit:
            self._undo.callback(opencv.setNumThreads, opencv.getNumThreads())
            # With 1, OpenCV waits for its threads to end, and a fork has none of them.
            opencv.setNumThreads(0 if limit == 1 else limit)
        self._modules = len(sys.modules)
