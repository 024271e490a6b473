"""Turns a dataset or a loader, and settings, into a DataLoader.

A passed loader is copied and never built again, so its class, its constructor's work and its own
attributes all carry over.
"""

import inspect
import os
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, default_convert
from torch.utils.data.sampler import BatchSampler, RandomSampler, SequentialSampler

from speedtune._compat.dataloader import (
    Loader,
    copied,
    name_of_inner_loader,
    starts_with_torchs_iterator,
)
from speedtune.errors import UsageError
from speedtune.loading import fetching
from speedtune.loading.buffers.pool import can_reuse_buffers
from speedtune.loading.sample_cache.cache import Cached, uncached
from speedtune.loading.samplers import SAMPLERS, Indices, is_plain_shuffle
from speedtune.settings import BATCHING, GROUPED, IN_LOADER, SEARCHABLE, Settings

PLAIN_ARGUMENTS = frozenset(inspect.signature(DataLoader).parameters) - {"dataset", *SEARCHABLE}
_BATCHING = {"batch_size", "shuffle", "sampler", "batch_sampler", "drop_last", "generator"}
_BATCHING_ATTRIBUTES = ("batch_size", "sampler", "batch_sampler", "drop_last")


def is_stream(loader: Loader) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def order_name(loader: Loader) -> str:
    """The attribute that a loader takes each batch's indices from."""
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


def order_of(loader: Loader) -> Any:
    """The sampler or the batch sampler, whichever names what each batch is loaded from."""
    return getattr(loader, order_name(loader))


def has_state(thing: Any) -> bool:
    """Whether it gives data, and has a position that a checkpoint can hold."""
    kind = type(thing)
    gives_data = hasattr(kind, "__iter__") and not issubclass(kind, torch.nn.Module)
    return gives_data and hasattr(kind, "state_dict")


def saves_position(loader: Loader) -> bool:
    """Whether it has the batch sampler that torchdata's StatefulDataLoader gives itself."""
    kind = type(loader.batch_sampler)
    is_stock = kind.__module__.startswith("torchdata.") and kind.__name__ == "BatchSampler"
    return is_stock and loader.batch_size is not None


def has_own_batches(loader: Loader) -> bool:
    """Whether the user's batch sampler forms the batches."""
    is_stock = type(loader.batch_sampler) is BatchSampler or saves_position(loader)
    return loader.batch_sampler is not None and (loader.batch_size is None or not is_stock)


def _batch_sampler(like: Loader, sampler: Any, size: int, drop_last: bool) -> Any:
    kind: Any = type(like.batch_sampler) if saves_position(like) else BatchSampler
    return kind(sampler, size, drop_last)


def sampling_of(loader: Loader) -> str | None:
    sampler: Any = loader.sampler
    if is_stream(loader) or has_own_batches(loader) or saves_position(loader):
        return None
    stock = type(sampler) is SequentialSampler or is_plain_shuffle(sampler)
    if not stock or len(sampler) != len(loader.dataset):  # type: ignore[arg-type]
        return None
    return "sequential" if type(sampler) is SequentialSampler else "random"


def settings_of(loader: Loader) -> Settings:
    return Settings(
        num_workers=loader.num_workers,
        prefetch_factor=loader.prefetch_factor,
        pin_memory=bool(loader.pin_memory),
        batch_size=None if has_own_batches(loader) else loader.batch_size,
        sampling=sampling_of(loader),
        persistent_workers=bool(loader.persistent_workers),
        in_order=bool(getattr(loader, "in_order", True)),
        sample_cache=uncached(loader.dataset) is not loader.dataset,
    )


def can_thread(loader: Loader) -> bool:
    return loader.batch_sampler is not None and fetching.fetches_singly(uncached(loader.dataset))


def can_cache(loader: Loader) -> bool:
    is_table = not is_stream(loader) and hasattr(loader.dataset, "__len__")
    return is_table and (loader.batch_sampler is None or can_thread(loader))


def can_index_batches(loader: Loader) -> bool:
    stacks = loader.batch_sampler is not None and loader.collate_fn is default_collate
    return stacks and fetching.holds_plain_tensors(loader.dataset)


def why_fixed(loader: Loader) -> str | None:
    """Why new settings on a copy of `loader` would have no effect."""
    if name := name_of_inner_loader(loader):
        return (
            f"{type(loader).__name__} hands its work to its attribute {name!r}, so it can't be "
            "rebuilt. Tune the plain DataLoader first, then wrap it."
        )
    if not starts_with_torchs_iterator(loader):
        return (
            f"{type(loader).__name__} loads in its own way, so it can't be rebuilt with other "
            "settings. Tune a plain DataLoader, then pass the settings to your class."
        )
    return None


