"""A tuned config: the settings, its YAML file, and the loader that it builds."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from torch.utils.data import DataLoader, default_collate, default_convert

from speedtune._compat.dataloader import Loader, name_of_inner_loader
from speedtune.common import parsers
from speedtune.common.files import read_yaml, write_atomically
from speedtune.engine.mark import (
    has_reseeded_transforms,
    is_reproducible,
    marked,
    queue_of,
    unmarked,
)
from speedtune.errors import SpeedtuneWarning, UsageError
from speedtune.loading import build, functions, wrappers
from speedtune.loading.lengths import find_lengths, token_budget
from speedtune.machine.fingerprint import fingerprint
from speedtune.notices import Notice, warning
from speedtune.settings import BATCHING, BY_LENGTH, GROUPED, IN_LOADER, SEARCHABLE, TABLE, Settings

VERSION = 1
_UNSAVABLE = ("sampler", "batch_sampler", "collate_fn", "worker_init_fn", "generator", "loader")
_REQUIRABLE = (*_UNSAVABLE, "lengths", "function")
_BESIDE_LOADER = {name: row.parse for name, row in TABLE.items() if not row.in_loader}
_IN_LOADER: dict[str, parsers.Parser] = {
    **{name: TABLE[name].parse for name in IN_LOADER},
    "shuffle": parsers.boolean,
    "drop_last": parsers.boolean,
    "timeout": parsers.seconds,
    "multiprocessing_context": parsers.optional(parsers.one_of(("fork", "forkserver", "spawn"))),
}


def unsavable(loader: Loader) -> list[str]:
    """What `loader` was given that a file can't hold."""
    own_batches = build.has_own_batches(loader)
    has = {
        "sampler": not (build.is_stream(loader) or own_batches or build.sampling_of(loader)),
        "batch_sampler": own_batches,
        "collate_fn": loader.collate_fn not in (default_collate, default_convert),
        "worker_init_fn": loader.worker_init_fn is not None,
        "generator": loader.generator is not None,
        "loader": type(loader) is not DataLoader,
    }
    return [name for name, present in has.items() if present]


def _parse_baseline(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping) or "num_workers" not in given:
        raise UsageError("`baseline` should hold the `num_workers` of your own loader.")
    parsers.check_names(given, ("num_workers", "prefetch_factor"), "baseline key")
    values = {name: TABLE[name].parse(name, value) for name, value in given.items()}
    return queue_of(Settings(**values))


