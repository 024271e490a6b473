"""The arguments of `tune`, checked and sorted into what is fixed and what is searched."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from speedtune._compat.dataloader import Loader
from speedtune.common import parsers
from speedtune.engine.epochs.start import is_run_by_torchdata
from speedtune.engine.mark import has_reseeded_transforms, is_reproducible, mark_of, unmarked
from speedtune.errors import UsageError
from speedtune.loading import build, functions, wrappers
from speedtune.loading.lengths import known_lengths
from speedtune.machine.device import Device, find_device
from speedtune.machine.environment import Environment
from speedtune.measure.step.runner import ObservedStep, Step
from speedtune.records.budget import Budget
from speedtune.settings import GROUPED, IN_PICK, SEARCHABLE, TABLE, Settings

AUTO = "auto"
_OPTIONS = (
    *("step", "restore", "device", "lengths", "epochs", "reproducible"),
    *("budget", "cache", "storage", "verbose"),
)
_FIRST_BATCH_SIZE = 32  # The baseline when a bare dataset leaves the size to speedtune.
Choices = dict[str, tuple[Any, ...] | str]


@dataclass(frozen=True, kw_only=True)
class Request:
    source: Any
    base: Loader  # For a loader function, that function.
    own: Settings  # What the user had, or DataLoader's defaults.
    baseline: Settings  # The nearest to that which the arguments allow.
    choices: Choices
    others: dict[str, Any]  # DataLoader's arguments that are never searched.
    step: Step
    restore: list[Any]
    device: Device
    lengths: Any
    environment: Environment
    budget: Budget
    cache: bool
    storage: str | None
    epochs: int
    reproducible: bool = False
    wrapper: Any = None  # What the user passed, if `source` is the loader inside it.
    # Whether the engine will hand out the tasks and even out a stream's ends, and not torchdata.
    is_corrected: bool = False

    def values(self, name: str, auto: tuple[Any, ...]) -> tuple[Any, ...]:
        """The values that were given for a setting, or else `auto`."""
        choice = self.choices[name]
        return choice if isinstance(choice, tuple) else auto

    def is_fixed(self, name: str) -> bool:
        return self.choices[name] != AUTO and len(self.choices[name]) == 1

    @property
    def had_workers(self) -> bool:
        """Whether the user wrote a loader with workers."""
        return isinstance(self.source, DataLoader) and self.base.num_workers > 0

    @property
    def reseeds_transforms(self) -> bool:
        """Workers of the user's own keep the draws that they have."""
        return not self.had_workers or has_reseeded_transforms(self.source)

    @property
    def untuned(self) -> Settings:
        """The user's own settings with the fixed values, and with none from a list to search."""
        searched = (name for name in SEARCHABLE if not self.is_fixed(name))
        own = self.baseline.but(**{name: getattr(self.own, name) for name in searched})
        needs_worker = self.baseline.persistent_workers and self.is_fixed("persistent_workers")
        if needs_worker and not own.num_workers:
            return own.but(num_workers=self.baseline.num_workers, persistent_workers=True)
        return own


def _choice(name: str, value: Any) -> tuple[Any, ...] | str:
    if isinstance(value, str) and value.strip().lower() == AUTO:
        return AUTO
    if name == "pin_memory" and value is None:
        return (False,)
    many = isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim)
    parsed = tuple(dict.fromkeys(SEARCHABLE[name](name, v) for v in (value if many else [value])))
    if not parsed:
        raise UsageError(f"{name} is an empty list. Give a value, several, or 'auto'.")
    return tuple(dict.fromkeys(p or 2 for p in parsed)) if name == "prefetch_factor" else parsed


def _step(step: Any, restore: Any) -> tuple[Step, list[Any]]:
    if callable(step) and restore is None:
        raise UsageError(
            "Tuning runs your step, so say what it changes: restore=[model, optimizer], "
            "or restore=[] for nothing."
        )
    if not callable(step) and not isinstance(step, ObservedStep | None):
        if not isinstance(step, Real):
            raise UsageError(f"step must be a function of a batch or seconds, not {step!r:.60}.")
        step = parsers.seconds("step", step)
    if isinstance(restore, list | tuple | set):
        return step, list(restore)
    return step, [] if restore is None else [restore]


