"""What has been decided for one loader: printed, cached for the next run, and saved."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from speedtune._compat.dataloader import Loader
from speedtune.common.cache import CacheEntry
from speedtune.distributed.messaging import own_rank
from speedtune.errors import UsageError
from speedtune.records import picks
from speedtune.records.picks import Entry
from speedtune.script.announcer import Announcer
from speedtune.script.memo import EarlierRun, memo_for
from speedtune.script.options import Options
from speedtune.script.pick_files import PickFile, entry_for


class Shared:
    """What all loaders of a script have in common."""

    def __init__(self, options: Options) -> None:
        self.options, self.announcer = options, Announcer(options.verbose)

    @cached_property
    def machine(self) -> dict[str, Any]:
        return self.options.environment.fingerprint()

    @cached_property
    def config(self) -> PickFile:
        from speedtune.config import on_another_machine

        file = PickFile(path := Path(self.options.config or ""), picks.read(path))
        if notice := on_another_machine(file.machine):
            self.announcer.once(f"warning: {notice.text}")
        return file

    @cached_property
    def saved(self) -> PickFile:
        return PickFile(path := Path(self.options.save or ""), picks.read_if_there(path))


class PickLog:
    def __init__(self, loader: Loader, places: tuple[str, ...], shared: Shared) -> None:
        self._shared, self._options, self._entry = shared, shared.options, entry_for(loader, places)
        self.place, self.name = places[0], f"{places[0]} ({self._entry.dataset})"
        self._rank, options = own_rank(), shared.options
        self._memo: CacheEntry[EarlierRun] | None = None
        if options.cache and not (options.config or options.watch):
            self._memo = memo_for(loader, places, self._entry, options, shared.machine)
        self.earlier = (self._memo and self._memo.read()) or EarlierRun()
        self.is_cached = False  # Whether the next run will start from the latest decision.
        self._at: int | None = None
        self._record: dict[str, Any] | None = None

    def from_config(self) -> Entry | None:
        file, seen, warn = self._shared.config, self._entry, self._shared.announcer.once
        if (at := file.find(seen, shares=True)) is None:
            warn(
                f"warning: the loader made at {self.name} matches none in {file.path.name}, so it "
                "keeps its settings. Tune again with --save to add it."
            )
            return None
        saved = file.entries[at]
        if saved.pick and saved.batch_size != seen.batch_size:
            warn(
                f"warning: the pick for {self.name} was made for batches of {saved.batch_size}, "
                f"and they are now of {seen.batch_size}. Tune again with --save."
            )
        return saved

    def remember(self, run: EarlierRun) -> None:
        self.earlier = run
        self.is_cached = self._memo is not None and self._memo.write(run) is None

    def save(
        self, pick: dict[str, Any] | None, status: str, is_final: bool, record: Any = None
    ) -> None:
        """Only a final decision replaces a pick that the file has."""
        if not self._options.save or self._rank:
            return
        self._record = record or self._record
        try:
            file = self._shared.saved
            if self._at is None:
                self._at = file.place_for(self._entry)
            if is_final or not file.entries[self._at].pick:
                file.put(self._at, replace(self._entry, pick=pick), status, self._record)
                file.write(self._options.reproducible, self._shared.machine)
        except UsageError as error:
            self._shared.announcer.once(f"warning: the picks were not saved. {error}")
