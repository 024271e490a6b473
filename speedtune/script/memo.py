"""What an earlier run of the script did with a loader, from the cache."""

import inspect
import linecache
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from speedtune._compat.dataloader import Loader
from speedtune.common.cache import CacheEntry
from speedtune.common.identity import signature
from speedtune.common.ranks import has_peers
from speedtune.live.search import Learned
from speedtune.loading.build import is_stream, settings_of
from speedtune.records.picks import Entry
from speedtune.script.options import Options
from speedtune.settings import IN_LOADER, IN_PICK, Settings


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
    batch_size: int | None = None  # The costs and needs are for this size.
    learned: Learned = field(default_factory=Learned)


def as_pick(settings: Settings) -> dict[str, Any]:
    shown = (name for name in IN_PICK if name in IN_LOADER or name in settings.non_defaults())
    return {name: getattr(settings, name) for name in shown}


def _sources(loader: Loader, places: tuple[str, ...]) -> list[str]:
    """A stream with workers can't be handed back in mid-epoch, so an edit needs a new look."""
    if not is_stream(loader):
        return []
    files = [place.rpartition(":")[0] for place in places]
    with suppress(TypeError, OSError):
        files.append(inspect.getfile(type(loader.dataset)))
    return ["".join(linecache.getlines(file)) for file in dict.fromkeys(files)]


def memo_for(
    loader: Loader, places: tuple[str, ...], entry: Entry, options: Options, machine: dict[str, Any]
) -> CacheEntry[EarlierRun]:
    """Each rank writes its own, as their keys may differ. No line number is part of the key.

    Nor is the batch size, which hardly changes the workers that a loader needs. So the runs of a
    sweep learn from each other. But a stream's number of batches is remembered, and depends on it.
    """
    own = settings_of(loader)
    key = {
        "script": [places[0].rpartition(":")[0], entry.code, _sources(loader, places)],
        "data": [entry.samples, signature(loader.dataset), signature(loader.collate_fn)],
        "settings": own if is_stream(loader) else own.but(batch_size=None),
        "machine": [machine, has_peers() and dist.get_world_size()],
        "flags": [options.budget, options.storage, options.choices, options.epochs],
        "reproducible": options.reproducible,
    }
    return CacheEntry("loader", key, EarlierRun)
