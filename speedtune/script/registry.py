"""Keeps track of the DataLoaders that a running program iterates, and says what became of them."""

import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from speedtune._compat.dataloader import Loader
from speedtune.common.identity import hashed, signature
from speedtune.loading.build import is_stream, settings_of
from speedtune.measure.isolation.processes import CHILD_NAME
from speedtune.script.call_sites import MADE_AT, callers
from speedtune.script.decision import Options
from speedtune.script.epochs import Epoch, InPlaceEpoch, ReadAheadEpoch
from speedtune.script.iterator import MonitoredIterator, Stopwatch
from speedtune.script.monitor import LoaderMonitor
from speedtune.script.stream_epoch import StreamEpoch

_PERSISTENT = "_speedtune_epoch"


@dataclass
class _Persistent:
    """Kept on a loader with persistent workers, so that they end with it. Copies don't use it."""

    owner: weakref.ref[Loader]
    epoch: Epoch

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


def _is_training_thread() -> bool:
    """Tuning restores the global random generators, which is safe only while training waits."""
    process = multiprocessing.current_process()
    is_loading = process.daemon or process.name == CHILD_NAME or get_worker_info() is not None
    return not is_loading and threading.current_thread() is threading.main_thread()


class LoaderRegistry:
    def __init__(self, stock: Callable[..., Any], at_exit: bool = False, **options: Any) -> None:
        self._stock, self._at_exit = stock, at_exit
        self._options = Options(**options)
        self._stopwatch = Stopwatch(self._options.environment.clock)
        self._by_kind: dict[str, LoaderMonitor] = {}
        self._by_loader = weakref.WeakKeyDictionary[Loader, LoaderMonitor]()
        self._said: set[str] = set()
        self._reports_in: int | None = None

    def iterate(self, loader: Loader) -> Any:
        monitor = None
        with suppress(Exception):  # A loader that can't be looked at is left alone.
            monitor = self._find(loader)
        if monitor is None:
            return self._stock(loader)
        kept = vars(loader).get(_PERSISTENT)
        epoch = kept.epoch if kept and kept.owner() is loader else None
        if monitor.is_done and not (epoch and epoch.took_over):
            return self._stock(loader)
        if epoch is None:
            indexed = ReadAheadEpoch if monitor.own.num_workers else InPlaceEpoch
            epoch = (StreamEpoch if is_stream(loader) else indexed)(loader, monitor)
            if monitor.own.persistent_workers:
                vars(loader)[_PERSISTENT] = _Persistent(weakref.ref(loader), epoch)
        return MonitoredIterator(loader, epoch, monitor, self._stock, self._stopwatch)

    def _find(self, loader: Loader) -> LoaderMonitor | None:
        is_ours = "check_worker_number_rationality" in vars(loader)  # A trial's, or tuned already.
        if is_ours or self._stopwatch.running or not _is_training_thread():
            return None
        if loader not in self._by_loader:
            # A loader that is made anew for each epoch counts as one.
            places = vars(loader).get(MADE_AT) or callers()
            kind = hashed([places, settings_of(loader), signature(loader.dataset)])
            if kind not in self._by_kind:
                before = sum(each.callers[0] == places[0] for each in self._by_kind.values())
                self._by_kind[kind] = LoaderMonitor(
                    loader, places, before, kind, self._options, self._said
                )
            self._by_loader[loader] = self._by_kind[kind]
        if self._at_exit and self._reports_in != os.getpid():
            # Unlike atexit, this also runs in a rank that multiprocessing started.
            self._reports_in = os.getpid()
            multiprocessing.util.Finalize(None, self.report, exitpriority=0)
        return self._by_loader[loader]

    def report(self) -> None:
        lines = (each.describe() for each in self._by_kind.values() if not each.rank)
        for line in dict.fromkeys(lines) if self._options.verbose else ():
            print(line, file=sys.stderr)
