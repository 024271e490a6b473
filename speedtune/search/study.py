"""The Optuna study of one run, with every trial in it."""

import math
import platform
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, IntDistribution
from optuna.trial import TrialState

from speedtune.common.identity import hashed
from speedtune.records.results import Trial
from speedtune.search.sampler import PipelineSampler
from speedtune.search.space import Space
from speedtune.search.storage import Storage
from speedtune.settings import TABLE, Settings

_MAY_BE_NONE = ("sampling", "native_threads")  # For these, that is a value like any other.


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


def _distribution(space: Space, name: str) -> IntDistribution | CategoricalDistribution:
    """It also covers the baseline and the probes, which may lie outside the space."""
    known = (getattr(each, name) for each in (space.baseline, *space.batchings))
    options = list(dict.fromkeys([*space[name], *known]))
    numbers = [option for option in options if type(option) is int]
    if numbers and name not in _MAY_BE_NONE:
        return IntDistribution(min(numbers), max(numbers), log=min(numbers) > 0)
    return CategoricalDistribution(options)


class SearchStudy:
    """Runs in memory. Each trial is copied to the user's storage once it has ended."""

    @_quiet()
    def __init__(self, space: Space, storage: Any = None, kind: Any = None, **about: Any) -> None:
        """`kind` names the machine type and the workload, to find an earlier winner by."""
        self._space = space
        self._about = {**about, "workload": kind and hashed(kind)}
        self._distributions = {name: _distribution(space, name) for name in space.searched()}
        self.sampler = PipelineSampler(self._distributions)
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
        self._name = f"speedtune-{platform.node()}-{stamp}"
        self.storage = Storage(storage)
        self.study = self._stored = self._create(f"{self._name}-unfinished", None)
        self.earlier_winner: Settings | None = None
        self.storing_seconds = 0.0  # So far. Writing the study again at the end takes as long.
        if backend := self.storage.backend:
            with self.storage.opening():
                began = time.perf_counter()
                self._stored = self._create(self.study.study_name, backend)
                self.storing_seconds = time.perf_counter() - began
                studies = backend.get_all_studies() if kind else []
            self.earlier_winner = self._winner_among([each.user_attrs for each in studies])

    def _winner_among(self, studies: list[dict[str, Any]]) -> Settings | None:
        """The latest for this workload. It is only tried first, and has to win again."""
        own = self._about
        same_workload = [each for each in studies if each.get("workload") == own["workload"]]
        # Format version 1 named a workload by a `kind` that can't be computed any more.
        same_machine = [
            each
            for each in studies
            if each.get("kind") and each.get("machine") == own.get("machine")
        ]
        for attributes in reversed(same_machine + same_workload):
            with suppress(KeyError, TypeError):
                return Settings(**attributes["winner"])
        return None

    def _create(self, name: str, backend: optuna.storages.BaseStorage | None) -> optuna.Study:
        study = optuna.create_study(
            study_name=name, storage=backend, sampler=self.sampler, direction="maximize"
        )
        study.set_metric_names(["samples_per_second"])
        for attribute, value in self._about.items():
            study.set_user_attr(attribute, value)
        return study

    def _suggest(self, trial: optuna.Trial) -> Settings:
        """A number that would have no meaning, as prefetch without workers, is not asked for."""
        values = {name: self._space[name][0] for name in TABLE}
        for name, each in self._distributions.items():
            if not isinstance(each, IntDistribution):
                values[name] = trial.suggest_categorical(name, each.choices)
            elif getattr(Settings(**values).but(**{name: each.high}), name) is not None:
                values[name] = trial.suggest_int(name, each.low, each.high, log=each.log)
        return Settings(**values)

    @contextmanager
    def ask(self, known: Settings | None) -> Iterator[tuple[Settings, Callable[[Trial], None]]]:
        """A trial of `known`, or else of the sampler's choice: its settings, and how to end it."""
        with _quiet():
            values = known.values() if known else {}
            names = [
                n for n in self._distributions if values.get(n) is not None or n in _MAY_BE_NONE
            ]
            given = {name: values[name] for name in names if known}
            if known:
                self.study.enqueue_trial(given)
            asked = self.study.ask({name: self._distributions[name] for name in given})
            settings = known or self._suggest(asked)

        @_quiet()
        def tell(trial: Trial) -> None:
            for name, value in vars(trial).items():
                asked.set_user_attr(name, value)
            asked.set_constraint("failed", float(trial.failure is not None))
            state = TrialState.PRUNED if trial.failure else TrialState.COMPLETE
            self.study.tell(asked, trial.samples_per_second, state)

        try:
            yield settings, tell
        except BaseException:
            with _quiet():
                self.study.tell(asked, state=TrialState.FAIL, skip_if_finished=True)
            raise
        finally:
            self._store_last()

    @_quiet()
    def _store_last(self) -> None:
        if self.storage.backend:
            began = time.perf_counter()
            with self.storage.writing():
                self._stored.add_trial(self.study.get_trials(deepcopy=False)[-1])
            self.storing_seconds += time.perf_counter() - began

    @_quiet()
    def finish(self, winner: Settings, trials: Sequence[Trial], confirmed: bool) -> optuna.Study:
        """Replaces the study with one whose best trial is a run of the winner.

        Optuna and its dashboard take the highest value for the best, and never change a finished
        trial. So the study is written again, and other settings' higher runs count as pruned.
        """
        own = [trial for trial in trials if trial.values() == winner.values()]
        top = max((trial.samples_per_second or 0 for trial in own), default=0) or math.inf
        self._about |= {"winner": winner.values()} if confirmed else {}
        marked = self.study.trials
        for stored, trial in zip(marked, trials, strict=True):
            stored.user_attrs = {**vars(trial), "winner": trial in own}
            stored.value = trial.samples_per_second
            if (trial.samples_per_second or 0) > top:
                stored.state = TrialState.PRUNED
        for backend in dict.fromkeys([None, self.storage.backend]):
            with self.storage.writing():
                final = self._create(self._name, backend)
                final.add_trials(marked)
                self.study = final
                if backend:
                    optuna.delete_study(study_name=self._stored.study_name, storage=backend)
        return self.study
