"""An epoch of torchdata's StatefulDataLoader, where that has workers or a stream.

Its checkpoints come from torchdata's own workers, so torchdata's iterator runs the whole epoch,
and new settings wait for the next one.
"""

from typing import Any

from speedtune._compat import dataloader, torchdata
from speedtune._compat.dataloader import Loader
from speedtune.engine import reasons
from speedtune.engine.engine import Engine
from speedtune.engine.epochs.epoch import Epoch, MissCounter
from speedtune.engine.events import WorkersLost
from speedtune.engine.obstacles import note_resumed_in_place
from speedtune.engine.writes import DataWatch
from speedtune.loading.build import is_stream, order_of
from speedtune.notices import ORDER_DIFFERS
from speedtune.settings import Settings
from speedtune.state.random_state import RandomState


class StatefulEpoch(Epoch):
    def __init__(self, loader: Loader, engine: Engine) -> None:
        super().__init__(loader, engine)
        self._watch: DataWatch | None = None
        self._losses = MissCounter()

    def start(self) -> None:
        engine, loader = self._engine, self._loader
        own_workers = engine.baseline.num_workers
        state = torchdata.state_to_resume(loader)
        if is_stream(loader):
            self.settings = self._settings_for_stream(state)
        else:
            # torchdata's checkpoints with and without workers have nothing in common.
            self.settings = engine.settings if engine.settings.num_workers else engine.baseline
            if not torchdata.is_order_fixed(order_of(loader)):
                self.settings = self.settings.but(prefetch_factor=engine.baseline.prefetch_factor)
            if state and torchdata.workers_in(state) and self.settings.num_workers != own_workers:
                converted = torchdata.for_workers(state, self.settings.num_workers)
                torchdata.resume_from(loader, converted)
        self._start_workers(state)

    def _start_workers(self, state: torchdata.State | None) -> None:
        engine = self._engine
        adds_workers = self.settings.num_workers > 0 and engine.baseline.num_workers == 0
        self._watch = DataWatch(self._loader, thorough=True) if adds_workers else None
        seeds = self._seeds_by_position(torchdata.batches_before(state))
        with engine.handles.hidden(adds_workers):
            self.torch_iterator = self._start_torch_iterator(self.settings, seeds_by_position=seeds)

    def _settings_for_stream(self, state: torchdata.State | None) -> Settings:
        """A stream's checkpoint holds a position for each worker, so it sets their number."""
        engine = self._engine
        own = engine.baseline.num_workers
        count = torchdata.workers_in(state) if state else engine.settings.num_workers
        if state and count == own == 0:
            note_resumed_in_place(self._loader)
            reason = reasons.RESUMED_IN_PLACE
            engine.revert_to_baseline(reason, warn=engine.is_tuned, scope="this run")
        settings = engine.settings
        if count != settings.num_workers:
            settings = engine.baseline if count == own else settings.but(num_workers=count)
            engine.note(f"This epoch has {count} workers, since its checkpoint has that many.")
        if max(1, count) != max(1, own):
            engine.note(ORDER_DIFFERS)
        if count != own:
            engine.note(
                f"This stream's checkpoints now need {count} workers. Resume with speedtune, or "
                f"with num_workers={count} in the script."
            )
        return settings

    def state_dict(self) -> torchdata.State:
        """Where workers hold no state, the script only sees checkpoints for its own number."""
        state: torchdata.State = self.torch_iterator.state_dict()
        own = self._engine.baseline.num_workers
        if is_stream(self._loader) or self.settings.num_workers == own:
            return state
        return torchdata.for_workers(state, own)

    def _next_batch(self) -> Any:
        engine = self._engine
        writes = self._watch.take_writes() if self._watch else []
        if writes:
            if engine.is_tuned:
                engine.revert_to_baseline(reasons.stale_after(writes))
            self._resume_with_new_workers()
        while True:
            try:
                batch = next(self.torch_iterator)
            except WorkersLost as lost:
                engine.record_loss(lost)
                self._losses.record_miss()
                if self._losses.are_too_many:
                    raise RuntimeError(f"A DataLoader worker {lost}, for the third time.") from None
                self._resume_with_new_workers()
            else:
                self._losses.record_hit()
                if self._watch:
                    self._watch.note_loading()
                return batch

    def _resume_with_new_workers(self) -> None:
        """From a checkpoint of this moment. The script's random numbers stay as they are."""
        state = self.torch_iterator.state_dict()
        dataloader.end_workers(self.torch_iterator)
        torchdata.resume_from(self._loader, state)
        random_state = RandomState([self._loader.generator] if self._loader.generator else [])
        self._start_workers(state)
        random_state.restore()