def _refuse_empty(source: Any) -> None:
    dataset: Any = source.dataset if isinstance(source, DataLoader) else source
    sized = hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset | str | type)
    if sized and len(dataset) == 0:
        raise UsageError("The dataset is empty. Check its path and its filters.")


def _refuse_contradictions(
    choices: Choices, plain: Mapping[str, Any], given: Mapping[str, Any]
) -> None:
    sampling, shuffle = choices.get("sampling", ()), plain.get("shuffle")
    if shuffle and sampling == ("sequential",):
        raise UsageError("shuffle=True contradicts sampling='sequential'. Leave one out.")
    if shuffle is False and sampling and "sequential" not in sampling and sampling != (None,):
        raise UsageError("shuffle=False contradicts a sampling that shuffles. Leave one out.")
    if choices.get("num_workers") == (0,):
        for name in ("prefetch_factor", "persistent_workers", "multiprocessing_context", "timeout"):
            value = choices.get(name, (plain.get(name),))
            if value != AUTO and all(value) and {**given, **plain}.get(name) is not None:
                raise UsageError(f"{name} needs workers, but num_workers is 0. Leave one out.")


def _base(source: Any, choices: Choices, plain: dict[str, Any]) -> tuple[Loader, Settings]:
    sizes = choices.get("batch_size")
    if plain.get("batch_sampler") is not None and sizes not in (None, (None,), (1,)):
        raise UsageError("A batch_sampler forms its own batches. Leave batch_size out.")
    if isinstance(source, DataLoader):
        size = sizes[0] if isinstance(sizes, tuple) else source.batch_size
        if (size is None) != (source.batch_size is None) and not build.has_own_batches(source):
            plain["batch_size"] = size
        base = build.base_loader(unmarked(source), plain)
        own = build.settings_of(base)
        mark = mark_of(source)
        if mark is not None:  # It was tuned before, and starts from those settings.
            tuned = mark.settings_in_force(source)
            own = own.but(**{name: getattr(tuned, name) for name in IN_PICK})
        return base, own
    if plain.get("batch_sampler") is not None:
        choices.pop("batch_size", None)
    elif sizes is None:
        build.base_loader(source, plain)  # Says so first if this is no dataset at all.
        raise UsageError("A Dataset needs batch_size: a size, several to search, or 'auto'.")
    else:
        small = plain.get("drop_last") and hasattr(source, "__len__")
        first = min(_FIRST_BATCH_SIZE, len(source)) if small else _FIRST_BATCH_SIZE
        plain["batch_size"] = first if sizes == AUTO else sizes[0]
    sampling = choices.get("sampling")
    ordered = any(plain.get(name) is not None for name in ("shuffle", "sampler", "batch_sampler"))
    if sampling and sampling[0] not in ("sequential", None) and not ordered:
        plain["shuffle"] = not isinstance(source, IterableDataset)
    base = build.base_loader(source, plain)
    needs_worker = base.worker_init_fn is not None and choices.get("num_workers") != (0,)
    return base, build.settings_of(base).but(num_workers=int(needs_worker))


def _own_of_function(function: Any, choices: Choices) -> Settings:
    """The function's defaults. What it doesn't take is not searched."""
    for name in choices:
        if not functions.takes(function, name):
            raise UsageError(f"The loader function can't be given {name}. Leave it out.")
    named = functions.defaults(function)
    if not functions.takes(function, "num_workers"):
        raise UsageError(
            "A loader function takes its settings by name, as in make_loader(num_workers). "
            "Add that parameter, or pass the Dataset or DataLoader that the function returns."
        )
    own: dict[str, Any] = {"batch_size": None}
    for name, default in named.items():
        if default is not functions.NO_DEFAULT:
            own[name] = SEARCHABLE[name](name, default)
    sizes = choices.get("batch_size")
    if named.get("batch_size") is functions.NO_DEFAULT and not sizes:
        raise UsageError("The loader function needs batch_size: a size, several, or 'auto'.")
    if sizes and not own["batch_size"]:
        own["batch_size"] = _FIRST_BATCH_SIZE if sizes == AUTO else sizes[0]
    for name, row in TABLE.items():
        if row.searched_by_default and not functions.takes(function, name):
            choices[name] = _choice(name, row.default)
    return Settings(**own)


