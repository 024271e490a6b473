"""Keeps a pool of workers busy with the batches that a sampler is predicted to name."""

import collections
import logging
import multiprocessing.util
import pickle
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from speedtune.engine.prediction.predictor import Prediction
from speedtune.engine.seeding import BatchSeed
from speedtune.engine.workers.pool import WorkerPool
from speedtune.engine.workers.worker import Task
from speedtune.isolation.reader_process import dumps
from speedtune.state.digests import sample_digest

logger = logging.getLogger(__name__)

DRAINED_ROUNDS = 2


def is_same_index(one: Any, other: Any) -> bool:
    if type(one) is type(other) is list and one and type(one[0]) is type(one[-1]) is int:
        with suppress(Exception):
            return bool(one == other)
    if type(one) is not type(other):
        return False
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(is_same_index, one, other))
    if isinstance(one, dict):
        return is_same_index(list(one.items()), list(other.items()))
    return getattr(one, "shape", 0) == getattr(other, "shape", 0) and sample_digest(
        one
    ) == sample_digest(other)


def _close_if_alive(reference: "weakref.ref[ExitStack]") -> None:
    stack = reference()
    if stack is not None:
        stack.close()


@dataclass
class _ComingBatch:
    index_list: Any
    task_id: int | None = None  # Once a worker has it.


class Prefetcher:
    """It never reads the real sampler, and never gives a batch that the real one did not name.

    It keeps a queue of coming batches. Those at the front are *confirmed*: the real sampler has
    named them. The rest are guesses. An epoch calls `reconcile` with what the real sampler named,
    `set_guesses` to say where guesses come from, and then `wait` and `take` for the first batch.
    """

    def __init__(self, pool: WorkerPool, depth: int) -> None:
        """`depth` is the most batches that may be loaded or held at a time."""
        self.pool = pool
        self.next_seed: BatchSeed | None = None  # For `reproducible`: that of the first batch.
        self.has_wasted_work = False  # Whether workers were handed a batch that was not used.
        self.wants_spot_check = False  # Whether the next task that is handed out is one.
        self.depth = depth
        self._left_to_drain: int | None = None
        self._coming = collections.deque[_ComingBatch]()
        self._confirmed = 0  # These two count from the front of the queue.
        self._submitted = 0
        self._guesses: Prediction | None = None
        self._open_prediction = ExitStack()  # It may be a process, which has to end with this.
        # Weakly, since the sampler may lead back to this epoch, which could then never be freed.
        end = partial(_close_if_alive, weakref.ref(self._open_prediction))
        multiprocessing.util.Finalize(self, end, exitpriority=1)

    def reconcile(self, named: Sequence[Any]) -> bool:
        """Makes the queue begin with `named`, and gives whether it did so already.

        `named` is all that the real sampler has named and that is not yet taken. From the first
        guess that is wrong or missing, it replaces all guesses, and their tasks are cancelled.
        """
        while self._confirmed < len(named):
            position = self._confirmed
            has_guess = position < len(self._coming) or self._add_guess()
            if not has_guess or not is_same_index(
                self._coming[position].index_list, named[position]
            ):
                self.drop_from(position)
                for later in range(position, len(named)):
                    # A copy, since a sampler may reuse its list before a worker has been sent it.
                    self._coming.append(_ComingBatch(pickle.loads(dumps(named[later]))))
                self._confirmed = len(named)
                return False
            self._confirmed += 1
        return True

    def set_guesses(self, guesses: Prediction) -> None:
        """`guesses` are the batches that follow the confirmed ones."""
        self._guesses = guesses
        self._open_prediction.callback(guesses.close)
        self.submit_more()

    def drop_from(self, position: int) -> None:
        """Ends the prediction, and keeps only the batches before `position` in the queue."""
        while len(self._coming) > position:
            task_id = self._coming.pop().task_id
            if task_id is not None:
                self.pool.cancel(task_id)
                self.has_wasted_work = True
        self._confirmed = min(self._confirmed, position)
        self._submitted = min(self._submitted, position)
        self._guesses = None
        self._open_prediction.close()

    def _add_guess(self) -> bool:
        if self._guesses is None:
            return False
        try:
            self._coming.append(_ComingBatch(next(self._guesses)))
        except StopIteration:
            return False
        except Exception as error:  # The real sampler will raise it too, or it was a wrong guess.
            logger.debug("the sampler's prediction ended with %r", error)
            return False
        return True

    def set_depth(self, depth: int) -> None:
        self.depth, self._left_to_drain = depth, None

    def drain(self, workers: int) -> None:
        """Asks the workers for no more. A long queue would put off their successors, so it is
        drained once each has given two batches."""
        if self._left_to_drain is None:
            self.depth, self._left_to_drain = 0, DRAINED_ROUNDS * workers

    @property
    def is_drained(self) -> bool:
        return self._submitted == 0 or self._left_to_drain == 0

    def submit_more(self) -> None:
        """Hands coming batches to the workers, for as long as there is room."""
        while self.pool.tasks_held < self.depth and self._submit_one():
            pass

    def _submit_one(self) -> bool:
        if self._submitted == len(self._coming) and not self._add_guess():
            return False
        batch = self._coming[self._submitted]
        seed = self.next_seed.later(self._submitted) if self.next_seed else None
        batch.task_id = self.pool.submit(Task(batch.index_list, seed, self.wants_spot_check))
        self.wants_spot_check = False
        self._submitted += 1
        return True

    def wait(self) -> None:
        """Until the first batch is there. If the pool raises, that batch is still the first."""
        first = self._coming[0]
        if self.depth == 0 and self._submitted == 0:  # A wrong guess has been replaced.
            self._submit_one()
        self.submit_more()
        while first.task_id is None or not self.pool.is_answered(first.task_id):
            self.pool.receive()
            self.submit_more()  # A cancelled task may have made room.

    def take(self) -> Any:
        """After `wait`: the answer for the first batch, which has to be confirmed."""
        task_id = self._coming.popleft().task_id
        assert self._confirmed and task_id is not None
        self._confirmed -= 1
        self._submitted -= 1
        if self._left_to_drain:
            self._left_to_drain -= 1
        if self.next_seed:
            self.next_seed = self.next_seed.later()
        answer = self.pool.take(task_id)
        self.submit_more()
        return answer

    def close(self) -> None:
        self.drop_from(0)
        self.pool.close()