def _construct(dataset: Any, arguments: Mapping[str, Any]) -> Loader:
    if not isinstance(arguments.get("generator"), torch.Generator | None):
        raise UsageError("generator must be a torch.Generator, or left out.")
    try:
        # One worker, so that DataLoader accepts a timeout and a start method.
        return DataLoader(dataset, num_workers=1, **arguments)
    except (TypeError, ValueError) as error:
        raise UsageError(f"DataLoader refuses these arguments: {error}") from None


def base_loader(source: Any, arguments: Mapping[str, Any]) -> Loader:
    """`source` as a loader with DataLoader's `arguments`, to which settings can be applied."""
    if not isinstance(source, DataLoader):
        if isinstance(source, str | bytes | type) or not (
            isinstance(source, IterableDataset) or hasattr(source, "__getitem__")
        ):
            hint = "For another library's loader, pass a function: make_loader(num_workers)."
            if isinstance(source, str | os.PathLike):
                hint = "For a folder of images, pass speedtune.ImageFolder(path, transform)."
            elif isinstance(source, type):
                hint = f"Pass an instance: {source.__name__}(...)."
            raise UsageError(f"Pass a Dataset or a DataLoader, not {type(source).__name__}. {hint}")
        stages = getattr(source, "__dict__", {}).get("pipeline")
        if isinstance(stages, list) and any(isinstance(stage, DataLoader) for stage in stages):
            raise UsageError(
                f"This {type(source).__name__} has workers of its own. Pass a function that "
                "builds it: make_loader(num_workers)."
            )
        ordered = any(arguments.get(name) is not None for name in ("sampler", "batch_sampler"))
        if not (ordered or isinstance(source, IterableDataset) or hasattr(source, "__len__")):
            raise UsageError("The dataset has no length. Give it __len__, or pass a sampler.")
        if "batch_sampler" in arguments and arguments.get("batch_size", 1) is None:
            arguments = {**arguments, "batch_size": 1}
        return copied(_construct(source, arguments), num_workers=0, prefetch_factor=None)
    if not arguments:
        return source
    merged: dict[str, Any] = {"generator": source.generator}
    keeps_batches = arguments.get("batch_sampler") is None
    if keeps_batches and has_own_batches(source):
        merged["batch_sampler"] = source.batch_sampler
    elif keeps_batches:
        merged |= {"batch_size": source.batch_size, "drop_last": source.drop_last}
        if not is_stream(source) and arguments.get("sampler") is None:
            own_order = sampling_of(source)
            anew = "shuffle" in arguments or (own_order and "generator" in arguments)
            merged |= {"shuffle": own_order == "random"} if anew else {"sampler": source.sampler}
    fresh, names = _construct(source.dataset, {**merged, **arguments}), set(arguments)
    if source.collate_fn in (default_collate, default_convert):  # It depends on batching.
        names.add("collate_fn")
    if names & _BATCHING:
        names.update(_BATCHING_ATTRIBUTES)
        if size := fresh.batch_size:
            batches = _batch_sampler(source, fresh.sampler, size, fresh.drop_last)
            fresh = copied(fresh, batch_sampler=batches)
    return copied(source, **{name: getattr(fresh, name) for name in names if hasattr(fresh, name)})


def _batching(base: Loader, settings: Settings, lengths: Indices | None) -> dict[str, Any]:
    own = settings_of(base)
    if (settings.batch_size, settings.sampling) == (own.batch_size, own.sampling):
        return {}
    sampler: Any = base.sampler
    dataset: Any = base.dataset
    if own.sampling and settings.sampling == "sequential":
        sampler = SequentialSampler(dataset)
    elif own.sampling == "sequential" and settings.sampling:
        sampler = RandomSampler(dataset, generator=base.generator)
    size, batches = settings.batch_size, None
    if size and settings.sampling in GROUPED:
        batches = SAMPLERS[settings.sampling](
            sampler, size, base.drop_last, base.generator, lengths, settings.token_budget
        )
    elif size:
        batches = _batch_sampler(base, sampler, size, base.drop_last)
    size = None if settings.sampling == "tokens" else size
    return {"sampler": sampler, "batch_sampler": batches, "batch_size": size}


