"""Finds a running loader's entry among saved picks, and saves picks as they are made."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from speedtune._compat.dataloader import Loader
from speedtune.loading import build
from speedtune.notices import redacted
from speedtune.records import picks
from speedtune.records.picks import Entry, Picks
from speedtune.script.call_sites import statement_at

_MOST_CALLERS, _MOST_CHARACTERS = 4, 200


def entry_for(loader: Loader, places: tuple[str, ...]) -> Entry:
    samples = None
    with suppress(Exception):  # A stream's own length may cost a whole pass.
        samples = None if build.is_stream(loader) else len(loader.dataset)  # type: ignore[arg-type]
    own = build.settings_of(loader)
    order = loader.batch_sampler if build.has_own_batches(loader) else loader.sampler
    statements = map(statement_at, places[:_MOST_CALLERS])
    return Entry(
        dataset=type(loader.dataset).__name__,
        made_at=os.path.basename(places[0]),
        code=[redacted(each)[:_MOST_CHARACTERS].strip() for each in statements],
        samples=samples,
        batch_size=own.batch_size,
        order="stream" if build.is_stream(loader) else own.sampling or type(order).__name__.lower(),
    )


def _likeness(saved: Entry, seen: Entry) -> tuple[bool, ...] | None:
    """A loader is known by the code that makes it, or after an edit to that, by its data."""
    same_code, same_call = saved.code == seen.code, saved.code[:1] == seen.code[:1]
    same_size = saved.batch_size == seen.batch_size
    same_samples, same_order = saved.samples == seen.samples, saved.order == seen.order
    same_data = same_samples and same_order and (same_call or same_size)
    if saved.dataset != seen.dataset or not (same_code or same_data):
        return None
    return same_code, same_samples, same_order, same_call, same_size


class PickFile:
    """Entries that this run never meets stay, so a short run loses no pick."""

    def __init__(self, path: Path, saved: Picks) -> None:
        self.path, self.machine, self.entries = path, saved.machine, [*saved.loaders]
        self._taken: set[int] = set()
        self._records: dict[int, dict[str, Any]] = {}

    def find(self, seen: Entry, shares: bool) -> int | None:
        """The place of its entry. `shares` is whether another loader may have that one too."""
        ranked = [
            (likeness, at not in self._taken, -at)
            for at, saved in enumerate(self.entries)
            if (likeness := _likeness(saved, seen)) and (shares or at not in self._taken)
        ]
        if not ranked:
            return None
        self._taken.add(at := -max(ranked)[2])
        return at

    def place_for(self, seen: Entry) -> int:
        if (at := self.find(seen, shares=False)) is None:
            self._taken.add(at := len(self.entries))
            self.entries.append(seen)
        return at

    def put(self, at: int, entry: Entry, status: str, result: dict[str, Any] | None) -> None:
        self.entries[at] = entry
        self._records[at] = _record(entry, status, result)

    def write(self, reproducible: bool, machine: dict[str, Any]) -> None:
        from speedtune.report import saved_run

        earlier, records = saved_run.read_loaders(self.path), []
        for at, entry in enumerate(self.entries):
            blank = _record(entry, "There is no record of this loader's tuning.", None)
            kept = [each for each in earlier[at : at + 1] if each.get("name") == blank["name"]]
            records.append(self._records.get(at) or next(iter(kept), blank))
        has_older = any(e.pick and at not in self._records for at, e in enumerate(self.entries))
        machine = self.machine if has_older and self.machine else machine
        picks.write(self.path, Picks(self.entries, reproducible, machine))
        saved_run.write_loaders(self.path, records)


def _record(entry: Entry, status: str, result: dict[str, Any] | None) -> dict[str, Any]:
    name = f"{entry.made_at} ({entry.dataset})"
    return {"name": name, "pick": entry.pick, "status": status, "result": result}
