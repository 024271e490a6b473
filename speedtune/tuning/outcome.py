"""Runs a study to its end, and gathers what there is to say about the winner."""

import math
import time
from dataclasses import replace
from typing import Any

from speedtune.diagnosis import advice
from speedtune.diagnosis.bottleneck import bound, diagnose, headroom
from speedtune.distributed.bench import DistributedBench
from speedtune.loading.build import is_stream
from speedtune.loading.functions import is_function
from speedtune.records.results import Diagnosis
from speedtune.search.runner import Trials
from speedtune.search.select_winner import Selection, decide
from speedtune.settings import Settings
from speedtune.tuning import notes
from speedtune.tuning.function_workload import FunctionWorkload
from speedtune.tuning.loader_workload import LoaderWorkload
from speedtune.tuning.request import Request

Workload = LoaderWorkload | FunctionWorkload
_LOOK_SHARE = 0.04  # Of the time so far, for the profile.
_LONGEST_LOOK_SECONDS = 0.4


def _diagnosis(
    request: Request, workload: Workload, trials: Trials, selection: Selection, began: float
) -> tuple[Diagnosis, list[str]]:
    start, winner, has_step = time.perf_counter(), selection.winner, bool(request.step)
    seconds = min(_LONGEST_LOOK_SECONDS, _LOOK_SHARE * (start - began))
    trials.sharpen(winner.batching)
    most = headroom(trials.pipeline, selection) if has_step else math.inf
    warnings, tips = advice.from_limits(trials, winner, workload.shards, most)
    profile, more = workload.look_closer(trials, winner, seconds)
    if bound(trials.pipeline, selection, has_step, profile) == "cpu":
        more += advice.from_cores(trials, winner, has_step)
    tips += advice.under_ceiling(more, most)
    found = diagnose(trials.pipeline, selection, has_step, profile, tips)

    now, payback = time.perf_counter(), None
    samples, old = trials.bench.traits.epoch_samples, selection.baseline_rate
    if selection.speedup and selection.rate and samples and old and selection.rate.value > old:
        payback = (now - began) / (samples / old - samples / selection.rate.value)
    return replace(found, payback_epochs=payback, seconds=now - start), warnings


def _by_rank(request: Request, trials: Trials, selection: Selection) -> list[int] | None:
    """A stream's batch count depends on its workers, so its ranks all keep the same number."""
    bench, winner = trials.bench, selection.winner
    if not isinstance(bench, DistributedBench) or not selection.speedup or not selection.rate:
        return None
    if is_function(request.source) or is_stream(request.base) or winner.num_workers < 2:
        return None
    if trials.seconds_for(winner) > trials.seconds_left:
        return None
    window = 1.5 * trials.window
    return bench.workers_by_rank(
        winner, selection.rate.value, trials.space, window, trials.deadline
    )


def conclude(
    request: Request, workload: Workload, trials: Trials, began: float
) -> tuple[Settings, dict[str, Any], list[int] | None]:
    """The winner, the fields of its outcome, and each rank's workers where they differ."""
    selection = decide(trials)
    winner, baseline = selection.winner, trials.space.baseline
    warnings = [*workload.warnings, *selection.warnings, *notes.changes(request, winner)]
    said = [*notes.on_the_rates(request, trials, winner), *workload.notes(winner)]
    counts, diagnosis = _by_rank(request, trials, selection), None
    if isinstance(trials.bench, DistributedBench):
        said.append(f"The rates are those of the slowest of {len(trials.bench.members)} ranks.")
        said += [f"The ranks' worker counts differ: {counts}."] if counts else []
    if selection.rate:
        diagnosis, limited = _diagnosis(request, workload, trials, selection, began)
        warnings += limited
    rate, gain, kept = selection.rate, selection.speedup, winner == baseline
    fields = {
        "baseline": baseline,
        "samples_per_second": rate and rate.value,
        "samples_per_second_interval": rate and rate.interval,
        "baseline_samples_per_second": selection.baseline_rate,
        "speedup": 1.0 if kept else gain and gain.value,
        "speedup_interval": (1.0, 1.0) if kept else gain and gain.interval,
        "epoch_samples": trials.bench.traits.epoch_samples,
        "estimated": selection.estimated,
        "diagnosis": diagnosis,
        "trials": trials.records(),
        "warnings": list(dict.fromkeys(warnings)),
        "notes": said,
        "study": trials.journal.study,
    }
    return winner, fields, counts
