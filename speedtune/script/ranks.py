"""How the ranks of a job agree about one loader."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from speedtune.common.ranks import has_peers
from speedtune.distributed.messaging import RankChannel, TuningEnded
from speedtune.errors import Unmeasurable

logger = logging.getLogger(__name__)

T = TypeVar("T")
_ENDINGS = (TuningEnded, Unmeasurable, RuntimeError)  # The last is from a store that is gone.


class Ranks:
    """They meet at the same batches. Once one has failed to come, each goes on alone, as is right
    for a loader that only one of them reads."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._channel: RankChannel | None = None
        self._has_left = False

    @property
    def are_together(self) -> bool:
        return not self._has_left and has_peers()

    def combine(self, own: Any, merge: Callable[[list[Any]], T], patience: float) -> T:
        """`merge` of what each rank brings, or of `own` alone."""
        if self.are_together:
            try:
                self._channel = self._channel or RankChannel(f"{self.name}/live", patience)
                self._channel.patience = patience
                return self._channel.combine(own, merge)
            except _ENDINGS as ending:
                logger.debug("The ranks tune alone from now on: %r", ending)
                self.leave()
        return merge([own])

    def leave(self) -> None:
        channel, self._channel = self._channel, None
        self._has_left = True
        if channel and has_peers():
            with suppress(RuntimeError):
                channel.end()


def from_each_rank(name: str, own: Any, patience: float) -> list[Any] | None:
    """For a decision that all must share. None, on every rank, if they did not all come."""
    if not has_peers():
        return [own]
    channel, values = RankChannel(name, patience), None
    with suppress(TuningEnded, Unmeasurable):
        values = channel.gather(own)
    agreed: list[Any] | None = channel.settle(values)[1]
    return agreed
