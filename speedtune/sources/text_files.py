"""Reads the texts in a .txt, .jsonl or .csv file, as editors and spreadsheets save them."""

import csv
import io
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from speedtune.common.files import decode
from speedtune.common.nested import leaves
from speedtune.common.parsers import suggestion
from speedtune.errors import UsageError

SUFFIXES = (".txt", ".jsonl", ".ndjson", ".csv", ".tsv")
_TEXT_NAMES = ("text", "content", "sentence", "body")


def _folded(name: Any) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def _pick(columns: dict[str, list[str]], wanted: str | None) -> str:
    if wanted is not None:
        if _folded(wanted) not in columns:
            raise UsageError(f"it has no column {wanted!r}. {suggestion(_folded(wanted), columns)}")
        return _folded(wanted)
    usual = (name for name in _TEXT_NAMES if name in columns)
    return next(usual, max(columns, key=lambda name: sum(map(len, columns[name]))))


def _jsonl_columns(text: str) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = {}
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        try:
            record = json.loads(line.lstrip("\ufeff")) if line.strip() else {}
        except (ValueError, RecursionError) as error:
            raise UsageError(f"line {number} is not JSON ({error}). Mend or remove it.") from None
        for name, value in (record if isinstance(record, dict) else {"text": record}).items():
            # A conversation, or any other nesting, counts as its strings joined.
            if strings := [leaf for leaf in leaves(value) if isinstance(leaf, str)]:
                columns.setdefault(_folded(name), []).append(" ".join(strings))
    return columns


def _rows(text: str, delimiter: str, strict: bool = False) -> list[list[str]]:
    """With `strict`, a quote that never closes can't swallow the rest of the file."""
    try:
        rows = list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=strict))
    except csv.Error as error:
        if delimiter != "\t":
            raise UsageError(f"its quotes don't pair up ({error}). Mend them.") from None
        rows = [line.split("\t") for line in re.split(r"\r\n|\r|\n", text)]
    return [row for row in rows if any(map(str.strip, row))]


def _delimiter(text: str, wanted: list[str]) -> str:
    """The one that shows a known header, and then cuts the most rows into equally many cells."""

    def merit(delimiter: str) -> tuple[bool, int]:
        rows = _rows(text[:200_000], delimiter)[:200]
        width, count = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
        named = any(len(row) > 1 and set(map(_folded, row)) & set(wanted) for row in rows[:20])
        return named, count if width > 1 else 0

    return max(",;\t|", key=merit)


def _is_data(cell: str) -> bool:
    return len(cell) > 40 or bool(re.fullmatch(r"[-\d.,]+", cell.strip()))


def _csv_columns(text: str, wanted: str | None) -> dict[str, list[str]]:
    csv.field_size_limit(2**31 - 1)
    names = [_folded(wanted)] if wanted else list(_TEXT_NAMES)
    hint = re.match(r'"?sep=(.)"?\r?\n', text)  # Excel's own first line.
    delimiter = hint[1] if hint else _delimiter(text, names)
    if not (rows := _rows(text[hint.end() if hint else 0 :], delimiter, strict=True)):
        return {}
    # Titles and remarks may stand above the header, which is the first full row at the latest.
    width = Counter(sum(map(bool, row)) for row in rows).most_common(1)[0][0]
    full = next(at for at, row in enumerate(rows) if sum(map(bool, row)) >= width)
    wordy = (at for at, row in enumerate(rows[: full + 8]) if not any(map(_is_data, row)))
    named = [at for at in wordy if set(map(_folded, rows[at])) & set(names)]
    at = named[0] if named else full
    header = list(map(_folded, rows[at]))
    if not named and any(map(_is_data, header)):
        at, header = at - 1, [f"column_{i + 1}" for i in range(len(header))]  # There is no header.
    body = [row for row in rows[at + 1 :] if list(map(_folded, row)) != header]
    if len(header) == 1:
        return {header[0]: [",".join(row) for row in body]}
    return {name: [row[i] for row in body if i < len(row)] for i, name in enumerate(header)}


def read_texts(path: Path, column: str | None) -> tuple[list[str], str]:
    """The texts that aren't blank, and the name of the column that they came from."""
    try:
        text = decode(path.read_bytes()).rstrip("\x1a")
        if "\0" in text:
            raise UsageError("it is not text. Save it as UTF-8.")
        if (suffix := path.suffix.lower()) == ".txt":
            columns = {"text": re.split(r"\r\n|\r|\n", text)}
        else:
            columns = _csv_columns(text, column) if suffix.endswith("sv") else _jsonl_columns(text)
        name = _pick(columns, column) if columns else ""
        if not (texts := [each.strip() for each in columns.get(name, ()) if each.strip()]):
            raise UsageError("it holds no text.")
    except (UsageError, csv.Error, OSError) as error:
        raise UsageError(f"Can't read {path}: {error}") from None
    return texts, name
