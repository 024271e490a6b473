"""Folders, text files and study files, as people keep them."""

import csv
import io
import json

import pytest
from helpers import FIXTURES
from PIL import Image

from speedtune import SpeedtuneError
from speedtune.sources.images import ImageFolder, augmentation
from speedtune.sources.options import read_options
from speedtune.sources.text_files import read_texts
from speedtune.sources.texts import Texts

STUDY = FIXTURES / "study-v1.yaml"


def test_a_messy_image_folder(tmp_path):
    names = {
        "Train/café noir/a b.JPG": "RGB",
        "Train/café noir/deep/grey.png": "L",
        "Train/thé/alpha.png": "RGBA",
        "Train/thé/c.webp": "RGB",
        "Train/thé/print.jpeg": "CMYK",
        "Train/.thumbnails/a.png": "RGB",
        "val/thé/d.png": "RGB",
    }
    for name, mode in names.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new(mode, (9, 7)).save(tmp_path / name)
    for junk in (".DS_Store", "._a b.JPG", "notes.txt"):
        (tmp_path / "Train/thé" / junk).write_bytes(b"junk")
    images = ImageFolder(tmp_path, augmentation(8))
    assert [(x.shape, label) for x, label in images] == [((3, 8, 8), n) for n in (0, 0, 1, 1, 1)]
    assert ImageFolder(tmp_path / "Train/thé").targets == [0, 0, 0]


TEXTS = ['Café, "open"; late', "two\nlines", "plain words here"]


def table(delimiter=",", top=(), header=("id", "Text ")):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows([*top, header, *enumerate(TEXTS), ("", "")])
    return out.getvalue()


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", table().encode()),
        ("a.CSV", table(";").encode("cp1252")),
        ("a.csv", ("sep=|\r\n" + table("|")).encode("utf-8-sig")),
        ("a.tsv", table("\t").encode("utf-16")),
        ("a.csv", table(top=[["Reviews, 2024"], []]).encode()),
        ("a.csv", table(top=[["Reviews", ""]], header=("n", "review")).encode()),
        ("a.csv", table(header=()).encode()),
        (
            "a.jsonl",
            "\r\n\r\n".join(json.dumps({"n": 1, "TEXT": t}) for t in TEXTS).encode("utf-8-sig"),
        ),
    ],
    ids=range(8),
)
def test_text_tables(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read_texts(tmp_path / name, None)[0] == TEXTS


def test_plain_lines_and_bad_text_files(tmp_path):
    (path := tmp_path / "a.txt").write_bytes("\ufeffone, two\r\n\r\nthree\rfour".encode())
    assert read_texts(path, None)[0] == ["one, two", "three", "four"]
    for name, text, column, message in [
        ("a.jsonl", '{"text": "a"}\n{oops', None, "line 2 is not JSON"),
        ("a.csv", table(), "txt", "Did you mean 'text'"),
        ("a.csv", "\n\n", None, "no text"),
        ("a.txt", "\ufeff", None, "no text"),
    ]:
        (tmp_path / name).write_text(text)
        with pytest.raises(SpeedtuneError, match=message):
            read_texts(tmp_path / name, column)


def test_a_hugging_face_tokenizer(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2, "[PAD]": 3}, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]").save_pretrained(tmp_path)
    texts = Texts(["b a c a"], str(tmp_path), max_length=3)
    assert texts[0].tolist() == [2, 1, 0] and texts.pad_id == 3


def test_study_format_version_1_opens_whole_and_flags_win():
    assert read_options({"target": str(STUDY), "budget": "5", "model": None}) == {
        "target": f"{STUDY.parent}/data.py:make_dataset",
        "batch_size": [32, 64],
        "num_workers": "auto",
        "pin_memory": False,
        "sampling": "random",
        "step": 0.05,
        "budget": 5,
        "cache": False,
        "output": f"{STUDY.parent}/tuned.yaml",
    }


def test_a_study_file_in_another_spelling(tmp_path):
    path, clean = tmp_path / "study.YML", STUDY.read_text()
    path.write_text(clean)
    expected = read_options({"target": str(path)})
    messy = clean.replace("batch_size: [32, 64]", "Batch-Size: 32, 64").replace("auto", "AUTO")
    path.write_bytes(messy.replace("0.05", "'0.05'").replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_options({"target": str(path)}) == expected


@pytest.mark.parametrize("path", sorted(STUDY.parents[2].glob("studies/*.yaml")), ids=str)
def test_the_shipped_study_files_are_valid(path):
    assert read_options({"target": str(path)})["budget"] > 0


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.tsv", 'text\tlabel\n"Great film\t1\nbad\t0', ['"Great film', "bad"]),
        (
            "a.csv",
            "id,review,kind\n1,a long review,text\n2,short,image",
            ["a long review", "short"],
        ),
        ("a.csv", "text\nHello, world\nagain", ["Hello, world", "again"]),
        ("a.jsonl", '{"id": "a1", "turns": [{"say": "hello"}, {"say": "you"}]}', ["hello you"]),
    ],
)
def test_text_files_that_invite_a_misreading(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    assert read_texts(tmp_path / name, None)[0] == expected
    with pytest.raises(SpeedtuneError, match="would overwrite"):
        read_options({"target": str(tmp_path / name), "output": str(tmp_path / name)})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    ["café", "£5", "5 €", "\x07½ \x1b[0m", '<?xml encoding="koi8-r"?>é', "words " * 50_000 + "é"],
    ids=range(6),
)
def test_texts_that_mislead_an_encoding_guesser(tmp_path, text, encoding):
    (path := tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert read_texts(path, None)[0] == [text]


def test_a_stray_byte_and_no_bytes(tmp_path, caplog):
    (path := tmp_path / "a.txt").write_bytes(b"caf\xe9\n\x81")
    assert read_texts(path, None)[0][0] == "café"
    path.write_bytes(b"")
    with pytest.raises(SpeedtuneError, match="no text"):
        read_texts(path, None)
    assert not caplog.records


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("text\tids\nYes, good\t[1, 2, 3]\nNo, bad\t[4, 5, 6]\n", ["Yes, good", "No, bad"]),
        ("Reviews, 2024\n\ntext;label\nWell, fine;1\nYes, good;1\n", ["Well, fine", "Yes, good"]),
        ('id\ttext\n0\tit\'s the dog\'s\n1\t"a 5"" nail"\n', ["it's the dog's", 'a 5" nail']),
        ('text\n"one, two"\na; b; c\n', ["one, two", "a; b; c"]),
    ],
)
def test_tables_that_mislead_a_separator_sniffer(tmp_path, text, expected):
    (path := tmp_path / "a.csv").write_text(text)
    assert read_texts(path, None)[0] == expected