def _measured_here() -> None:
    """Replaces torch's warning about more workers than cores: this count was measured."""


def reseeds_transforms(base: Loader) -> bool:
    """Workers of the user's own keep the draws that they have."""
    return not base.num_workers


def usable(values: Mapping[str, Any], loader: Loader) -> dict[str, Any]:
    """Those of some settings, or of the choices for them, that this loader can take."""
    takes = {
        "sample_cache": can_cache(loader) and can_reuse_buffers(),
        "fetch_threads": can_thread(loader),
        "batch_indexing": can_index_batches(loader),
    }
    return {name: value for name, value in values.items() if takes.get(name, True)}


def with_arguments(base: Loader, settings: Settings) -> Loader:
    """A copy of `base` with those of `settings` that DataLoader has, in its own order."""
    attributes = {name: getattr(settings, name) for name in IN_LOADER if name not in BATCHING}
    if not settings.num_workers:
        attributes |= {"timeout": 0, "multiprocessing_context": None}
    return copied(base, **attributes)


def with_fetching(base: Loader, settings: Settings) -> Loader:
    """A private copy, whose dataset is a stand-in that fetches as `settings` say."""
    attributes: dict[str, Any] = {"check_worker_number_rationality": _measured_here}
    dataset = attributes["dataset"] = uncached(base.dataset)
    if settings.sample_cache:
        attributes["dataset"] = Cached(dataset) if dataset is base.dataset else base.dataset
    elif settings.batch_indexing and can_index_batches(base):
        attributes["dataset"] = fetching.BatchIndexed(dataset)
        attributes["collate_fn"] = fetching.collate_rows
    elif settings.fetch_threads > 1:
        attributes["dataset"] = fetching.Threaded(dataset, settings.fetch_threads)
    loader = with_arguments(base, settings)
    vars(loader).update(attributes)
    return loader


def check_applies(base: Loader, settings: Settings) -> None:
    """Raises unless `settings` make sense for this loader."""
    own = settings_of(base)
    regroups = settings.sampling in GROUPED
    problem = None
    if is_stream(base) and settings.sampling:
        problem = "A stream sets its own order. Leave sampling out."
    elif has_own_batches(base) and (settings.sampling or settings.batch_size):
        problem = "A batch_sampler forms its own batches. Leave batch_size and sampling out."
    elif saves_position(base) and settings.sampling:
        problem = "A StatefulDataLoader's checkpoints need its own order. Leave sampling out."
    elif (settings.batch_size is None) != (own.batch_size is None):
        problem = "batch_size=None turns batching off, so it can't be mixed with batch sizes."
    elif regroups and settings.batch_size is None:
        problem = f"sampling={settings.sampling!r} forms batches. Give a batch_size."
    elif settings.sampling and not regroups and own.sampling is None:
        problem = f"sampling={settings.sampling!r} would replace your sampler. Leave one out."
    elif settings.fetch_threads > 1 and not can_thread(base):
        problem = (
            "fetch_threads needs batches of indices, and a dataset with no __getitems__ of its "
            "own. Leave fetch_threads out."
        )
    elif settings.sample_cache and not can_cache(base):
        problem = (
            "sample_cache needs a dataset with a length that gives one sample for each index: no "
            "stream, and no __getitems__ of its own. Leave sample_cache out."
        )
    elif settings.sample_cache and settings.fetch_threads > 1:
        problem = "sample_cache can't tell which of the fetch_threads drew a number. Leave one out."
    if problem:
        raise UsageError(problem)


def why_not_reproducible(base: Loader, settings: Settings) -> str | None:
    """What keeps seeds by position from giving the same batches with any number of workers."""
    if is_stream(base):
        return "a stream's order and draws depend on its number of workers"
    if settings.fetch_threads > 1:
        return "fetch_threads draw from the same generators at the same time"
    if settings.num_workers > 1 and not settings.in_order:
        return "with in_order=False, batches arrive in an order that varies"
    return None


def configure(base: Loader, settings: Settings, lengths: Indices | None = None) -> Loader:
    """A copy of `base` for the user, with the batches and the workers of `settings`."""
    check_applies(base, settings)
    loader = with_arguments(base, settings)
    vars(loader).update(_batching(base, settings, lengths))
    collate = loader.collate_fn
    if isinstance(collate, types.MethodType) and collate.__self__ is base:
        loader.collate_fn = types.MethodType(collate.__func__, loader)
    return loader
