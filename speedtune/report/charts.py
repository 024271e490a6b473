"""The numbers behind the page's plots. Positions are percentages, so the plots fit any width."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

from speedtune.notices import size
from speedtune.report import formatting
from speedtune.report.formatting import Record


@dataclass(frozen=True)
class Group:
    """A setting, with the trials that speak for it: its confirmation runs if it had any."""

    label: str
    role: str
    trials: list[Record]

    def mean(self, name: str) -> float | None:
        values = [trial[name] for trial in self.trials if trial[name] is not None]
        return statistics.mean(values) if values else None


def role_of(settings: Record, result: Record) -> str:
    if formatting.same_settings(settings, result["config"]):
        return "winner"
    return "baseline" if formatting.same_settings(settings, result["baseline"]) else "other"


def groups(result: Record) -> list[Group]:
    timed = [trial for trial in result["trials"] if trial["samples_per_second"]]
    names = [
        n
        for n in formatting.HEADINGS
        if n == "num_workers" or len({t[n] for t in timed} - {None}) > 1
    ]
    found: dict[str, list[Record]] = {}
    for trial in sorted(timed, key=lambda trial: trial["num_workers"]):
        shown = (name for name in names if trial[name] is not None)
        label = ", ".join(
            f"{formatting.HEADINGS[name]} {formatting.cell(trial[name])}" for name in shown
        )
        found.setdefault(label, []).append(trial)
    return [
        Group(label, role_of(each[0], result), [t for t in each if t["phase"] == "confirm"] or each)
        for label, each in found.items()
    ]


def _rate_of(group: Group, result: Record) -> tuple[float, float, float]:
    if group.role == "winner" and result["samples_per_second"]:
        return result["samples_per_second"], *result["samples_per_second_interval"]
    ends = zip(*(trial["samples_per_second_interval"] for trial in group.trials), strict=True)
    low, high = map(statistics.harmonic_mean, ends)
    return statistics.harmonic_mean([t["samples_per_second"] for t in group.trials]), low, high


def throughput(result: Record) -> dict[str, Any] | None:
    """Each setting's rate with its interval. Worker counts are evenly spaced."""
    if not (settings := groups(result)):
        return None
    rates = [_rate_of(group, result) for group in settings]
    ceiling = (result["diagnosis"] or {}).get("ceiling_samples_per_second") or 0.0
    highest = max(high for _, _, high in rates)
    in_reach = 0 < ceiling < 4 * highest  # Or else it would flatten the plot.
    highest = max(highest, ceiling if in_reach else 0)
    unit = 10 ** math.floor(math.log10(highest / 4))
    step = next(unit * n for n in (1, 2, 5, 10) if highest / (unit * n) <= 5)
    top = step * math.ceil(1.04 * highest / step)
    workers = [group.trials[0]["num_workers"] for group in settings]
    counts = sorted(set(workers))
    width, points = 100 / len(counts), []
    for at, (group, count) in enumerate(zip(settings, workers, strict=True)):
        nudge = (at - workers.index(count) + 1) / (workers.count(count) + 1) - 0.5
        rate, low, high = (100 * value / top for value in rates[at])
        x = width * (counts.index(count) + 0.5 + 0.7 * nudge)
        title = f"{group.label}: {formatting.number(rates[at][0])} samples/s"
        points.append(dict(x=x, y=rate, low=low, high=high, role=group.role, title=title))  # noqa: C408
    return {
        "points": points,
        "x_ticks": [(width * (at + 0.5), count) for at, count in enumerate(counts)],
        "y_ticks": [
            (100 * n * step / top, formatting.number(n * step))
            for n in range(round(top / step) + 1)
        ],
        "ceiling": ceiling and (100 * ceiling / top if in_reach else 100),
        "ceiling_label": ceiling
        and f"ceiling {formatting.number(ceiling)}" + " (off the scale)" * (not in_reach),
    }


def _bars(
    rows: list[tuple[str, str, float, str]], top: float | None = None
) -> list[dict[str, Any]]:
    top = top or max((value for _, _, value, _ in rows), default=0) or 1
    return [
        {"label": label, "role": role, "width": 100 * value / top, "text": text}
        for label, role, value, text in rows
    ]


def breakdown(result: Record) -> list[dict[str, Any]]:
    parts = (result["diagnosis"] or {}).get("sample_seconds", {})
    return _bars([(name, "part", each, formatting.duration(each)) for name, each in parts.items()])


def memory(result: Record) -> list[dict[str, Any]]:
    means = ((group, group.mean("memory_bytes") or 0) for group in groups(result))
    return _bars([(group.label, group.role, mean, size(mean)) for group, mean in means])


def utilization(result: Record) -> list[dict[str, Any]]:
    means = ((group, group.mean("gpu_utilization_percent")) for group in groups(result))
    return _bars(
        [(g.label, g.role, mean, f"{mean:.0f}%") for g, mean in means if mean is not None], 100
    )
