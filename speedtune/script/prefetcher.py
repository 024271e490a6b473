"""Workers that load the batches which a sampler is predicted to ask for."""

import collections
import multiprocessing.util
import pickle
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch

from speedtune._compat import dataloader, workers
from speedtune._compat.dataloader import Loader
from speedtune.isolation.reader_process import dumps
from speedtune.loading.build import order_name
from speedtune.loading.seeding import Place, later
from speedtune.script.sample_rows import SampleRows
from speedtune.script.sampler_copy import SamplerCopy, is_same_index
from speedtune.script.worker_side import Report, Task, reporting


@dataclass
class _Batch:
    index: Any
    wanted: bool = True


class Prefetcher:
    """It never reads the real sampler, and never gives a batch that the real one did not name."""

    def __init__(
        self, loader: Loader, seed: int, salt: Any, rows: SampleRows | None = None
    ) -> None:
        # A generator of its own, so that the script's random numbers stay as they would have been.
        own: dict[str, Any] = {
            "generator": torch.Generator().manual_seed(seed),
            order_name(loader): (),
        }
        fed = reporting(loader, salt, rows=rows, persistent_workers=False, in_order=True, **own)
        self._epoch = dataloader.start_epoch(fed)
        if salt is not None:  # The script can do without them, so a death must not raise in it.
            workers.stop_torch_watching(self._epoch)
        workers.end_workers_at_exit(self._epoch)
        self._depth = loader.num_workers * (loader.prefetch_factor or 2)
        self._coming = collections.deque[_Batch]()  # In the order in which they should be due.
        self._asked = collections.deque[_Batch]()  # What the workers have, unwanted ones too.
        self._confirmed = 0
        self.place: Place | None = None  # For `reproducible`: that of the next batch to be taken.
        self._guesses: Iterator[Any] | None = None
        self._copies = ExitStack()
        multiprocessing.util.Finalize(self, self._copies.close, exitpriority=1)

    def confirm(self, known: Sequence[Any]) -> bool:
        """Whether `known`, the next batches that the real sampler gave, are the predicted ones.

        If not, they take the place of all that was predicted.
        """
        while self._confirmed < len(known):
            at = self._confirmed
            is_predicted = at < len(self._coming) or self._guess()
            if not is_predicted or not is_same_index(self._coming[at].index, known[at]):
                self.forget(at)
                # Copies, since a sampler may reuse its list before the queue has sent it.
                rest = (pickle.loads(dumps(known[i])) for i in range(at, len(known)))
                self._coming.extend(map(_Batch, rest))
                self._confirmed = len(known)
                return False
            self._confirmed += 1
        return True

    def forget(self, keep: int = 0) -> None:
        """Ends the prediction, and drops all but the first `keep` batches."""
        while len(self._coming) > keep:
            self._coming.pop().wanted = False
        self._confirmed, self._guesses = min(self._confirmed, keep), None
        self._copies.close()

    def predict(self, indices: Iterator[Any]) -> None:
        """`indices` is the real sampler, which has given the confirmed batches and no more."""
        self._ask()
        with suppress(OSError, ValueError):  # No process to be had, or no fork on this system.
            self._guesses = copy = SamplerCopy(indices)
            self._copies.callback(copy.close)

    def _guess(self) -> bool:
        for index in self._guesses or ():
            self._coming.append(_Batch(index))
            return True
        return False

    def _ask(self) -> None:
        at = sum(batch.wanted for batch in self._asked)
        while len(self._asked) < self._depth and (at < len(self._coming) or self._guess()):
            self._asked.append(self._coming[at])
            task = Task(self._coming[at].index, later(self.place, at))
            dataloader.ask_for_batch(self._epoch, task)
            at += 1

    def take(self) -> tuple[Any, Report]:
        """The first confirmed batch. It raises what loading it raised."""
        self._ask()
        while not self._asked[0].wanted:
            self._asked.popleft()
            with suppress(Exception):
                next(self._epoch)
            self._ask()
        self._asked.popleft()
        self._coming.popleft()
        self._confirmed, self.place = self._confirmed - 1, later(self.place)
        batch, report = next(self._epoch)
        self._ask()
        return batch, report

    def close(self) -> None:
        self.forget()
        workers.stop_workers(self._epoch)
