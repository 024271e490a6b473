"""The Optuna study of one run, with every trial in it."""

import platform
import time
import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from speedtune.common.identity import hashed
from speedtune.errors import UsageError
from speedtune.notices import redacted
from speedtune.records.results import Trial
from speedtune.search.model.correction import _place
from speedtune.search.space import Space
from speedtune.settings import Settings


@contextmanager
def _quiet() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(level)


def _distributions(space: Space) -> dict[str, BaseDistribution]:
    found: dict[str, BaseDistribution] = {}
    for name in space.searched():
        seen = [getattr(each, name) for each in (space.baseline, *space.batchings)]
        options = list(dict.fromkeys([*space[name], *seen]))
        if name in ("pin_memory", "persistent_workers"):
            options = [False, True]
        numbers = [option for option in options if type(option) is int]
        found[name] = (
            IntDistribution(min(numbers), max(numbers), log=min(numbers) > 0)
            if numbers
            else CategoricalDistribution(options)
        )
    return found


class Journal:
    """Writes only between trials, since a write to shared storage can take milliseconds."""

    def __init__(
        self,
        space: Space,
        storage: str | None = None,
        seed: int | None = None,
        about: Mapping[str, Any] | None = None,
        kind: Any = None,
    ) -> None:
        """`kind` names the machine type and the workload, to find an earlier winner by."""
        self._distributions = _distributions(space)
        self.earlier_winner: Settings | None = None
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
        name = f"speedtune-{platform.node()}-{stamp}"
        with _quiet():
            sampler = optuna.samplers.TPESampler(n_startup_trials=2, seed=seed)
            try:
                backend: Any = storage
                if storage and "://" not in storage:
                    Path(storage).parent.mkdir(parents=True, exist_ok=True)
                    backend = JournalStorage(JournalFileBackend(storage))
                backend = optuna.storages.get_storage(backend)
                self.study = optuna.create_study(
                    study_name=name, storage=backend, sampler=sampler, direction="maximize"
                )
            except Exception as error:
                cause = f"{type(error).__name__}: {error}".splitlines()[0]
                raise UsageError(
                    f"Can't open the storage {redacted(f'{storage} ({cause})')}. "
                    "Give a database URL or the path of a journal file."
                ) from None
            self.study.set_metric_names(["samples_per_second"])
            kind = kind and hashed(kind)
            for attribute, value in {**(about or {}), "kind": kind}.items():
                self.study.set_user_attr(attribute, value)
            for study in backend.get_all_studies() if kind else ():
                if study.user_attrs.get("kind") == kind:
                    with suppress(KeyError, TypeError):
                        self.earlier_winner = Settings(**study.user_attrs["winner"])

    def close(self, winner: Settings) -> None:
        self.study.set_user_attr("winner", winner.values())

    @contextmanager
    def trial(self, settings: Settings) -> Iterator[list[Trial]]:
        """Asks for a trial of `settings`, and tells it the record that is put into the list."""
        params = {
            name: value
            for name, value in settings.values().items()
            if name in self._distributions and (value is not None or name == "sampling")
        }
        outcome: list[Trial] = []
        with _quiet():
            self.study.enqueue_trial(params)
            asked = self.study.ask({name: self._distributions[name] for name in params})
        try:
            yield outcome
        finally:
            with _quiet():
                if not outcome:
                    self.study.tell(asked, state=TrialState.FAIL)
                for record in outcome:
                    for name, value in vars(record).items():
                        asked.set_user_attr(name, value)
                    asked.set_constraint("failed", float(record.failure is not None))
                    state = TrialState.PRUNED if record.failure else TrialState.COMPLETE
                    self.study.tell(asked, record.samples_per_second, state)

    def propose(self, contenders: Sequence[Settings]) -> Settings:
        """The contender nearest to what TPE would try next, so that no setting comes twice."""
        with _quiet():
            last = self.study.get_trials(deepcopy=False)[-1]
            wish = contenders[0].but(
                **{
                    name: self.study.sampler.sample_independent(
                        self.study, last, name, distribution
                    )
                    for name, distribution in self._distributions.items()
                }
            )
        return min(
            contenders, key=lambda each: np.square(np.subtract(_place(each), _place(wish))).sum()
        )
