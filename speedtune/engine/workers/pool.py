"""Worker processes that load whichever batches they are handed."""

import itertools
import pickle
from collections.abc import Callable
from typing import Any

import torch

from speedtune._compat import dataloader, workers
from speedtune._compat.dataloader import Loader
from speedtune.engine.workers.context import start_iterator
from speedtune.engine.workers.report import Report
from speedtune.engine.workers.supervisor import Patience
from speedtune.engine.workers.worker import Task, WorkerSetup
from speedtune.loading.build import order_name

StartIterator = Callable[[Loader, WorkerSetup, Patience | None], Any]


class UnsendableBatch(pickle.PicklingError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"A worker can't send its batch: {cause}")
        self.cause = cause


def open_answer(answer: Any) -> tuple[Any, Report]:
    """A worker's batch and its report. Raises what loading or sending that batch raised."""
    workers.raise_if_error(answer)
    batch, report = answer
    if report.unsendable:
        raise UnsendableBatch(report.unsendable)
    for thing, attributes in report.left_out:
        vars(thing).update(attributes)
    return batch, report


def used_dead_end(answer: Any) -> bool:
    return type(answer) is list and answer[1].used_dead_end


def without_order(loader: Loader) -> Loader:
    """A copy whose iterator has an empty sampler, and is there only to own the processes."""
    return dataloader.without_subclass(
        loader,
        persistent_workers=False,
        generator=torch.Generator(),  # Starting must draw none of the script's random numbers.
        **{order_name(loader): ()},
    )


class WorkerPool:
    """torch starts the processes, pins their batches and ends them. This only hands out the tasks.

    Each task has an id, and its answer is filed under that id. So an answer that comes early, late
    or never can't be taken for another's.
    """

    def __init__(
        self,
        loader: Loader,
        setup: WorkerSetup,
        patience: Patience | None = None,
        start: StartIterator = start_iterator,
    ) -> None:
        """`loader` has the number of workers, and `setup` has to ask for reports."""
        self.worker_host = start(without_order(loader), setup, patience)
        self._worker_count = loader.num_workers
        self._task_ids = itertools.count()
        self._unanswered: set[int] = set()
        self._cancelled: set[int] = set()  # Those of the unanswered that nobody waits for.
        self._answers: dict[int, Any] = {}

    @property
    def tasks_held(self) -> int:
        """Those whose batches take up memory, or soon will."""
        return len(self._unanswered) + len(self._answers)

    @property
    def is_busy(self) -> bool:
        return bool(self._unanswered)

    def submit(self, task: Task) -> int:
        """Gives the task's id. Workers take turns, as in torch, so they draw what torch's would."""
        task_id = next(self._task_ids)
        workers.send_task(self.worker_host, task_id % self._worker_count, task_id, task)
        self._unanswered.add(task_id)
        return task_id

    def cancel(self, task_id: int) -> None:
        """Its worker may still load it, and the answer is then dropped."""
        if task_id in self._unanswered:
            self._cancelled.add(task_id)
        else:
            del self._answers[task_id]

    def receive(self) -> None:
        """Waits for one answer. Raises at the loader's timeout or if a worker is lost, and all
        tasks are then as they were."""
        task_id, answer = workers.receive_answer(self.worker_host)
        self._unanswered.remove(task_id)
        if task_id in self._cancelled:
            self._cancelled.remove(task_id)
        else:
            self._answers[task_id] = answer

    def wait_until_idle(self) -> None:
        while self._unanswered:
            self.receive()

    def is_answered(self, task_id: int) -> bool:
        return task_id in self._answers

    def take(self, task_id: int) -> Any:
        """The answer to a task that `is_answered`, for `open_answer`."""
        return self._answers.pop(task_id)

    def close(self) -> None:
        self._answers.clear()
        workers.stop_workers(self.worker_host)
