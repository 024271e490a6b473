"""The settings table, against the places that have to name each setting by hand."""

import inspect

import pytest
import typer
from torch.utils.data import DataLoader

import speedtune
from speedtune.cli import app
from speedtune.search.space import Space
from speedtune.settings import IN_LOADER, SEARCHABLE, TABLE, Settings


def test_tune_and_the_command_line_take_every_searchable_setting():
    flags = {each.name for each in typer.main.get_command(app).commands["auto"].params}
    assert set(SEARCHABLE) <= flags & set(inspect.signature(speedtune.tune).parameters)


def test_the_table_knows_which_settings_dataloader_has():
    assert set(IN_LOADER) == set(TABLE) & set(inspect.signature(DataLoader).parameters)


def test_the_positional_arguments_of_config_never_move():
    parameters = inspect.signature(speedtune.Config).parameters.values()
    assert " ".join(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD) == (
        "num_workers prefetch_factor pin_memory batch_size sampling token_budget "
        "persistent_workers in_order fetch_threads batch_indexing drop_last timeout "
        "multiprocessing_context requires machine"
    )


@pytest.mark.parametrize("name", [name for name in SEARCHABLE if TABLE[name].auto])
def test_each_automatic_value_survives_a_file(name, tmp_path):
    for value in TABLE[name].auto:
        config = speedtune.Config(**{"num_workers": 1, name: value})
        config.save(tmp_path / "c.yaml")
        assert getattr(speedtune.load(tmp_path / "c.yaml"), name) == value


def test_settings_that_need_workers_are_not_varied_without_them():
    needing = {name: row for name, row in TABLE.items() if row.needs_workers}
    both = {name: (row.default, not row.default) for name, row in needing.items()}
    space = Space(Settings(), (Settings(),), {"num_workers": (0, 2), **both})
    workers = [ladder[0].num_workers for ladder in space.ladders(Settings())]
    assert (workers.count(0), workers.count(2)) == (1, 2 ** len(both))
