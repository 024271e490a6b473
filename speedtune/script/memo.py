"""What an earlier run of the script did with a loader, from the cache."""

import inspect
import linecache
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch.distributed as dist

from speedtune._compat.dataloader import Loader
from speedtune.common.cache import cache_path, read_cached, write_cached
from speedtune.common.identity import signature
from speedtune.distributed.messaging import has_peers
from speedtune.loading.build import is_stream, settings_of
from speedtune.records.picks import Entry
from speedtune.script.options import Options


@dataclass(frozen=True)
class EarlierRun:
    kept: bool = False  # Whether nothing beat the script's own settings.
    budget: float = 0.0
    wait_seconds: float = 0.0  # For each batch, with the settings that won.
    cut_short: bool = False  # Whether it was tuned for epochs that the script broke off.
    pick: dict[str, Any] | None = None
    sample_seconds: float = 0.0
    needs: list[tuple[str, float]] = field(default_factory=list)
    record: dict[str, Any] | None = None  # For `speedtune report`.
    own_batches: int | None = None  # Of a stream's epoch, with the script's own settings.
    obstacle: str | None = None  # One that showed only after workers had started.


def _sources(loader: Loader, places: tuple[str, ...]) -> list[list[str]]:
    """A stream with workers can't be handed back in mid-epoch, so an edit needs a new look."""
    files = [place.rpartition(":")[0] for place in places]
    with suppress(TypeError, OSError):
        files.append(inspect.getfile(type(loader.dataset)))
    return [linecache.getlines(file) for file in files] if is_stream(loader) else []


class Memo:
    def __init__(
        self, loader: Loader, places: tuple[str, ...], entry: Entry, options: Options
    ) -> None:
        self._path: Path | None = None
        if options.cache and not (options.config or options.watch):
            script = [places[0].rpartition(":")[0], entry.code, _sources(loader, places)]
            data = [settings_of(loader), *map(signature, (loader.dataset, loader.collate_fn))]
            machine = [options.environment.fingerprint(), has_peers() and dist.get_world_size()]
            flags = [options.budget, options.storage, options.choices, options.epochs]
            key = [script, entry.samples, data, machine, flags, options.reproducible]
            self._path = cache_path("loader", key)
        self.earlier = (self._path and read_cached(self._path, EarlierRun)) or EarlierRun()

    def write(self, run: EarlierRun) -> bool:
        """Whether the next run will find it. Each rank writes, as its key may be its own."""
        return self._path is not None and not write_cached(self._path, run)
