"""Entries of the cache, and the notes on settled loaders."""

import pytest
from scripted import Rows
from torch.utils.data import DataLoader

from speedtune.common import cache
from speedtune.common.cache import CacheEntry
from speedtune.script.call_sites import MADE_AT
from speedtune.script.settled import Note, SettledLoaders, note_key, save_notes


def test_an_entry_of_another_version_is_a_miss(monkeypatch):
    CacheEntry("note", "key", Note).write(Note(0.5, "line"))
    assert CacheEntry("note", "key", Note).read() == Note(0.5, "line")
    monkeypatch.setattr(cache, "VERSION", cache.VERSION + 1)
    assert CacheEntry("note", "key", Note).read() is None


OPTIONS = {"at_exit": True, "verbose": False}


def client(size):
    loader = DataLoader(Rows(size), 10)
    vars(loader)[MADE_AT] = ("train.py:7",)
    return loader


def settled(sizes):
    loaders = SettledLoaders(OPTIONS)
    return [size for size in sizes if loaders.iterate(client(size), list, iter) is not None]


def test_the_notes_of_many_loaders_share_a_file_and_change_one_by_one(own_cache):
    sizes = range(1, 41)
    save_notes({note_key(client(size), OPTIONS): Note(0.0, "line") for size in sizes[:30]})
    assert settled(sizes) == list(range(1, 31))
    save_notes({note_key(client(1), OPTIONS): None, note_key(client(31), OPTIONS): Note(0.0, "")})
    assert settled(sizes) == list(range(2, 32))
    assert len(list(own_cache.iterdir())) == 1


@pytest.mark.parametrize("damage", ["", "[1]", "null", '{"a": 1}', '{"a": {"usual_wait": "x"}}'])
def test_damaged_notes_are_a_miss_and_are_replaced(own_cache, damage):
    notes = {note_key(client(5), OPTIONS): Note(0.0, "line")}
    save_notes(notes)
    next(own_cache.iterdir()).write_text(damage)
    assert not settled([5])
    save_notes(notes)
    assert settled([5]) == [5]
