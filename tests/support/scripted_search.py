"""Stand-ins for the live search. They follow a plan, and ask the real checks before each step."""

import random
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

from speedtune.live.proposals import WAITING, Change, Proposal
from speedtune.live.rejections import Rejection
from speedtune.live.search import Learned, LiveSearch
from speedtune.live.windows import Request
from speedtune.script import live_tuner, permits

WATCHED = 8  # Batches, before the first change.


@contextmanager
def searching_with(kind, **arguments):
    """The plan says whether to reuse buffers, however small the batches are."""
    with (
        mock.patch.object(live_tuner, "LiveSearch", partial(kind, **arguments)),
        mock.patch.object(permits, "is_worth_reusing", lambda *_: True),
    ):
        yield


class PlannedSearch(LiveSearch):
    """`on_change` is called with the settings that it is about to ask for."""

    has_evidence = learned = None  # Plain attributes, in place of the real search's properties.

    def __init__(self, *, on_change=lambda settings: None, **given):
        super().__init__(**given)
        self.own, self.allow, self.learned = given["own"], given["allow"], given["learned"]
        self.on_change = on_change

    def look(self, batches, skip=0):
        window = yield Request(self.settings, batches, skip)
        if window.batches or self.seen is None:
            self.seen, self.has_evidence = window, True
            self.own_seen = window if self.settings == self.own else self.own_seen
        return window

    def change(self, change, wanted):
        """To as much of `wanted` as is allowed. Gives whether that is anything."""
        self.on_change(wanted)
        seen = replace(self.seen, settings=self.settings)  # The latest window may have been empty.
        old, self.settings = self.settings, self.allow(Proposal(change, wanted, 0.5), seen).settings
        return self.settings != old

    def rest(self):
        self.is_at_rest = True
        while True:
            yield from self.look(2 * WATCHED)


class OnePick(PlannedSearch):
    """Gives `best` workers to a loader that the loop waits for, unless an earlier run has decided.

    With `always`, it does so however quick the loader is. `more` are the pick's other settings.
    """

    def __init__(self, *, best, always=False, more=None, **given):
        super().__init__(**given)
        self.best, self.always, self.more = best, always, more or {}

    def run(self):
        is_decided = self.settings != self.own or self.learned.rejections
        while not is_decided:
            window = yield from self.look(WATCHED - 1, skip=1)
            if window.batches and (self.always or window.waiting_share > 2 * WAITING):
                yield from self._try_best(window)
                break
        yield from self.rest()

    def _try_best(self, seen):
        wanted = self.own.but(num_workers=self.best, **self.more)
        if self.change(Change.MORE_WORKERS, wanted):
            self.trials = [(yield from self.look(2))]
            self.learned = Learned(own_seen=self.own_seen)
            return
        self.trials = [seen] * (wanted == self.own)  # As if other workers had lost.
        costs = {"load": seen.load.value, "step": seen.step.value}
        lost = Rejection(change=Change.MORE_WORKERS, workers=self.best, **costs)
        self.learned = Learned(rejections=[lost], own_seen=self.own_seen)


class Restless(PlannedSearch):
    """Switches settings at random batches for as long as the loop runs.

    It soon returns from the script's own number of workers, so that each epoch has more of them.
    """

    def __init__(self, *, seed, **given):
        super().__init__(**given)
        self.rng = random.Random(seed)

    def run(self):
        rng = self.rng
        yield from self.look(rng.randint(2, WATCHED), skip=1)
        while True:
            had_more = self.settings.num_workers > self.own.num_workers
            self.change(*rng.choice(self._moves() if had_more else [self._more_workers()]))
            has_more = self.settings.num_workers > self.own.num_workers
            least = 1 if had_more else 4  # For the script's own workers to hand over.
            window = yield from self.look(rng.randint(least, 14 if has_more else 5))
            self.trials = [window]

    def _more_workers(self):
        count = min(8, self.settings.num_workers + self.rng.randint(1, 3))
        keeps = self.rng.random() < 0.5
        return Change.MORE_WORKERS, self.settings.but(num_workers=count, keep_workers=keeps)

    def _moves(self):
        now, rng = self.settings, self.rng
        fewer = rng.randrange(self.own.num_workers, now.num_workers)
        return [
            self._more_workers(),
            (Change.FEWER_WORKERS, now.but(num_workers=fewer, prefetch_factor=2)),
            (Change.OWN, self.own),
            (Change.BUFFERS, now.but(reuse_buffers=not now.reuse_buffers)),
            (Change.PREFETCH, now.but(prefetch_factor=4 if now.prefetch_factor == 2 else 2)),
            (Change.MORE_WORKERS, now.but(keep_workers=not now.keep_workers)),
        ]
