"""The file that `speedtune run --save` writes and `--config` reads. It needs no torch."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import yaml

from speedtune.common import parsers
from speedtune.common.files import read_yaml, write_atomically
from speedtune.errors import UsageError
from speedtune.settings import IN_PICK, TABLE

VERSION = 1


@dataclass(frozen=True)
class Entry:
    """What tells one loader from the script's others, and its `pick`. None is its own settings."""

    dataset: str
    made_at: str = ""  # For people. Lines move, so it plays no part in matching.
    code: list[str] = field(default_factory=list)  # The statement that made it, and its callers.
    samples: int | None = None
    batch_size: int | None = None
    order: str = ""
    pick: dict[str, Any] | None = None


@dataclass(frozen=True)
class Picks:
    loaders: list[Entry] = field(default_factory=list)
    reproducible: bool = False
    machine: dict[str, Any] = field(default_factory=dict)


def _mapping(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f"{name} should hold `name: value` lines.")
    return value


def _code(name: str, value: Any) -> list[str]:
    return [parsers.text(name, each) for each in (value if isinstance(value, list) else [value])]


def _pick(name: str, value: Any) -> dict[str, Any]:
    parsers.check_names(_mapping("`pick`", value), IN_PICK, "setting")
    return {key: TABLE[key].parse(key, each) for key, each in value.items()}


_KEYS: dict[str, parsers.Parser] = {
    **dict.fromkeys(("dataset", "made_at"), parsers.text),
    "order": lambda name, value: parsers.text(name, value).lower(),
    **dict.fromkeys(("samples", "batch_size"), parsers.optional(parsers.whole(0))),
    "code": _code,
    "pick": parsers.optional(_pick),
}


def _entry(row: Any) -> Entry:
    parsers.check_names(_mapping("Each of `loaders`", row), _KEYS, "loader key")
    if not row.get("dataset"):
        raise UsageError("Each of `loaders` needs `dataset`, the name of its dataset's class.")
    return Entry(**{k: _KEYS[k](k, value) for k, value in row.items() if value not in (None, "")})


def _parse(document: dict[str, Any]) -> Picks:
    parsers.check_version(document.get("version", 1), VERSION)
    if "loader" in document:
        raise UsageError(
            "This is a config from speedtune auto, for speedtune.load(). speedtune run --save "
            "writes a script's picks; give it a file of its own."
        )
    if "version" not in document or not isinstance(document.get("loaders"), list):
        raise UsageError("Picks have `version` and `loaders`. speedtune run --save writes them.")
    parsers.check_names(document, ("version", "loaders", "reproducible", "machine"), "key")
    return Picks(
        [_entry(row) for row in document["loaders"] if row],
        parsers.boolean("reproducible", document.get("reproducible", False)),
        _mapping("`machine`", document.get("machine") or {}),
    )


def read(path: Path) -> Picks:
    document = read_yaml(path)
    try:
        return _parse(document)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def read_if_there(path: Path) -> Picks:
    """For a file that is about to be written. An empty one has nothing to lose."""
    return read(path) if path.is_file() and path.stat().st_size else Picks()


def write(path: Path, picks: Picks) -> None:
    document = {"version": VERSION, **asdict(picks)}
    text = yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=1000)
    write_atomically(path, text.encode())
