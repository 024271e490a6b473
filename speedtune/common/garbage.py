"""Keeps the garbage collector out of timings and imports."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_NEVER = 2**30


@contextmanager
def no_full_collection() -> Iterator[None]:
    """One takes tenths of a second, which a short trial would project onto the whole epoch."""
    thresholds = gc.get_threshold()
    with ExitStack() as stack:
        if thresholds[2] != _NEVER:  # Or else an outer call, or another thread, will restore them.
            stack.callback(gc.set_threshold, *thresholds)
            gc.set_threshold(*thresholds[:2], _NEVER)
        yield


@contextmanager
def no_collection() -> Iterator[None]:
    """For imports. Their many small collections would bring the next full one forward."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