@dataclass(frozen=True)
class Config(Settings):
    """Tuned settings, under the names of the arguments. `speedtune.load` reads a saved one."""

    drop_last: bool = False
    timeout: float = 0
    multiprocessing_context: str | None = None
    requires: tuple[str, ...] = ()
    machine: Mapping[str, Any] = field(default_factory=dict, hash=False)
    reproducible: bool = field(default=False, kw_only=True)
    # The `num_workers` and `prefetch_factor` of the loader whose batches this one gives.
    baseline: Mapping[str, Any] | None = field(default=None, kw_only=True, hash=False)

    def __post_init__(self) -> None:
        for name in (
            "reproducible",
            *(n for n, row in TABLE.items() if row.parse is parsers.boolean),
        ):
            if isinstance(value := getattr(self, name), str):  # "false" would count as true.
                object.__setattr__(self, name, parsers.boolean(name, value))
        if self.baseline is not None:
            object.__setattr__(self, "baseline", _parse_baseline(self.baseline))
        super().__post_init__()

    @property
    def shuffle(self) -> bool:
        return self.sampling not in (None, "sequential") and "sampler" not in self.requires

    def to_dict(self) -> dict[str, Any]:
        """The document that `save` writes. Its `loader` entry is valid for a stock DataLoader."""
        names = ["num_workers", "pin_memory"]
        if "batch_sampler" not in self.requires:
            names = ["batch_size", *(["shuffle"] if self.sampling else []), "drop_last", *names]
        if self.num_workers:
            given = [name for name in ("timeout", "multiprocessing_context") if getattr(self, name)]
            names += ["prefetch_factor", "persistent_workers", *given]
        changed = self.non_defaults()
        names += [name for name in IN_LOADER if name in changed and name not in BATCHING]
        return {
            "version": VERSION,
            "loader": {name: getattr(self, name) for name in names},
            **{name: value for name, value in changed.items() if name in _BESIDE_LOADER},
            **({"reproducible": True} if self.reproducible else {}),
            **({"baseline": dict(self.baseline)} if self.baseline else {}),
            "requires": list(self.requires),
            "machine": dict(self.machine),
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the YAML file atomically."""
        text = yaml.safe_dump(self.to_dict(), sort_keys=False, allow_unicode=True)
        write_atomically(Path(path), text.encode())

    def loader(self, dataset: Any, **arguments: Any) -> Any:
        """A loader for a Dataset, a DataLoader or a loader function. Explicit arguments win."""
        if functions.is_function(dataset):
            return functions.call(dataset, self, arguments)
        if wrappers.is_wrapper(dataset):
            inner = self.loader(wrappers.inner_loader(dataset), **arguments)
            return wrappers.rewrapped(dataset, inner)
        checks = {**SEARCHABLE, "token_budget": parsers.whole(1)}
        known = {*build.PLAIN_ARGUMENTS, *checks, "lengths", "cache", "reproducible"}
        parsers.check_names(arguments, known, "argument")
        self._check_required(dataset, arguments)
        lengths, cache = arguments.pop("lengths", None), arguments.pop("cache", True)
        explicit = {k: parse(k, arguments.pop(k)) for k, parse in checks.items() if k in arguments}
        passed = isinstance(dataset, DataLoader)
        seeds = self.reproducible or is_reproducible(dataset)
        was_reseeded = has_reseeded_transforms(dataset)
        dataset = unmarked(dataset)
        seeds = parsers.boolean("reproducible", arguments.pop("reproducible", seeds))
        if passed and name_of_inner_loader(dataset):
            raise UsageError(build.why_fixed(dataset))
        reordered = passed or any(arguments.get(k) is not None for k in ("shuffle", "sampler"))
        if not passed:
            saved = ["timeout", "multiprocessing_context"]
            saved += ["batch_size", "drop_last"] if arguments.get("batch_sampler") is None else []
            own = {name: explicit.get(name, getattr(self, name)) for name in saved}
            arguments = own | arguments
        elif "batch_size" in explicit and not build.has_own_batches(dataset):
            arguments["batch_size"] = explicit["batch_size"]
        base = build.base_loader(dataset, arguments)

        chosen = self.values() | self._order_for(base, reordered)
        if passed and base.worker_init_fn and dataset.num_workers:
            chosen["num_workers"] = max(1, self.num_workers)
        if "batch_size" in explicit:
            chosen["token_budget"] = None
        settings = Settings(**chosen | explicit)
        build.check_applies(base, settings)
        if seeds and (cause := build.why_not_reproducible(base, settings)):
            text = warning("not-reproducible", cause=cause).text
            warnings.warn(text, SpeedtuneWarning, stacklevel=2)
        found = None
        if settings.sampling in BY_LENGTH:
            found = find_lengths(base, lengths, settings.num_workers, cache)
            budget = settings.token_budget or token_budget(found, settings.batch_size or 1)
            settings = settings.but(token_budget=budget)
        return marked(
            base,
            settings,
            baseline=self._baseline_for(dataset, explicit),
            lengths=found,
            reproducible=seeds,
            reseeds_transforms=was_reseeded or not base.num_workers,
            adds_pinning=bool(self.baseline) and "pin_memory" not in explicit,
        )

    def _baseline_for(self, source: Any, explicit: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """A loader that is passed says best how the user loads now. Asking for no workers, or for
        batches out of order, is asking for that training."""
        if not self.baseline or explicit.get("num_workers") == 0:
            return None
        if explicit.get("in_order") is False:
            return None
        was_asked_for = self.baseline["num_workers"] == self.num_workers > 0
        if isinstance(source, DataLoader) and not was_asked_for:
            return queue_of(source)
        return self.baseline

    def _order_for(self, base: Loader, reordered: bool) -> dict[str, Any]:
        """An order that the caller brought wins. Only a shuffled one may still be regrouped."""
        own = build.settings_of(base)
        if build.is_stream(base) or not self.sampling or build.has_own_batches(base):
            saved = False
        elif self.sampling in GROUPED:
            saved = bool(own.batch_size) and not (reordered and own.sampling == "sequential")
        else:
            saved = not reordered
        size = own.batch_size and (self.batch_size or own.batch_size)
        return {"batch_size": size, "sampling": self.sampling if saved else own.sampling}

    def _check_required(self, source: Any, arguments: Mapping[str, Any]) -> None:
        given = {name for name, value in arguments.items() if value is not None}
        given.update(unsavable(source) if isinstance(source, DataLoader) else ())
        if isinstance(source, DataLoader) and build.saves_position(source):
            given.add("batch_sampler")  # Earlier releases took that one for the user's own.
        if "function" in self.requires:
            raise UsageError("This config was tuned on a loader function. Pass that to loader().")
        if "loader" in self.requires and "loader" not in given:
            raise UsageError("This config was tuned on a DataLoader subclass. Pass it to loader().")
        if missing := [name for name in self.requires if name not in given]:
            raise UsageError(
                f"This config was tuned with your own {' and '.join(missing)}, which a file can't "
                f"hold. Call loader(dataset, {', '.join(f'{name}=...' for name in missing)})."
            )


def _parse(document: dict[str, Any]) -> Config:
    parsers.check_version(document.get("version", 1), VERSION)
    if "loaders" in document:
        raise UsageError("These are a script's picks. Use them with speedtune run --config.")
    if "version" not in document or not isinstance(document.get("loader"), dict):
        raise UsageError("A config has `version` and `loader`. Write one with speedtune auto.")
    keys = {"version", "loader", "requires", "machine", "reproducible", "baseline", *_BESIDE_LOADER}
    parsers.check_names(document, keys, "key")
    parsers.check_names(document["loader"], _IN_LOADER, "loader key")
    found = {name: _IN_LOADER[name](name, value) for name, value in document["loader"].items()}
    found |= {k: parse(k, document[k]) for k, parse in _BESIDE_LOADER.items() if k in document}
    listed = document.get("requires") or []
    listed = listed if isinstance(listed, list) else str(listed).split(",")
    requires = tuple(parsers.one_of(_REQUIRABLE)("requires", name) for name in listed)
    machine = document.get("machine") or {}
    if not isinstance(machine, dict):
        raise UsageError("`machine` should hold `name: value` lines.")
    if "batch_sampler" in requires:
        found.setdefault("batch_size", None)
    shuffle = found.pop("shuffle", None)
    if shuffle is not None and "sampler" not in requires:
        sampling = found.setdefault("sampling", "random" if shuffle else "sequential")
        if shuffle == (sampling in ("sequential", None)):
            raise UsageError(f"`shuffle: {shuffle}` contradicts `sampling: {sampling}`. Drop one.")
    seeds = parsers.boolean("reproducible", document.get("reproducible", False))
    baseline = document.get("baseline")
    return Config(
        **found, requires=requires, machine=machine, reproducible=seeds, baseline=baseline
    )


def _same(saved: Any, here: str | float) -> bool:
    try:
        return str(saved).casefold() == str(here).casefold() or float(saved) == float(here)
    except (TypeError, ValueError):
        return False


def on_another_machine(saved: Mapping[str, Any]) -> Notice | None:
    differences = [
        f"{name} {saved[name]} there, {here} here"
        for name, here in fingerprint().items()
        if not _same(saved.get(name, here), here)
    ]
    return warning("other-machine", differences="; ".join(differences)) if differences else None


def load(path: str | os.PathLike[str]) -> Config:
    """Reads a saved config, and warns when it was tuned on another kind of machine."""
    document = read_yaml(Path(path))
    try:
        config = _parse(document)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    if notice := on_another_machine(config.machine):
        warnings.warn(notice.text, SpeedtuneWarning, stacklevel=2)
    return config
