"""Runs a study to its end, and gathers what there is to say about the winner."""

import math
import time
from dataclasses import replace
from typing import Any

from speedtune.loading.build import is_stream
from speedtune.loading.functions import is_function
from speedtune.loading.settings import Settings
from speedtune.search import advice, remarks
from speedtune.search.diagnosis import bound, diagnose, headroom
from speedtune.search.function_subject import FunctionSubject
from speedtune.search.ranks import TeamBench
from speedtune.search.request import Request
from speedtune.search.result import Diagnosis
from speedtune.search.subject import LoaderSubject
from speedtune.search.trials import Trials
from speedtune.search.verdict import Verdict, decide

Subject = LoaderSubject | FunctionSubject
_LOOK_SHARE = 0.04  # Of the time so far, for the profile.
_LONGEST_LOOK_SECONDS = 0.4


def _diagnosis(
    request: Request, subject: Subject, trials: Trials, verdict: Verdict, began: float
) -> tuple[Diagnosis, list[str]]:
    start, winner, has_step = time.perf_counter(), verdict.winner, bool(request.step)
    seconds = min(_LONGEST_LOOK_SECONDS, _LOOK_SHARE * (start - began))
    trials.sharpen(winner.batching)
    most = headroom(trials.pipeline, verdict) if has_step else math.inf
    warnings, tips = advice.from_limits(trials, winner, subject.shards, most)
    profile, more = subject.look_closer(trials, winner, seconds)
    if bound(trials.pipeline, verdict, has_step, profile) == "cpu":
        more += advice.from_cores(trials, winner, has_step)
    tips += advice.under_ceiling(more, most)
    found = diagnose(trials.pipeline, verdict, has_step, profile, tips)

    now, payback = time.perf_counter(), None
    samples, old = trials.bench.traits.epoch_samples, verdict.baseline_rate
    if verdict.speedup and verdict.rate and samples and old and verdict.rate.value > old:
        payback = (now - began) / (samples / old - samples / verdict.rate.value)
    return replace(found, payback_epochs=payback, seconds=now - start), warnings


def _by_rank(request: Request, trials: Trials, verdict: Verdict) -> list[int] | None:
    """A stream's batch count depends on its workers, so its ranks all keep the same number."""
    bench, winner = trials.bench, verdict.winner
    if not isinstance(bench, TeamBench) or not verdict.speedup or not verdict.rate:
        return None
    if is_function(request.source) or is_stream(request.base) or winner.num_workers < 2:
        return None
    if trials.seconds_for(winner) > trials.seconds_left:
        return None
    window = 1.5 * trials.window
    return bench.workers_by_rank(winner, verdict.rate.value, trials.space, window, trials.deadline)


def conclude(
    request: Request, subject: Subject, trials: Trials, began: float
) -> tuple[Settings, dict[str, Any], list[int] | None]:
    """The winner, the fields of its outcome, and each rank's workers where they differ."""
    verdict = decide(trials)
    winner, baseline = verdict.winner, trials.space.baseline
    warnings = [*subject.warnings, *verdict.warnings, *remarks.changes(request, winner)]
    notes = [*remarks.on_the_rates(request, trials, winner), *subject.notes(winner)]
    counts, diagnosis = _by_rank(request, trials, verdict), None
    if isinstance(trials.bench, TeamBench):
        notes.append(f"The rates are those of the slowest of {len(trials.bench.members)} ranks.")
        notes += [f"The ranks' worker counts differ: {counts}."] if counts else []
    if verdict.rate:
        diagnosis, limited = _diagnosis(request, subject, trials, verdict, began)
        warnings += limited
    rate, gain, kept = verdict.rate, verdict.speedup, winner == baseline
    fields = {
        "baseline": baseline,
        "samples_per_second": rate and rate.value,
        "samples_per_second_interval": rate and rate.interval,
        "baseline_samples_per_second": verdict.baseline_rate,
        "speedup": 1.0 if kept else gain and gain.value,
        "speedup_interval": (1.0, 1.0) if kept else gain and gain.interval,
        "epoch_samples": trials.bench.traits.epoch_samples,
        "estimated": verdict.estimated,
        "diagnosis": diagnosis,
        "trials": trials.records(),
        "warnings": list(dict.fromkeys(warnings)),
        "notes": notes,
        "study": trials.journal.study,
    }
    return winner, fields, counts
