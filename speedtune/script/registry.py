"""Keeps track of the DataLoaders that a running program iterates, and says what became of them."""

import collections
import multiprocessing
import multiprocessing.util
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import get_worker_info

from speedtune._compat import dataloader, torchdata
from speedtune._compat.dataloader import Loader, has_own_iterator, without_workers
from speedtune.common.identity import hashed, signature
from speedtune.engine.epochs.epoch import Epoch
from speedtune.engine.epochs.start import start_epoch
from speedtune.isolation.unforked.bootstrap import CHILD_NAME
from speedtune.loading.build import is_stream, settings_of
from speedtune.script.call_sites import MADE_AT, callers, is_ours
from speedtune.script.closing_line import describe, settled_note
from speedtune.script.iterator import MonitoredIterator, Stopwatch
from speedtune.script.known_loaders import KnownLoader, LoadersOfOneCall
from speedtune.script.monitor import LoaderMonitor
from speedtune.script.options import Options
from speedtune.script.pick_log import Shared
from speedtune.script.reviewer import Reviewer, failure_of
from speedtune.script.settled import note_key, save_notes
from speedtune.settings import Settings

Iterate = Callable[[Loader], Any]
Places = tuple[str, ...]  # The user's lines that made a loader, innermost first.
_WITHOUT_WORKERS = (
    "warning: with --num-workers 0, as with num_workers=0 in the script, worker_init_fn does not "
    "run and persistent_workers has no effect, so samples and their order may differ."
)


def _is_training_thread() -> bool:
    """Tuning restores the global random generators, which is safe only while training waits."""
    process = multiprocessing.current_process()
    is_loading = process.daemon or process.name == CHILD_NAME or get_worker_info() is not None
    return not is_loading and threading.current_thread() is threading.main_thread()


def _needs_engine(loader: Loader, monitor: LoaderMonitor) -> bool:
    if not torchdata.is_stateful(loader):
        return monitor.needs_engine
    if has_own_iterator(loader):
        return False
    # A stream's checkpoint may be from an epoch with other workers.
    return monitor.needs_engine or (is_stream(loader) and bool(torchdata.state_to_resume(loader)))


def _epoch_of(loader: Loader, monitor: LoaderMonitor, stock: Iterate, running: Any) -> Epoch:
    """Does what `DataLoader.__iter__` does, which keeps one iterator for persistent workers."""
    keeps_iterator = monitor.own.persistent_workers and not torchdata.is_stateful(loader)
    kept = dataloader.kept_epoch(loader) if keeps_iterator else None
    if kept is not None and running is None:
        running = stock(loader)  # This restarts it.
    if isinstance(running, Epoch):
        return running
    epoch = start_epoch(loader, monitor.engine, running)
    if keeps_iterator:
        dataloader.keep_epoch(loader, epoch)
    return epoch


class LoaderRegistry:
    def __init__(self, at_exit: bool = False, **options: Any) -> None:
        self._given = {**options, "at_exit": at_exit}
        self._shared = Shared(Options(**options))
        self._at_exit = at_exit
        self._stopwatch = Stopwatch(self._shared.options.environment.clock)
        self._known: list[KnownLoader] = []
        self._by_call = collections.defaultdict[tuple[Places, Settings], LoadersOfOneCall](
            LoadersOfOneCall
        )
        self._count_by_line = collections.Counter[str]()
        self._by_loader = weakref.WeakKeyDictionary[Loader, Reviewer]()
        self._reports_in: int | None = None  # The process that has arranged to report at its exit.

    def iterate(self, loader: Loader, stock: Iterate, running: Any = None) -> Any:
        """In place of `stock(loader)`. `running` is an epoch that `stock` has begun already."""
        try:
            reviewer = self.reviewer_of(loader, is_new=running is None)
        except Exception as error:
            reason = failure_of("looking at it", error)
            self._shared.announcer.once(f"warning: a loader keeps its settings, as {reason}")
            reviewer = None
        if reviewer is None:
            return stock(loader) if running is None else running
        monitor, asked = reviewer.monitor, self._as_asked(loader)
        if not _needs_engine(asked, monitor):
            return stock(asked) if running is None else running
        return MonitoredIterator(
            # A StatefulDataLoader keeps its iterator, which must not keep the loader in turn.
            dataloader.copied(asked) if torchdata.is_stateful(asked) else asked,
            reviewer,
            self._stopwatch,
            start=lambda: _epoch_of(asked, monitor, stock, running),
        )

    def _as_asked(self, loader: Loader) -> Loader:
        """With `--num-workers 0`, it runs as if the script had said so."""
        options = self._shared.options
        is_asked = options.choices.get("num_workers") == 0 and not options.watch
        is_plain = not (has_own_iterator(loader) or torchdata.is_stateful(loader))
        if is_asked and loader.num_workers and is_plain:
            if loader.worker_init_fn or loader.persistent_workers:
                self._shared.announcer.once(_WITHOUT_WORKERS)
            return without_workers(loader, prefetch_factor=None)
        return loader

    def reviewer_of(self, loader: Loader, is_new: bool = True) -> Reviewer | None:
        """None for a loader that is not the script's to tune."""
        if is_ours(loader) or self._stopwatch.running or not _is_training_thread():
            return None
        if self._at_exit and self._reports_in != os.getpid():
            # Unlike atexit, this also runs in a rank that multiprocessing started.
            self._reports_in = os.getpid()
            multiprocessing.util.Finalize(None, self.report, exitpriority=0)
        asked = self._as_asked(loader)
        own = settings_of(asked)
        reviewer = self._by_loader.get(loader)
        # A script that changes a loader's settings has made another loader.
        if reviewer is None or reviewer.monitor.own != own:
            places = vars(loader).get(MADE_AT) or callers()
            reviewer = self._by_loader[loader] = self._find(asked, places, own, is_new)
        return reviewer

    def _find(self, loader: Loader, places: Places, own: Settings, is_new: bool) -> Reviewer:
        siblings, dataset = self._by_call[places, own], loader.dataset
        known = siblings.with_dataset(dataset)
        if known:
            return known.reviewer
        dataset_signature = signature(dataset)
        known = siblings.replaced_by(dataset, dataset_signature)
        if known:
            siblings.add(known, dataset)
            if is_stream(loader) or known.signature != dataset_signature:
                self._stopwatch.time(known.reviewer.carry_over, loader)
            return known.reviewer
        # The count tells it from the other loaders of its line, on every rank.
        name = hashed([os.path.basename(places[0]), self._count_by_line[places[0]]])
        monitor, _ = self._stopwatch.time(LoaderMonitor, loader, places, self._shared, name)
        reviewer = Reviewer(monitor)
        self._count_by_line[places[0]] += 1
        known = KnownLoader(
            reviewer=reviewer, signature=dataset_signature, note_key=note_key(loader, self._given)
        )
        self._known.append(known)
        siblings.add(known, dataset)
        self._stopwatch.time(reviewer.start, loader, is_new)
        return reviewer

    def report(self) -> None:
        for known in self._known:
            known.reviewer.finish()
        monitors = (each.reviewer.monitor for each in self._known)
        for line in dict.fromkeys(describe(each) for each in monitors if not each.rank):
            self._shared.announcer.say(line)
        notes = {each.note_key: settled_note(each.reviewer.monitor) for each in self._known}
        save_notes({key: note for key, note in notes.items() if key and note})
