"""Loaders that needed nothing in the last run. They get a stopwatch, and none of the imports and
checks that tuning needs, for as long as they are no slower. This imports nothing heavy."""

import json
import multiprocessing.util
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from speedtune.common.cache import cache_path
from speedtune.common.identity import signature
from speedtune.script.call_sites import MADE_AT

_SLACK_SECONDS, _WAITING = 1.0, 0.05
_ATTRIBUTES = ("num_workers", "prefetch_factor", "pin_memory", "batch_size", "persistent_workers")
_PLAIN_OPTIONS = ("at_exit", "budget", "cache", "storage", "verbose", "epochs")


def is_no_slower(batches: int, waited: float, seconds: float, usual_wait: float) -> bool:
    return waited <= 2 * batches * usual_wait + _WAITING * seconds + _SLACK_SECONDS


def note_path(loader: Any, options: dict[str, Any]) -> Path | None:
    """Of the note that it is settled. Flags and other ranks need all loaders to be looked at."""
    is_plain = not any(value for name, value in options.items() if name not in _PLAIN_OPTIONS)
    distributed = sys.modules["torch"].distributed
    has_ranks = distributed.is_available() and distributed.is_initialized()
    if has_ranks or not (is_plain and options.get("at_exit") and options.get("cache", True)):
        return None
    own = [vars(loader).get(name) for name in (MADE_AT, *_ATTRIBUTES)]
    return cache_path("settled", [own, signature(loader.dataset), options.get("budget", 30.0)])


@dataclass
class Note:
    usual_wait: float  # For each batch.
    line: str
    spare_wait: float = 0.0  # In the whole run: what was too little to repay tuning.


@dataclass
class _Settled:
    path: Path
    note: Note
    batches: int = 0
    waited: float = 0.0
    began: float = field(default_factory=time.perf_counter)
    holds: bool = True
    is_handed_over: bool = False

    def add(self, batches: int, start: float) -> None:
        now = time.perf_counter()
        self.batches, self.waited = self.batches + batches, self.waited + now - start
        waited = self.waited - self.note.spare_wait
        if not is_no_slower(self.batches, waited, now - self.began, self.note.usual_wait):
            self.holds = False
            with suppress(OSError):
                self.path.unlink()

    def report(self) -> None:
        if self.holds:
            print(f"speedtune: {self.note.line}", file=sys.stderr)


class _TimedEpoch:
    def __init__(self, epoch: Any, settled: _Settled, hand_over: Callable[[Any], Any]) -> None:
        self._epoch, self._settled = epoch, settled
        self._hand_over: Callable[[Any], Any] | None = hand_over

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_epoch"), name)

    def __len__(self) -> int:
        return len(self._epoch)

    def __iter__(self) -> "_TimedEpoch":
        return self

    def __next__(self) -> Any:
        if self._settled.holds:
            start = time.perf_counter()
            batch = next(self._epoch)
            self._settled.add(1, start)
            return batch
        if self._hand_over:
            self._settled.is_handed_over = True
            self._epoch, self._hand_over = self._hand_over(self._epoch), None
        return next(self._epoch)


class SettledLoaders:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options, self._pid = options, os.getpid()
        self._known: dict[Path, _Settled | None] = {}

    def _find(self, loader: Any) -> _Settled | None:
        is_training = threading.current_thread() is threading.main_thread()
        path = (
            note_path(loader, self._options) if is_training and os.getpid() == self._pid else None
        )
        if path and path not in self._known:
            self._known[path] = None
            self._known[path] = settled = _Settled(path, Note(**json.loads(path.read_bytes())))
            if self._options.get("verbose", True):
                multiprocessing.util.Finalize(None, settled.report, exitpriority=0)
        return self._known[path] if path else None

    def iterate(
        self, loader: Any, stock: Callable[[Any], Any], hand_over: Callable[[Any], Any]
    ) -> Any:
        """Its epoch, or None if it is not settled. `hand_over` takes an epoch that proves slow."""
        settled = None
        with suppress(Exception):  # There is no note, or the loader can't be looked at.
            settled = self._find(loader)
        if not settled or settled.is_handed_over:
            return None
        start = time.perf_counter()
        epoch = _TimedEpoch(stock(loader), settled, hand_over)
        settled.add(0, start)
        return epoch
