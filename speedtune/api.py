"""`tune` and `auto`."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import torch

from speedtune.isolation.unforked.bootstrap import refuse_while_bootstrapping
from speedtune.machine.environment import ENVIRONMENT
from speedtune.tuning.request import parse
from speedtune.tuning.result import Result, announce
from speedtune.tuning.session import Session

T = TypeVar("T")
Searchable: TypeAlias = T | Sequence[T] | Literal["auto"]


class _LeftOut:
    def __repr__(self) -> str:
        return "<left out>"


_LEFT_OUT: Any = _LeftOut()


def tune(
    dataset: Any,
    batch_size: Searchable[int] | None = _LEFT_OUT,
    *,
    num_workers: Searchable[int] = _LEFT_OUT,
    prefetch_factor: Searchable[int] | None = _LEFT_OUT,
    pin_memory: Searchable[bool] = _LEFT_OUT,
    sampling: Searchable[str] | None = _LEFT_OUT,
    persistent_workers: Searchable[bool] = _LEFT_OUT,
    in_order: Searchable[bool] = _LEFT_OUT,
    fetch_threads: Searchable[int] = _LEFT_OUT,
    reuse_buffers: Searchable[bool] = _LEFT_OUT,
    sample_cache: Searchable[bool] = _LEFT_OUT,
    fuse_transforms: Searchable[bool] = _LEFT_OUT,
    step: Callable[[Any], object] | float | None = None,
    restore: Sequence[Any] | None = None,
    device: torch.device | str | int | None = None,
    lengths: Any = None,
    epochs: int = 10,
    reproducible: bool = _LEFT_OUT,
    budget: float = 30,
    cache: bool = True,
    storage: str | os.PathLike[str] | None = None,
    verbose: bool = True,
    **loader_arguments: Any,
) -> Result:
    """Finds the fastest loader settings for a Dataset or a DataLoader on this machine.

    A wrapper around one DataLoader comes back as a copy around the tuned one.
    For another library's loader, `dataset` is a function that builds it from settings, such as
    `make_loader(num_workers)`. In a process group, every rank has to make this call.

    For each argument from `batch_size` up to `step`, a value is fixed, a list is searched,
    and "auto" leaves the range to speedtune. Left out, `num_workers`, `prefetch_factor`,
    `pin_memory`, `reuse_buffers` and `fuse_transforms` are searched, and the others stay as they
    are.

    Args:
        step: runs one training step on a batch; or a step's duration in seconds.
        restore: what a callable step changes, such as `[model, optimizer]`. It is put back.
        device: where batches go. By default the current accelerator, else the CPU.
        lengths: each sample's length, or a function of a sample that gives it.
        epochs: how many are planned. It weighs filling the `sample_cache` against later gains.
        reproducible: makes the data's random draws the same with any settings. Off if left out.
        budget: the most seconds that tuning may take.
        cache: whether to reuse and keep this machine's result.
        storage: an Optuna database URL, or the path of a journal file, to keep the study in.
        verbose: prints progress and a summary to stderr. Without it, warnings go to `warnings`.
        loader_arguments: DataLoader's other arguments, such as `shuffle` and `collate_fn`.
    """
    given = {name: value for name, value in dict(locals()).items() if value is not _LEFT_OUT}
    del given["dataset"], given["loader_arguments"]
    refuse_while_bootstrapping()
    result, _ = Session(parse(dataset, loader_arguments | given, ENVIRONMENT.get()), verbose).run()
    announce(result, verbose)
    return result


def auto(dataset: Any, batch_size: Any = _LEFT_OUT, **arguments: Any) -> Any:
    """`tune(...).loader()`: a DataLoader with the fastest settings. It takes `tune`'s arguments."""
    return tune(dataset, batch_size, **arguments).loader()
