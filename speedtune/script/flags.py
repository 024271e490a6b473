"""Checks the flags of `speedtune run` before the script starts. It needs no torch."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from speedtune.common import parsers
from speedtune.errors import UsageError
from speedtune.settings import IN_PICK, SEARCHABLE

_CONFLICTS = {
    ("save", "config"): "--config never tunes, so --save has nothing to write",
    ("watch", "config"): "--watch changes nothing, and --config applies picks",
    ("watch", "reproducible"): "--watch changes nothing, and --reproducible changes the draws",
}


def _choices(flags: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: flags[name] for name in IN_PICK if flags.get(name) is not None}
    found = {name: parsers.searchable(SEARCHABLE[name])(name, v) for name, v in given.items()}
    if found.get("num_workers") == 0 and isinstance(found.get("prefetch_factor"), int | list):
        raise UsageError("--prefetch-factor needs workers, but --num-workers is 0. Leave one out.")
    if found.get("sample_cache") is True and found.get("fetch_threads", 1) != 1:
        raise UsageError("--sample-cache can't be used with --fetch-threads. Leave one out.")
    return found


def _files(flags: Mapping[str, Any]) -> dict[str, Any]:
    from speedtune.common.files import check_writable
    from speedtune.records import picks

    if flags["config"] is not None:
        saved = picks.read(path := Path(flags["config"]).expanduser())
        seeds = saved.reproducible if flags["reproducible"] is None else flags["reproducible"]
        return {"config": str(path.absolute()), "reproducible": seeds}
    check_writable(path := Path(flags["save"]).expanduser(), "the picks", "--save")
    if path.name.endswith(".record.json"):
        raise UsageError(f"{path} is the name of a record. Pass another file name with --save.")
    try:
        picks.read_if_there(path)
    except UsageError as error:
        raise UsageError(f"--save would overwrite a file that holds no picks. {error}") from None
    return {"save": str(path.absolute())}


def run_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `Options`, as plain data. Paths are absolute, since a script may chdir."""
    first = flags["command"][0].partition("=")[0]
    if first.startswith("--") and first[2:].replace("-", "_") in SEARCHABLE:
        raise UsageError(
            f"{first} would change the training, which speedtune run keeps as it is. Set it in "
            "the script, or search it with speedtune auto. The script's own flags follow its name."
        )
    for names, cause in _CONFLICTS.items():
        if all(flags[name] for name in names):
            raise UsageError(f"{cause}. Leave one out.")
    storage = flags["storage"]
    has_file = flags["save"] is not None or flags["config"] is not None
    return {
        "budget": parsers.budget(flags["budget"]),
        "cache": flags["cache"],
        "storage": os.path.abspath(storage) if storage and "://" not in storage else storage,
        "verbose": not flags["quiet"],
        "watch": flags["watch"],
        "reproducible": bool(flags["reproducible"]),
        "epochs": parsers.whole(1)("epochs", flags["epochs"] or 10),
        "choices": _choices(flags),
        **(_files(flags) if has_file else {}),
    }
