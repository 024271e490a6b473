"""The saved record of a run: JSON beside the config, which stays short."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from speedtune.common.files import decode, write_atomically
from speedtune.errors import UsageError

VERSION = 1
_MAX_BYTES = 16 * 2**20


def path_for(config: Path) -> Path:
    return config if config.name.endswith(".record.json") else config.with_suffix(".record.json")


def write(config: Path, result: Mapping[str, Any]) -> None:
    text = json.dumps({"version": VERSION, "result": result}, indent=1)
    write_atomically(path_for(config), text.encode())


def read(config: Path) -> dict[str, Any]:
    path = path_for(config)
    try:
        with path.open("rb") as file:
            document = json.loads(decode(file.read(_MAX_BYTES)))
        version, result = int(document["version"]), dict(document["result"])
    except OSError as error:
        raise UsageError(
            f"Can't read the record {path}: {error.strerror}. speedtune auto and Result.save() "
            "write one beside the config."
        ) from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise UsageError(f"{path} is not a record, or is damaged. Tune again.") from None
    if version > VERSION:
        raise UsageError(
            f"{path} has format version {version}, and this speedtune reads up to {VERSION}. "
            "Upgrade speedtune-loader."
        )
    return result
