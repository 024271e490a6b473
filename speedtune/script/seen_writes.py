"""Looks for writes that would rule workers out, while a script still reads a stream without them.

With indices, the engine finds such writes itself, and loads the batch again.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from speedtune._compat import torchdata
from speedtune._compat.dataloader import Loader
from speedtune.engine import reasons
from speedtune.engine.events import Reason
from speedtune.engine.writes import DataWatch
from speedtune.loading.build import has_state


class SeenWrites:
    """Who writes the state that the stream reads: the loop, or loading itself."""

    def __init__(self, loader: Loader) -> None:
        """Before the epoch starts, since that moves the stream's state."""
        self.reason: Reason | None = None
        self._watch = DataWatch(loader, thorough=False)
        self._has_loaded = False
        # A StatefulDataLoader collects a stream's position from its workers.
        self._has_position = torchdata.is_stateful(loader) and has_state(loader.dataset)

    @contextmanager
    def loading(self) -> Iterator[None]:
        for write in self._watch.take_writes() if self._has_loaded else ():
            self.reason = self.reason or reasons.loop_writes(write.path)
        try:
            yield
        finally:
            self._has_loaded = True
            self._watch.note_loading()
            for write in self._watch.take_writes():
                if write.users and not (write.fills or write.late or self._has_position):
                    self.reason = self.reason or reasons.loading_writes(write.path)
