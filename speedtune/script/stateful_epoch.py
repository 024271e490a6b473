"""An epoch of a StatefulDataLoader that has workers or a stream.

Its checkpoints come from torchdata's own workers, so new settings wait for the next epoch.
"""

from typing import Any

from speedtune._compat import torchdata
from speedtune._compat.dataloader import Loader, copied
from speedtune.loading.build import is_stream, with_fetching
from speedtune.loading.seeding import Seeded
from speedtune.script import worker_safety
from speedtune.script.epochs import Epoch, Iterate
from speedtune.state.state_watch import THOROUGH, StateWatch, data_of


class StatefulEpoch(Epoch):
    def restart(self, loader: Loader, iterate: Iterate) -> None:
        monitor, state = self._monitor, torchdata.state_to_resume(loader)
        own = monitor.own.num_workers
        saved = torchdata.workers_in(state) if state else monitor.settings.num_workers
        if state and is_stream(loader) and not (saved or own):
            worker_safety.note_resumed_in_place(loader)
            is_at_stake = monitor.settings != monitor.own
            monitor.keep(worker_safety.RESUMED_IN_PLACE, warn=is_at_stake, is_final=False)
        self.settings = monitor.settings
        # Where workers hold no state, the script only ever sees checkpoints for its own count.
        self._converts = not is_stream(loader) and self.settings.num_workers != own
        if is_stream(loader) and saved != self.settings.num_workers:
            self.settings = monitor.own if saved == own else self.settings.but(num_workers=saved)
            monitor.note(f"This epoch has {saved} workers, since its checkpoint has that many.")
        elif state and saved and self._converts:
            torchdata.resume_from(loader, torchdata.for_workers(state, self.settings.num_workers))
        if is_stream(loader) and (count := self.settings.num_workers) != own:
            monitor.note(
                f"This stream's checkpoints now need {count} workers. Resume under speedtune run, "
                f"or with num_workers={count} in the script."
            )
        if self.settings != monitor.own:
            loader = with_fetching(monitor.with_cache(loader), self.settings)
        if monitor.seeds:
            loader = copied(
                loader, dataset=Seeded(loader.dataset, None, torchdata.batches_before(state))
            )
        with monitor.handles.hidden(bool(self.settings.num_workers) and not own):
            self.stock = iterate(loader)
        is_added = self.settings.num_workers and not own
        self._watch = StateWatch(data_of(loader), THOROUGH) if is_added else None

    def attribute(self, name: str) -> Any:
        if name == "state_dict" and self._converts:
            count = self._monitor.own.num_workers
            return lambda: torchdata.for_workers(self.stock.state_dict(), count)
        return super().attribute(name)

    def __next__(self) -> Any:
        if self._watch and (writes := self._watch.writes()):
            self._watch = None
            self._monitor.keep(worker_safety.loop_writes(writes[0].path, late=True), warn=True)
        return next(self.stock)