def _baseline(own: Settings, choices: Choices) -> Settings:
    """Also fills in the choices that were left out."""
    start = own.values()
    for name, choice in choices.items():
        if choice != AUTO:
            current = start[name] or 2 if name == "prefetch_factor" else start[name]
            start[name] = current if current in choice else choice[0]
    if choices.get("sampling") == AUTO and own.sampling == "sequential":
        start["sampling"] = "random"
    if start["persistent_workers"] and "num_workers" not in choices:
        start["num_workers"] = max(1, start["num_workers"])
    for name in SEARCHABLE:
        choices.setdefault(name, AUTO if TABLE[name].searched_by_default else (start[name],))
    return Settings(**start)


def _refuse_misfits(base: Loader, baseline: Settings, choices: Choices, lengths: Any) -> None:
    if lengths is not None:
        if build.is_stream(base):
            raise UsageError("lengths needs a dataset with indices, not a stream. Leave it out.")
        known_lengths(base.dataset, lengths)
    for name in ("batch_size", "sampling", "fetch_threads", "sample_cache"):
        # These two exclude each other, which matters only where neither may give way.
        alone = {each: TABLE[each].default for each in ("fetch_threads", "sample_cache")}
        for value in () if choices[name] == AUTO else choices[name]:
            build.check_applies(base, baseline.but(**alone | {name: value}))
    build.check_applies(base, baseline)
    sampler: Any = base.sampler
    if base.drop_last and hasattr(sampler, "__len__") and len(sampler) < (baseline.batch_size or 0):
        raise UsageError("drop_last leaves no batch. Use a batch_size below the dataset's size.")
    if baseline.sampling in GROUPED and not hasattr(base.sampler, "__len__"):
        raise UsageError(f"sampling={baseline.sampling!r} needs a sampler with a length.")


def parse(source: Any, arguments: Mapping[str, Any], environment: Environment) -> Request:
    """`arguments` holds those of `tune`'s arguments that were given."""
    parsers.check_names(arguments, {*build.PLAIN_ARGUMENTS, *SEARCHABLE, *_OPTIONS}, "argument")
    budget = Budget(parsers.budget(arguments.get("budget", 30)), environment.clock)
    storage, lengths = arguments.get("storage"), arguments.get("lengths")
    if storage is not None and not isinstance(storage, str | os.PathLike):
        raise UsageError("storage must be a database URL or the path of a journal file.")
    step, restore = _step(arguments.get("step"), arguments.get("restore"))
    given = {k: v for k, v in arguments.items() if k in SEARCHABLE}
    plain = {k: v for k, v in arguments.items() if k in build.PLAIN_ARGUMENTS}
    choices = {k: _choice(k, v) for k, v in given.items() if (k, v is None) != ("sampling", True)}
    _refuse_contradictions(choices, plain, given)
    wrapper = source if wrappers.is_wrapper(source) else None
    source = wrappers.inner_loader(source)
    if callable(step) and not isinstance(wrapper, DataLoader | None):  # accelerate's only moves it.
        step = wrappers.WrappedStep(step, wrapper)
    was_seeded = is_reproducible(source)
    reproducible = parsers.boolean("reproducible", arguments.get("reproducible", was_seeded))
    if functions.is_function(source):
        if reproducible:
            raise UsageError(
                "reproducible can't seed another library's loader. Leave it out, or pass the "
                "Dataset or DataLoader."
            )
        base, own = source, _own_of_function(source, choices)
        baseline = _baseline(own, choices)
    else:
        _refuse_empty(source)
        base, own = _base(source, choices, plain)
        baseline = _baseline(own, choices)
        _refuse_misfits(base, baseline, choices, lengths)
    device = environment.device(find_device(arguments.get("device"), restore))
    return Request(
        source=source,
        base=base,
        own=own,
        baseline=baseline,
        choices=choices,
        others=plain,
        step=step,
        restore=restore,
        device=device,
        lengths=lengths,
        environment=environment,
        budget=budget,
        cache=parsers.boolean("cache", arguments.get("cache", True)),
        storage=None if storage is None else os.fspath(storage),
        epochs=parsers.whole(1)("epochs", arguments.get("epochs", 10)),
        reproducible=reproducible,
        wrapper=wrapper,
        is_corrected=isinstance(base, DataLoader) and not is_run_by_torchdata(base),
    )
