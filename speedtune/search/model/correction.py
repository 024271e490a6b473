"""The pipeline model, corrected by what was measured: a rate for every setting worth a thought."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from speedtune.search.model.pipeline import Pipeline
from speedtune.settings import TABLE, Settings

_LEAST_DOUBT = 0.03
_WORSE_LOADING = 1.08


@dataclass(frozen=True)
class Outlook:
    expected: float
    hopeful: float  # As fast as the setting might yet turn out to be.


def _place(settings: Settings) -> list[float]:
    """Coordinates in which a distance of 1 is about as far as one measurement carries."""
    place = []
    for name, row in TABLE.items():
        value = getattr(settings, name)
        if any(isinstance(each, str) for each in row.auto):
            place += [row.distance * (value == each) for each in row.auto]
        elif name == "native_threads":  # No limit is unlike any.
            place.append(row.distance * bool(value))
        else:
            place.append(row.distance * (value if type(value) is bool else math.log2(value or 1)))
    return place if settings.num_workers else [-4.0, *place[1:]]  # No workers is unlike one.


def _likeness(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    distance = ((one[:, None] - other[None]) ** 2).sum(axis=2)
    same_side = (one[:, None, 0] < 0) == (other[None, :, 0] < 0)  # Both with workers, or neither.
    return np.asarray(0.7 * np.exp(-distance / 2) + 0.3 * same_side)


class Forecast:
    """A Gaussian process over the model's errors. The worse the model did, the more it doubts."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        runs = pipeline.runs
        self._rates: dict[Settings, float] = {}
        measured = np.array([pipeline.rate(run) for run in runs])
        errors = np.log(measured / [self._modelled(run.settings) for run in runs])
        # How far runs fell short of a machine on which nothing congests.
        tried = [run.settings for run in runs]
        shortfalls = [math.log(self._smooth(each, math.inf) / self._smooth(each)) for each in tried]
        self.doubt = max(_LEAST_DOUBT, *np.abs(errors), *np.divide(shortfalls, 2), 0.0)
        self._best_error = max([0.0, *errors])
        self._places = np.reshape([*map(_place, tried)], (-1, len(_place(Settings()))))
        noise = np.diag([(pipeline.noise(run) / self.doubt) ** 2 for run in runs])
        self._inverse = np.linalg.inv(_likeness(self._places, self._places) + noise)
        self._weights = self._inverse @ errors

    def _modelled(self, settings: Settings) -> float:
        if settings not in self._rates:
            self._rates[settings] = self.pipeline.rate(self.pipeline.predict_run(settings))
        return self._rates[settings]

    def _smooth(self, settings: Settings, congests_at: float = 2) -> float:
        return self.pipeline.rate(self.pipeline.predict_run(settings, congests_at), stalls=False)

    def _ideal(self, settings: Settings) -> float:
        """If nothing stalls, and only as many readers congest as have been seen to."""
        return self._smooth(settings, self.pipeline.congested_at)

    def _correction(self, settings: Settings) -> tuple[float, float]:
        """The factor to apply to the model, and the doubt that is left."""
        likeness = _likeness(np.array([_place(settings)]), self._places)[0]
        known = float(likeness @ self._inverse @ likeness)
        return math.exp(likeness @ self._weights), self.doubt * math.sqrt(max(0.0, 1 - known))

    def expected(self, settings: Settings) -> float:
        return self._modelled(settings) * self._correction(settings)[0]

    def resilience(self, settings: Settings) -> float:
        """The share of its rate that is left if loading is a little worse than the trials found."""
        pipeline = self.pipeline
        seen = len(self.pipeline.tail(settings).seconds)
        run = pipeline.predict_run(settings)
        run = replace(run, fetch_seconds=run.fetch_seconds * _WORSE_LOADING)
        return pipeline.rate(run, True, 1.5 + 1 / math.sqrt(seen + 1)) / self._modelled(settings)

    def outlook(self, settings: Settings) -> Outlook:
        expected = self.expected(settings)
        doubt = self._correction(settings)[1]
        limit = self._ideal(settings) * math.exp(self._best_error)
        return Outlook(expected, max(expected, min(expected * math.exp(1.5 * doubt), limit)))

    def outlooks(
        self, ladders: Iterable[list[Settings]], worth: Callable[[Settings], float]
    ) -> dict[Settings, Outlook]:
        """Skips the settings that can't be near the best, and queues deeper than is of any use."""
        ranked = [(self._ideal(each[0]) * worth(each[0]), each) for each in ladders if each]
        ranked.sort(key=lambda pair: -pair[0])
        found = {}
        best = 0.0
        enough = dict[Settings, int]()
        for ideal, ladder in ranked:
            if ideal * math.exp(self._best_error) < 0.97 * best:
                break
            # Far more workers than the best count of an ideal machine can only win by luck.
            if workers := ladder[0].num_workers:
                kind = ladder[0].but(num_workers=1, prefetch_factor=2)
                has_tail = len(self.pipeline.tail(kind).seconds) > 1
                if workers > enough.setdefault(kind, workers) * (4 if has_tail else 1.5) + 1:
                    continue
            smooth = self._smooth(ladder[0])
            factor, doubt = self._correction(ladder[0])
            if smooth * worth(ladder[0]) * factor * math.exp(1.5 * doubt) < 0.97 * best:
                continue
            for settings in ladder[1:] if ladder[1:] and ladder[0].prefetch_factor == 1 else ladder:
                found[settings] = self.outlook(settings)
                best = max(best, found[settings].expected * worth(settings))
                if self._modelled(settings) > 0.993 * smooth:
                    break
        return found
