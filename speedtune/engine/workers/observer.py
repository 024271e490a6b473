"""Looks, inside a worker, for whatever would make a batch differ from one loaded in place.

It is for a baseline without workers. Its findings go into the batch's `Report`.
"""

import logging
import os
import pickle
import queue
import re
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from speedtune.engine.workers.held_objects import (
    BatchObjects,
    HeldObjects,
    Reference,
    TooManyObjects,
)
from speedtune.engine.workers.report import Report
from speedtune.engine.workers.sample_rows import SampleRows
from speedtune.isolation.reader_process import dumps
from speedtune.state.differences import differences
from speedtune.state.files.buffered_files import BufferedFiles
from speedtune.state.files.files_read import FilesRead, stamp_now
from speedtune.state.files.open_files import files_behind, open_files
from speedtune.state.generators import own_generators
from speedtune.state.random_state import GLOBAL_NAMES, RandomState
from speedtune.state.reachable import Reachable
from speedtune.state.walk import SCALARS, tables_of
from speedtune.state.watch.state_watch import BRIEF, StateWatch

logger = logging.getLogger(__name__)

_OUTLETS = (queue.Queue, queue.SimpleQueue, ThreadPoolExecutor)
_PICKLED_WHOLE = (dict, list, tuple, set, torch.Tensor, np.ndarray, Reference)


class Observer:
    def __init__(self, data: Mapping[str, Any], rows: SampleRows | None) -> None:
        """Before anything has reseeded the data's generators."""
        self._data = data
        self._rows = rows
        self._generators = own_generators(Reachable(data))
        self._copied = RandomState(self._generators)
        self._safe_kinds: set[tuple[type, tuple[str, ...]]] = set()
        self._left_out: dict[tuple[type, tuple[str, ...]], list[str]] = {}  # By the same kinds.
        self._folders: set[str] = set()

    def start(self) -> None:
        """Once the worker is set up."""
        reseeded = self._copied.changed()
        self._generators = {k: v for k, v in self._generators.items() if k not in reseeded}
        self._copied = RandomState(self._generators)
        self._watch = StateWatch(self._data, BRIEF)
        reached = self._watch.reached.objects
        self._outlets = {each.path for each in reached if issubclass(type(each.thing), _OUTLETS)}
        self._held = HeldObjects(self._data, self._watch.reached)
        self._open_files = files_behind(self._data)
        tempfile.gettempdir()  # Its first call writes a file.
        self._buffered = BufferedFiles(self._data)
        self._buffered.take_unflushed()  # The script will write those itself.
        self._files = FilesRead().start()

    def stop(self) -> None:
        self._files.__exit__()

    def before_loading(self) -> None:
        self._files.take()
        self._stamps = {path: stamp_now(path) for path in self._open_files}

    def after_loading(self, report: Report) -> None:
        self._note_files(report)
        writes = self._watch.writes()
        report.has_effects |= any(write.shared for write in writes)
        writes = [write for write in writes if write.users]
        report.wrote = tuple(write.path for write in writes if not write.fills)
        report.edited = self._rows.edited() if self._rows else ()
        with self._files.paused():
            sent = [*self._buffered.take_unflushed(), *self._outlets.intersection(report.wrote)]
        report.sent = min(sent, default=None)
        report.filled = any(write.fills for write in writes)
        if self._generators and (moved := self._copied.changed() - GLOBAL_NAMES):
            report.copied_generator = min(moved)
            del self._generators[report.copied_generator]
            self._copied = RandomState(self._generators)

    def _note_files(self, report: Report) -> None:
        read = self._files.take()
        written = self._files.written
        # What C code writes leaves no other sign than a file that was absent and is now there.
        written.update(path for path, each in read.items() if each is None and stamp_now(path))
        report.has_effects = bool(written)
        report.scratch_file = min(filter(self._is_shared, self._files.written_over), default=None)
        self._files.written_over.clear()
        if read and report.is_first:  # A file that stays open is read again without a sign.
            kept = open_files()
            self._open_files |= {path for path in read if os.path.realpath(path) in kept}
        stamps = read | self._stamps
        stamps = {path: each for path, each in stamps.items() if path not in written}
        if stamps:
            report.files = pickle.dumps(stamps)
            paths = [*stamps, *map(os.path.realpath, filter(os.path.islink, stamps))]
            folders = {os.path.dirname(path) or os.curdir for path in paths}
            report.new_folders = tuple(folders - self._folders)
            self._folders |= folders

    def _is_shared(self, path: str) -> bool:
        """A lock is meant to be, and a name may say which process the file belongs to."""
        info: Any = get_worker_info()
        numbers = {str(os.getpid())}
        if "get_worker_info" in self._watch.reached.names:
            numbers.add(str(info.id))
        tail = os.sep.join(path.split(os.sep)[-2:])
        return not path.endswith(".lock") and numbers.isdisjoint(re.findall(r"\d+", tail))

    def make_sendable(self, batch: Any, report: Report, is_shared: bool) -> Any:
        """`is_shared` is whether more than the worker's loop refers to the batch itself."""
        objects = BatchObjects(batch)
        shared = objects.referred_to_from_outside(batch, is_shared)
        try:
            references = self._held.references(
                objects, shared, self._rows.entries_read() if self._rows else ()
            )
        except TooManyObjects:
            report.unsendable = "it may hold the dataset's own objects, of which there are too many"
            return None
        if references:
            report.has_references = True
            batch = objects.replaced(batch, references)
            objects = BatchObjects(batch)
        lost = self._lost_by_pickling(batch, objects)
        if lost:
            report.unsendable = f"pickling changes {lost}"
            return None
        report.left_out = list(self._attributes_left_out(objects))
        return batch

    def _attributes_left_out(self, objects: BatchObjects) -> Iterator[tuple[Any, dict[str, Any]]]:
        """A library's class may forget one, and only the loop may use it."""
        for thing in objects.objects.values():
            if type(thing) in _PICKLED_WHOLE or not type(thing).__dictoffset__:
                continue
            own = next(iter(tables_of(thing)), {})
            kind = type(thing), tuple(own)
            if kind not in self._left_out:
                self._left_out[kind] = []
                with suppress(Exception):  # Sending it gives the reason.
                    self._left_out[kind] = [*own.keys() - vars(pickle.loads(dumps(thing))).keys()]
            lost = {name: own[name] for name in self._left_out[kind] if type(own[name]) in SCALARS}
            if lost:
                yield thing, lost

    def _lost_by_pickling(self, batch: Any, objects: BatchObjects) -> str | None:
        """It tries a batch that has a new class, or one with another set of attributes."""
        kinds = set()
        for thing in objects.objects.values():
            if type(thing) not in _PICKLED_WHOLE:
                kinds.add((type(thing), tuple(next(iter(tables_of(thing)), ()))))
            elif type(thing) is torch.Tensor and vars(thing):  # torch sends only its memory.
                return f"Tensor.{next(iter(vars(thing)))}"
        if kinds <= self._safe_kinds:
            return None
        self._safe_kinds |= kinds
        try:
            found = differences(batch, pickle.loads(dumps(batch)), self._watch.reached.names)
        except Exception as error:  # Sending may work all the same, or else it gives the reason.
            logger.debug("A batch can't be pickled without shared memory: %r", error)
            return None
        return found[0].path if found else None
