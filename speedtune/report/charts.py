"""The numbers behind the page's plots. Positions are percentages, so the plots fit any width."""

import itertools
import math
import statistics
from dataclasses import dataclass
from typing import Any

from speedtune.notices import size
from speedtune.records.results import Outcome, Trial
from speedtune.report import formatting
from speedtune.report.formatting import HEADINGS, cell, duration, number
from speedtune.settings import Settings


@dataclass(frozen=True)
class Group:
    """A setting, with the trials that speak for it."""

    label: str
    role: str
    trials: list[Trial]

    def mean(self, name: str) -> float | None:
        values = [value for trial in self.trials if (value := getattr(trial, name)) is not None]
        return statistics.mean(values) if values else None


def role_of(settings: Settings, result: Outcome) -> str:
    return ["other", *formatting.roles(settings, result)][-1]


def groups(result: Outcome) -> list[Group]:
    timed = {s: own for s, own in formatting.by_settings(result.trials).items() if own}
    varied = (n for n in HEADINGS if len({getattr(each, n) for each in timed} - {None}) > 1)
    names, found = dict.fromkeys(["num_workers", *varied]), []
    for settings in sorted(timed, key=lambda each: each.num_workers):
        shown = {name: value for name in names if (value := getattr(settings, name)) is not None}
        label = ", ".join(f"{HEADINGS[k]} {cell(value)}" for k, value in shown.items())
        found.append(Group(label, role_of(settings, result), timed[settings]))
    return found


def _rate_of(group: Group, result: Outcome) -> tuple[float, float, float]:
    if group.role == "winner" and result.samples_per_second and result.samples_per_second_interval:
        return result.samples_per_second, *result.samples_per_second_interval
    intervals = (trial.samples_per_second_interval or () for trial in group.trials)
    low, high = map(statistics.harmonic_mean, zip(*intervals, strict=True))
    return formatting.mean_rate(group.trials), low, high


def throughput(result: Outcome) -> dict[str, Any] | None:
    """Each setting's rate with its interval, and the predicted curve. Counts are evenly spaced."""
    if not (settings := groups(result)):
        return None
    rates = [_rate_of(group, result) for group in settings]
    ceiling = (result.diagnosis and result.diagnosis.ceiling_samples_per_second) or 0.0
    predicted = dict(result.diagnosis.predicted_rates if result.diagnosis else ())
    highest = max([*(high for _, _, high in rates), *predicted.values()])
    in_reach = 0 < ceiling < 4 * highest  # Or else it would flatten the plot.
    highest = max(highest, ceiling if in_reach else 0)
    unit = 10 ** math.floor(math.log10(highest / 4))
    step = next(unit * n for n in (1, 2, 5, 10) if highest / (unit * n) <= 5)
    top = step * math.ceil(1.04 * highest / step)
    workers = [group.trials[0].num_workers for group in settings]
    counts = sorted({*workers, *predicted})
    width, points = 100 / len(counts), []
    for at, (group, count) in enumerate(zip(settings, workers, strict=True)):
        nudge = (at - workers.index(count) + 1) / (workers.count(count) + 1) - 0.5
        rate, low, high = (100 * value / top for value in rates[at])
        x = width * (counts.index(count) + 0.5 + 0.7 * nudge)
        title = f"{group.label}: {number(rates[at][0])} samples/s"
        points.append(dict(x=x, y=rate, low=low, high=high, role=group.role, title=title))  # noqa: C408
    places = {count: width * (at + 0.5) for at, count in enumerate(counts)}
    curve = [(places[count], 100 * predicted[count] / top) for count in sorted(predicted)]
    return {
        "points": points,
        "curve": list(itertools.pairwise(curve)),
        "x_ticks": [(x, count) for count, x in places.items()][:: 1 + len(counts) // 16],
        "y_ticks": [(100 * n * step / top, number(n * step)) for n in range(round(top / step) + 1)],
        "ceiling": ceiling and (100 * ceiling / top if in_reach else 100),
        "ceiling_label": f"ceiling {number(ceiling)}" + " (off the scale)" * (not in_reach),
    }


def _bars(
    rows: list[tuple[str, str, float, str]], top: float | None = None
) -> list[dict[str, Any]]:
    top = top or max((value for _, _, value, _ in rows), default=0) or 1
    return [
        {"label": label, "role": role, "width": 100 * value / top, "text": text}
        for label, role, value, text in rows
    ]


def breakdown(result: Outcome) -> list[dict[str, Any]]:
    parts = result.diagnosis.sample_seconds if result.diagnosis else {}
    return _bars([(name, "part", each, duration(each)) for name, each in parts.items()])


def memory(result: Outcome) -> list[dict[str, Any]]:
    means = ((group, group.mean("memory_bytes") or 0) for group in groups(result))
    return _bars([(group.label, group.role, mean, size(mean)) for group, mean in means if mean])


def utilization(result: Outcome) -> list[dict[str, Any]]:
    means = ((group, group.mean("gpu_utilization_percent")) for group in groups(result))
    return _bars(
        [(g.label, g.role, mean, f"{mean:.0f}%") for g, mean in means if mean is not None], 100
    )
