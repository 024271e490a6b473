"""By default the capture of a CUDA graph fails if another thread pins memory meanwhile.

A capture may come at any step. Where the user's code names one, speedtune adds no pinning. For one
that a library makes, its pin threads ask NVIDIA's driver to be left out of that rule.
"""

import ast
import ctypes
import linecache
import re
import sys
from collections.abc import Iterable
from contextlib import suppress

import torch

from speedtune.common.user_code import parsed

_CAPTURE = re.compile(r"\bcuda\.graphs?\b|\bCUDAGraph\b|\bmake_graphed_callables\b")
_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_THREAD_LOCAL = 1  # CU_STREAM_CAPTURE_MODE_THREAD_LOCAL


def ignore_other_threads_captures() -> None:
    """For a thread that pins memory, and queues no work on the device."""
    if torch.version.cuda and torch.cuda.is_available():
        with suppress(OSError, AttributeError):
            mode = ctypes.c_int(_THREAD_LOCAL)
            ctypes.CDLL(_DRIVER).cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


def _names_in(node: ast.AST) -> list[str]:
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{each.name}" for each in node.names]
    return [ast.unparse(node)] if isinstance(node, ast.Attribute) else []


def file_that_captures(files: Iterable[str]) -> str | None:
    """The first of these source files whose code, and not just a comment, names a capture."""
    for file in files:
        text = "".join(linecache.getlines(file)).lower()
        if "graph" in text and "cuda" in text:  # Parsing them all would take long.
            names = (name for node in ast.walk(parsed(file)) for name in _names_in(node))
            if any(map(_CAPTURE.search, names)):
                return file
    return None
