"""Runs the safety checks on a running script's loader."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from speedtune._compat.dataloader import Loader, without_subclass
from speedtune.engine.epochs.start import is_run_by_torchdata
from speedtune.loading.build import is_stream, order_name
from speedtune.script.monitor import LoaderMonitor
from speedtune.script.options import Options
from speedtune.settings import Settings

if TYPE_CHECKING:
    from speedtune.tuning.precheck import Checked
    from speedtune.tuning.request import Request


@dataclass
class _First:
    """The part of a sampler's epoch that a script takes before it breaks off."""

    sampler: Any
    count: int

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.sampler, self.count)

    def __len__(self) -> int:
        return self.count


def request_for(
    loader: Loader, batches: int | None, options: Options, arguments: dict[str, Any]
) -> "Request":
    """`batches` is the length of an epoch, if the script cuts them short."""
    from speedtune.tuning.request import parse

    cut: dict[str, Any] = {} if is_stream(loader) else {"in_order": True}  # As it will be loaded.
    if batches and not is_stream(loader):
        cut[order_name(loader)] = _First(getattr(loader, order_name(loader)), batches)
    names = ("cache", "storage", "epochs", "reproducible")
    arguments = {name: getattr(options, name) for name in names} | arguments
    request = parse(without_subclass(loader, **cut), arguments, options.environment)
    return replace(request, is_corrected=not is_run_by_torchdata(loader))


def check(loader: Loader, monitor: LoaderMonitor, wanted: Settings, seconds: float) -> "Checked":
    """It usually takes far less than `seconds`."""
    from speedtune.measure.step.runner import ObservedStep
    from speedtune.tuning.precheck import precheck

    # A stream repeats its draws for as long as its pick stays.
    options = replace(monitor.options, reproducible=monitor.engine.reproducible)
    given = {"step": ObservedStep(0.0, 0.0), "budget": seconds, "device": monitor.device.place}
    with monitor.engine.handles.hidden():
        return precheck(request_for(loader, None, options, given), wanted)
