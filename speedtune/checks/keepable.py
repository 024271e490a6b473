"""Tells beforehand whether forked workers stand a chance of being kept between epochs."""

from typing import Any

from speedtune._compat.dataloader import Loader
from speedtune.engine.keeping.crew import LEAST_COMPARING_SECONDS
from speedtune.state.fingerprint.surroundings import Surroundings
from speedtune.state.fingerprint.whole_hasher import Incomparable, WholeHasher
from speedtune.state.rewind import is_rewound
from speedtune.state.watch.state_watch import data_of


class _Hasher(WholeHasher):
    """It leaves out what a kept worker takes back by itself."""

    def parts(self, value: Any) -> Any:
        return type(value) if is_rewound(value) else super().parts(value)


def data_fingerprint(loader: Loader, start_seconds: float) -> bytes | None:
    """It is the same in a fork that has read samples, unless reading changes the data. None if the
    data can't be compared in the time that starting workers takes."""
    hasher, data = _Hasher(max(LEAST_COMPARING_SECONDS, start_seconds)), data_of(loader)
    try:
        hasher.add([data, Surroundings(data).values()])
    except Incomparable:
        return None
    return hasher.hash.digest()
