"""A scan of lengths is used again only while all that the samples come from is unchanged."""

import itertools
import os
import sqlite3
import types
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

from speedtune import Config

COUNT, EDITED = 100, 1  # No spot check falls on that sample.
WORDS = ["ab"] * COUNT


class Samples:
    def __init__(self, data, read=lambda data, index: data[index]):
        self._data, self._read = data, read

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self._read(self._data, index)


def lengths(dataset, length_of=len):
    loader = Config(batch_size=8, sampling="bucket").loader(dataset, lengths=length_of)
    return loader.batch_sampler.lengths.tolist()


def in_a_list(folder):
    words = list(WORDS)
    return Samples(words), partial(words.__setitem__, EDITED, "abc")


def in_nested_lists(folder):
    rows = [{"ids": [1, 2]} for _ in WORDS]
    return Samples(rows, lambda rows, i: rows[i]["ids"]), partial(rows[EDITED]["ids"].append, 3)


def in_array(sizes):
    dataset = Samples(sizes, lambda sizes, i: "a" * int(sizes[i]))
    return dataset, partial(sizes.__setitem__, EDITED, 3)


def in_a_closure(folder):
    words = list(WORDS)
    return Samples(None, lambda _, i: words[i]), partial(words.__setitem__, EDITED, "abc")


def in_a_global(folder):
    scope = {"words": list(WORDS)}
    read = eval(compile("lambda _, i: [words[k] for k in [i]][0]", "script.py", "eval"), scope)
    return Samples(None, read), partial(scope["words"].__setitem__, EDITED, "abc")


def in_a_module(folder):
    module = types.ModuleType("corpus")
    module.words = list(WORDS)
    return Samples(None, lambda _, i: module.words[i]), partial(module.words.insert, EDITED, "abc")


def in_a_subset(folder):
    subset = Subset([*WORDS, "abc"], list(range(COUNT)))
    return subset, partial(subset.indices.__setitem__, EDITED, COUNT)


def in_files(hold, read):
    def make(folder):
        (folder / "deep").mkdir()
        paths = [folder / f"deep/part{index}.txt" for index in range(COUNT)]
        for path in paths:
            path.write_text("ab")

        def text(data, index):
            with open(read(data, index)) as file:
                return file.read()

        return Samples(hold(folder, list(map(str, paths))), text), edit(paths[EDITED])

    def edit(path):
        return partial(path.write_text, "abc")

    return make


def in_a_mapped_file(folder):
    np.full(COUNT, 2, np.uint8).tofile(path := folder / "sizes")
    dataset, _ = in_array(np.memmap(path, np.uint8, "r"))

    def edit():  # Of the same size, and with the time put back as `cp -p` does.
        before = path.stat()
        with path.open("r+b") as file:
            file.write(bytes([2, 3]))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    return dataset, edit


def frame(folder, paths):
    import pandas

    return pandas.DataFrame({"path": paths})


SOURCES = {
    **{
        make.__name__: make
        for make in (in_a_list, in_nested_lists, in_a_closure, in_a_global, in_a_module)
    },
    "subset": in_a_subset,
    "mapped file": in_a_mapped_file,
    "array": lambda _: in_array(np.full((COUNT, 2), 2)[:, 0]),
    "tensor": lambda _: in_array(torch.full((COUNT,), 2, dtype=torch.bfloat16)),
    "list of paths": in_files(lambda _, paths: paths, lambda paths, i: paths[i]),
    "array of paths": in_files(lambda _, paths: np.array(paths), lambda paths, i: paths[i]),
    "column of paths": in_files(frame, lambda table, i: table["path"][i]),
    "folder": in_files(lambda root, _: root, lambda root, i: root / f"deep/part{i}.txt"),
    "prefix": in_files(lambda root, _: f"{root}/deep/part", lambda start, i: f"{start}{i}.txt"),
    "working folder": in_files(lambda *_: ".", lambda root, i: f"{root}/deep/part{i}.txt"),
    "path in the code": in_files(lambda *_: None, lambda _, i: f"deep/part{i}.txt"),
}


def scans(cache):
    return {path: path.stat().st_mtime_ns for path in cache.glob("lengths-*")}


@pytest.mark.parametrize("name", SOURCES)
def test_a_scan_is_used_until_a_sample_is_edited(name, tmp_path, own_cache, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dataset, edit = SOURCES[name](tmp_path)
    assert lengths(dataset) == [2] * COUNT
    saved = scans(own_cache)
    assert lengths(dataset) == [2] * COUNT and len(saved) == 1 and scans(own_cache) == saved
    edit()
    assert lengths(dataset)[EDITED] == 3


def test_another_lengths_function_is_another_scan():
    def capped(most):
        return lambda text: min(len(text), most)

    dataset = Samples(["ab", "abcdefgh", *WORDS[2:]])
    functions = [len, capped(3), capped(4), lambda text: min(len(text), 5)]
    assert [lengths(dataset, each)[EDITED] for each in functions] == [8, 3, 4, 5]


def test_edited_code_is_another_scan():
    for size in (3, 4):
        scope = {"Samples": Samples, "__name__": "__main__"}
        method = f"def __getitem__(self, i): return 'a' * ({size} if i == {EDITED} else 2)"
        exec(f"class Edited(Samples):\n {method}", scope)
        assert lengths(scope["Edited"](None))[EDITED] == size


class Endless:
    def __reduce__(self):
        return list, (), None, itertools.count()

    __slots__ = ("unused",)


@pytest.mark.parametrize(
    "hold",
    [lambda: sqlite3.connect(":memory:"), lambda: ["s3://bucket/texts"], Endless],
    ids=["connection", "url", "too much"],
)
def test_what_cannot_be_checked_is_not_cached(hold, own_cache):
    assert lengths(Samples(hold(), lambda *_: "ab")) == [2] * COUNT and not scans(own_cache)


def test_a_new_process_uses_the_scan(run_script, own_cache):
    source = """
        import dataclasses, datasets, speedtune, torch

        @dataclasses.dataclass
        class Texts(torch.utils.data.Dataset):
            table: datasets.Dataset
            stop_words: set

            def __len__(self):
                return len(self.table)

            def __getitem__(self, index):
                letters = set(self.table[index]["text"])
                return torch.ones(len(letters - self.stop_words - {"x", "y"}))

        table = datasets.Dataset.from_dict({"text": ["abcdef", "fg"] * 50})
        speedtune.Config(batch_size=8, sampling="bucket").loader(Texts(table, set("abcd")))
    """
    for seed in "12":
        run_script(source, ["env", f"PYTHONHASHSEED={seed}"])
    assert len(scans(own_cache)) == 1
