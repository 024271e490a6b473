"""Keeps Ctrl-C and SIGTERM from leaving anything half done."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class Terminated(BaseException):
    """SIGTERM arrived. Whoever catches this has cleaned up, and sends the signal on."""


@contextmanager
def _handled(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    previous = {}
    try:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                if (old := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                    previous[number] = old
                    signal.signal(number, handler)
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


@contextmanager
def shielded() -> Iterator[None]:
    """Holds both signals back until the block has ended."""
    pending: list[int] = []
    try:
        with _handled((signal.SIGINT, signal.SIGTERM), lambda number, _: pending.append(number)):
            yield
    finally:
        if pending:
            signal.raise_signal(max(pending))


@contextmanager
def sigterm_unwinds() -> Iterator[None]:
    """Turns SIGTERM into Terminated, so that a checkpointing handler sees restored state."""

    def unwind(number: int, frame: Any) -> None:
        raise Terminated

    with _handled((signal.SIGTERM,), unwind):
        yield
