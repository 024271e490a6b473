"""Finds out whether the user's code may capture a CUDA graph.

By default a capture fails if another thread pins memory meanwhile, and it may come at any step.
"""

import ast
import linecache
import re
from collections.abc import Iterable

from speedtune.common.user_code import parsed

_CAPTURE = re.compile(r"\bcuda\.graphs?\b|\bCUDAGraph\b|\bmake_graphed_callables\b")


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
