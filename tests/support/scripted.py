"""Scripts on the test's fake clock, with real workers and checks, and a tuning that picks three."""

import os
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

from helpers import FakeClock, under_run, using
from scripted_search import OnePick, searching_with
from torch.utils.data import IterableDataset, get_worker_info

from speedtune.machine.environment import ENVIRONMENT
from speedtune.records.results import Conclusion, Outcome
from speedtune.script import checking, pause
from speedtune.tuning.precheck import precheck


def sleep(seconds):
    """A worker's time is its own, so the script waits only for what it loads itself."""
    if isinstance(clock := ENVIRONMENT.get().clock, FakeClock):
        clock.sleep(seconds)


def workers():
    return getattr(get_worker_info(), "num_workers", 0)


class Rows:
    def __init__(self, size=400):
        self.size = size

    def set_epoch(self, epoch):
        self.current = epoch

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        sleep(0.02)
        return index, workers()


class SleepingRows(Rows):
    """For the real search, in virtual time. It goes by what loading takes in the workers too."""

    def __getitem__(self, index):
        time.sleep(float(os.environ.get("SAMPLE_SECONDS", "0.02")))
        return index, workers()


class Stream(IterableDataset):
    def __iter__(self):
        me = get_worker_info()
        return map(Rows().__getitem__, range(me.id if me else 0, 400, workers() or 1))


def train(loader, step=0.01, sleep=sleep):
    """The indices, and each batch's number of workers."""
    indices, counts = [], []
    for index, count in loader:
        sleep(step)
        indices += index.tolist()
        counts.append(int(count[0]))
    return indices, counts


@contextmanager
def scripted_tuning(best=3, **plan):
    """Only the searches are replaced. Gives a list with an item for each tuning.

    `plan` is for the live search. See `OnePick`.
    """
    tuned = []

    def tune(loader, batches, vote, options, device):
        request = checking.request_for(loader, batches, options, {"step": vote.step})
        checked = precheck(request, request.own)
        count = 0 if batches else int(min(best, checked.findings.most_workers))
        rates = {"samples_per_second": 100.0, "speedup": 5.0}
        outcome = Outcome(config=request.own, baseline=request.own, **rates)
        outcome = replace(outcome, config=request.own.but(num_workers=count))
        tuned.append(outcome.config)
        conclusion = Conclusion(outcome, checked.findings.warnings, lasting=True)
        return pause.Tuned(outcome, conclusion, None, checked.sample_seconds)

    live = searching_with(OnePick, best=best, on_change=tuned.append, **plan)
    with mock.patch.object(pause, "tune", tune), live:
        yield tuned


@contextmanager
def scripted(best=3, more=None, **options):
    """Gives a list with an item for each tuning."""
    with scripted_tuning(best, more=more) as tuned, under_run(**options):
        yield tuned


_FOR_GOOD = ExitStack()


def script_the_rest():
    """For a process of its own under `speedtune run`, before its first loader."""
    _FOR_GOOD.enter_context(using(clock=FakeClock()))
    _FOR_GOOD.enter_context(scripted_tuning())


class TickingClock(FakeClock):
    """Makes any loader seem worth tuning, even one with workers, and stops when it is tuned."""

    def __init__(self, tuned):
        super().__init__()
        self._tuned = tuned

    def __call__(self):
        self.sleep(0 if self._tuned else 0.5)
        return self.now


@contextmanager
def always_tuned(best=3, more=None, **options):
    """As `scripted`, for loaders that don't sleep on the test's clock."""
    tuning = scripted_tuning(best, more=more, always=True)
    with tuning as tuned, using(clock=TickingClock(tuned)), under_run(**options):
        yield tuned
