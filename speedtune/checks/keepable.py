"""Tells beforehand whether forked workers stand a chance of being kept between epochs."""

from collections.abc import Sequence
from typing import Any

from speedtune._compat.dataloader import Loader
from speedtune.engine.keeping.crew import LEAST_COMPARING_SECONDS
from speedtune.isolation.read_samples import read_one
from speedtune.state.fingerprint.surroundings import Surroundings
from speedtune.state.fingerprint.whole_hasher import Incomparable, WholeHasher
from speedtune.state.rewind import Rewind
from speedtune.state.watch.state_watch import data_of


def data_fingerprint(loader: Loader, start_seconds: float) -> bytes | None:
    """None if the data can't be compared in the time that starting workers takes."""
    hasher, data = WholeHasher(max(LEAST_COMPARING_SECONDS, start_seconds)), data_of(loader)
    try:
        hasher.add([data, Surroundings(data).values()])
    except Incomparable:
        return None
    return hasher.hash.digest()


def fingerprint_after_reading(
    loader: Loader, keys: Sequence[Any], start_seconds: float
) -> bytes | None:
    """For a new fork. It equals the `data_fingerprint` unless reading changes more of the data
    than a kept worker takes back."""
    rewind = Rewind(data_of(loader))
    for key in keys:
        read_one(loader, key)
    rewind.apply()
    return data_fingerprint(loader, start_seconds)
