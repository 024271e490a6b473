"""Starts the kind of epoch that imitates a loader's baseline."""

import weakref
from typing import Any

from speedtune._compat import torchdata
from speedtune._compat.dataloader import Loader
from speedtune.engine import reasons
from speedtune.engine.engine import Engine
from speedtune.engine.epochs.epoch import Epoch
from speedtune.engine.epochs.in_place import InPlaceEpoch
from speedtune.engine.epochs.read_ahead import ReadAheadEpoch
from speedtune.engine.epochs.stateful import StatefulEpoch
from speedtune.engine.epochs.stream import StreamEpoch
from speedtune.isolation.signals import is_from_signal_handler
from speedtune.loading.build import is_stream
from speedtune.state.random_state import RandomState


def is_run_by_torchdata(loader: Loader) -> bool:
    """Whether its checkpoints have to come from torchdata's iterator. It has the baseline's
    settings. If so, its sampler is read as far ahead as the tuned settings say."""
    return torchdata.is_stateful(loader) and (loader.num_workers > 0 or is_stream(loader))


def _kind_of_epoch(loader: Loader) -> type[Epoch]:
    if is_run_by_torchdata(loader):
        return StatefulEpoch
    if is_stream(loader):
        return StreamEpoch
    return ReadAheadEpoch if loader.num_workers else InPlaceEpoch


def start_epoch(loader: Loader, engine: Engine, running: Any = None, **as_written: Any) -> Epoch:
    """Does what `iter(loader)` would, with the engine's settings.

    Args:
        loader: its subclass plays no part. Kept workers end with this very object.
        running: an iterator that torch has already begun on it, to go on with.
        as_written: the baseline's values, for any attributes of the loader that are not those.
    """
    private = torchdata.private_copy(loader, **as_written)
    if torchdata.is_stateful(loader):
        torchdata.resume_from(loader, None)  # The copy has the checkpoint, which serves one epoch.
    epoch = _kind_of_epoch(private)(private, engine)
    epoch.owner = weakref.ref(loader)
    if running is not None:
        epoch.adopt(running)
        return epoch
    if not (is_stream(private) and engine.changes_workers and engine.settings.num_workers):
        epoch.start()
        return epoch
    # A stream's workers start here. Whatever keeps them from it must not end the training.
    random_state = RandomState([private.generator] if private.generator else [])
    try:
        epoch.start()
    except Exception as error:
        if is_from_signal_handler(error):
            raise
        engine.revert_to_baseline(reasons.workers_cannot_run(error))
        random_state.restore()
        epoch.start()
    return epoch
