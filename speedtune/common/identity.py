"""A name for a dataset or a function, to file cached results under."""

import functools
import hashlib
import json
import os
import re
import sys
import sysconfig
from pathlib import Path
from typing import Any

# Code under these paths is not the user's own.
LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    # As after `pip install --user`, or in a virtual environment that sees the system's packages.
    *(place for place in sys.path if Path(place).name in ("site-packages", "dist-packages")),
    *(str(Path(__file__).parents[1]) + os.sep, "<frozen"),
)


def hashed(key: Any) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True, default=repr).encode()).hexdigest()[:32]


def signature(thing: Any, depth: int = 4) -> Any:
    """What can be told about a dataset or a function without running it."""
    if isinstance(thing, str | os.PathLike | int | float | None):
        return str(thing)[:500]
    name = f"{type(thing).__module__}.{type(thing).__qualname__}"
    if code := getattr(thing, "__code__", None) if callable(thing) else None:
        constants = re.sub(r"<code object.*?>", "", repr(code.co_consts))
        return [thing.__qualname__, code.co_code.hex(), sorted(constants), code.co_names]
    if not depth:
        return name
    if isinstance(thing, functools.partial):
        return [signature(part, depth) for part in (thing.func, thing.args, thing.keywords)]
    if hasattr(type(thing), "shape") and hasattr(type(thing), "dtype"):
        return [name, str(thing.shape), str(thing.dtype)]
    if isinstance(thing, list | tuple):
        short = len(thing) <= 16  # Long lists are data, whose order often varies between runs.
        return [len(thing), *(signature(part, depth - 1) for part in (thing if short else ()))]
    parts = thing if isinstance(thing, dict) else getattr(thing, "__dict__", {})
    public = [key for key in list(parts)[:64] if isinstance(key, str) and not key.startswith("_")]
    public = [key for key in public if not re.fullmatch(r"(cur\w*_)?epoch", key)]  # set_epoch's.
    return [name, {key: signature(parts[key], depth - 1) for key in public}]


def outline(thing: Any, depth: int = 3) -> Any:
    """The classes and functions that a dataset is made of, without any of its values."""
    if callable(thing) and hasattr(thing, "__code__"):
        return signature(thing)
    parts = getattr(thing, "__dict__", {}) if depth else {}
    public = [key for key in list(parts)[:64] if isinstance(key, str) and not key.startswith("_")]
    return [type(thing).__qualname__, {key: outline(parts[key], depth - 1) for key in public}]
