"""A seeded script whose data draws random numbers repeats itself, whatever the search does."""

import random

import numpy as np
import pytest
import torch
from helpers import under_run
from scripted import always_tuned, scripted_tuning, workers
from scripted_search import PlannedSearch, Restless, searching_with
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


def train(**own):
    """Each batch with its step's draws, and each batch's number of workers."""
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    loader, steps, counts = DataLoader(Drawing(), 4, shuffle=True, **own), [], []
    for _ in range(3):
        for rows, count in loader:
            steps.append((rows.tolist(), draws()))
            counts.append(int(count[0]))
    return steps, counts


def assert_no_draw_repeats(steps):
    numbers = [number for rows, _ in steps for row in rows for number in row[1:3]]
    assert len(set(numbers)) == len(numbers)


OWN = [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}]


@pytest.mark.parametrize("own", OWN, ids=str)
def test_a_cached_pick_gives_the_same_batches_whatever_the_search_does(own, tmp_path, monkeypatch):
    runs = []
    for seed in (None, 1, 2):
        monkeypatch.setenv("SPEEDTUNE_CACHE_DIR", str(tmp_path / f"cache {seed}"))
        with always_tuned():
            train(**own)
        search = scripted_tuning() if seed is None else searching_with(Restless, seed=seed)
        with search, under_run():
            runs.append(train(**own))
    (steps, steady), *others = runs
    assert_no_draw_repeats(steps)
    assert set(steady) == {3}
    for other_steps, counts in others:
        assert counts[0] == 3 and len(set(counts)) > 2
        assert other_steps == steps


@pytest.mark.parametrize("own", OWN, ids=str)
def test_so_does_the_pick_that_one_run_leaves_for_the_next(own):
    with always_tuned():
        train(**own)
    with always_tuned():
        steps = train(**own)[0]
    for seed in range(3):
        with searching_with(Restless, seed=seed), under_run():
            assert train(**own)[0] == steps


@pytest.mark.parametrize("own", OWN, ids=str)
@pytest.mark.parametrize("more", [{}, {"keep_workers": True}], ids=str)
def test_a_saved_pick_gives_the_same_batches_and_is_never_searched(own, more, tmp_path):
    picks, runs = str(tmp_path / "picks.yaml"), []
    with always_tuned(more=more, save=picks):
        train(**own)
    for seed in range(2):
        with searching_with(Restless, seed=seed), under_run(config=picks):
            runs.append(train(**own))
    assert runs[0] == runs[1] and set(runs[0][1]) == {3}
    assert_no_draw_repeats(runs[0][0])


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
    plain = train(**own)
    for source in ("tuned", "from the cache"):
        with searching_with(SameWorkers, changes=changes), under_run():
            assert train(**own) == plain
        said = capsys.readouterr().err
        assert source in said and "note:" not in said and "warning" not in said
