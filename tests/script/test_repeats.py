"""A seeded script whose data draws random numbers repeats itself, whatever the search does."""

import random

import numpy as np
import pytest
import torch
from helpers import under_run
from scripted import sleep, workers
from scripted_search import OnePick, PlannedSearch, Restless, searching_with
from torch.utils.data import DataLoader

from speedtune.live.proposals import Change

pytestmark = pytest.mark.slow


def draws():
    return [random.random(), np.random.random(), torch.rand(()).item()]


class Drawing:
    def __len__(self):
        return 96

    def __getitem__(self, index):
        return torch.tensor([index, *draws()], dtype=torch.float64), workers()


def script(own):
    """Each batch with its step's draws, and each batch's number of workers."""
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    loader, steps, counts = DataLoader(Drawing(), 4, shuffle=True, **own), [], []
    for _ in range(3):
        for rows, count in loader:
            sleep(0.01)
            steps.append((rows.tolist(), draws()))
            counts.append(int(count[0]))
    return steps, counts


def runs_with(searches, own, **options):
    """The lines that call a script are part of its key in the cache, so all runs share them."""
    runs = []
    for search in searches:
        with search, under_run(**options):
            runs.append(script(own))
    return runs


def one_pick(**more):
    return searching_with(OnePick, best=3, always=True, more=more)


def restless(seed):
    return searching_with(Restless, seed=seed)


def assert_no_draw_repeats(steps):
    numbers = [number for rows, _ in steps for row in rows for number in row[1:3]]
    assert len(set(numbers)) == len(numbers)


OWN = [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}]


@pytest.mark.parametrize("own", OWN, ids=str)
def test_a_cached_pick_gives_the_same_batches_whatever_the_search_does(own):
    """Each restless search leaves another pick for the next run."""
    _, (steps, steady), *others = runs_with([one_pick(), one_pick(), *map(restless, range(4))], own)
    assert_no_draw_repeats(steps)
    assert set(steady) == {3} and others[0][1][0] == 3
    for other_steps, counts in others:
        assert len(set(counts)) > 1 and other_steps == steps


@pytest.mark.parametrize("own", OWN, ids=str)
@pytest.mark.parametrize("more", [{}, {"keep_workers": True}], ids=str)
def test_a_saved_pick_gives_the_same_batches_and_is_never_searched(own, more, tmp_path):
    picks = str(tmp_path / "picks.yaml")
    runs_with([one_pick(**more)], own, save=picks)
    first, second = runs_with(map(restless, range(2)), own, config=picks)
    assert first == second and set(first[1]) == {3}
    assert_no_draw_repeats(first[0])


class SameWorkers(PlannedSearch):
    """Turns `changes` on and off, and ends with them on."""

    def __init__(self, *, changes, **given):
        super().__init__(**given)
        self.changed = self.own.but(**changes)

    def run(self):
        for batches, settings in ((5, self.changed), (24, self.own), (7, self.changed)):
            self.trials = [(yield from self.look(batches))]
            self.change(Change.BUFFERS, settings)
        yield from self.rest()


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        {"reuse_buffers": True},
        {"keep_workers": True},
        {"prefetch_factor": 8},
        {"reuse_buffers": True, "keep_workers": True, "prefetch_factor": 8},
    ],
    ids=", ".join,
)
def test_with_its_own_number_of_workers_it_equals_the_plain_run(changes, persistent, capsys):
    own = {"num_workers": 2, "persistent_workers": persistent}
    searches = [searching_with(SameWorkers, changes=changes) for _ in range(2)]
    assert runs_with(searches, own) == [script(own)] * 2
    said = capsys.readouterr().err
    can_have_them = not persistent or changes == {"reuse_buffers": True}
    assert ("from the cache" in said) == can_have_them
    assert "note:" not in said and "warning" not in said
