"""Runs a whole study on a bench: probe, search, confirm."""

from dataclasses import dataclass, field

from speedtune.errors import Unmeasurable, WorkloadError
from speedtune.notices import size, warning
from speedtune.records.measurements import Run
from speedtune.search.confirm import confirm
from speedtune.search.model.intervals import Estimate, rate_of, speedup_of
from speedtune.search.runner import Trials
from speedtune.search.sampler import finalists, is_viable, probe_batchings, search
from speedtune.settings import Settings

_WORTH_ANOTHER_TRY = 1.25  # An unconfirmed gain below this is within the noise of a few runs.


@dataclass
class Selection:
    """`speedup` is None when the baseline won, or could not be run."""

    winner: Settings
    rate: Estimate | None = None
    baseline_rate: float | None = None
    speedup: Estimate | None = None
    estimated: bool = False
    runs: list[Run] = field(default_factory=list)  # Those behind `rate`.
    baseline_runs: list[Run] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def _raise_unprobed(trials: Trials) -> None:
    failure = next(iter(trials.failures.values()))
    if failure.fault == "batch":
        raise WorkloadError(
            "The step ran out of device memory at every batch size that it may use. "
            "Pass a smaller batch_size, or several to search."
        )
    raise Unmeasurable(f"no batch came within the budget of {trials.budget:g} s. Raise budget.")


def _unconfirmed(trials: Trials, runs: dict[Settings, list[Run]], winner: Settings) -> str | None:
    """Names a finalist that looks far faster than the winner, but lacked the runs to prove it."""
    if not runs.get(winner) or trials.spent < 0.5 or trials.bench.traits.warms_up:
        return None
    for settings, own in runs.items():
        seen = own or trials.runs_of(settings)
        gain = speedup_of(trials.pipeline, seen, runs[winner]).value if seen else 0.0
        if gain > _WORTH_ANOTHER_TRY:
            return f"left {settings.describe()} unconfirmed, which may be {gain - 1:.0%} faster"
    return None


def decide(trials: Trials) -> Selection:
    baseline = trials.space.baseline
    skipped = probe_batchings(trials)
    if not trials.probes:
        _raise_unprobed(trials)
    search(trials)
    chain = finalists(trials)
    winner, runs = confirm(trials, chain) if chain else (baseline, {})
    selection, pipeline = Selection(winner), trials.pipeline

    def short(effect: str) -> None:
        selection.warnings.append(warning("short-budget", budget=trials.budget, effect=effect))

    if not all(probe.warmed for probe in trials.probes.values()):
        short("had room for the first step only, which may have included compiling")
    if skipped:
        short("left some of the batch sizes and samplings untried")
    if effect := _unconfirmed(trials, runs, winner):
        short(effect)
        trials.unsettled = True
    own = runs.get(winner)
    if not own:
        own = trials.runs_of(winner)
        own = own or [probe.run for batching, probe in trials.probes.items() if batching == winner]
        short("left no time to confirm a winner, so the rate rests on one short run at most")
    if own:
        selection.rate, selection.estimated = rate_of(pipeline, own), own[-1].estimated
    selection.runs, selection.baseline_runs = (
        own,
        own if winner == baseline else runs.get(baseline, []),
    )
    if winner == baseline:
        selection.baseline_rate = selection.rate.value if selection.rate else None
    elif own and (old := runs.get(baseline)):
        selection.speedup = speedup_of(pipeline, own, old)
        selection.baseline_rate = rate_of(pipeline, old).value

    if baseline.batching in trials.probes and (need := trials.unmet(baseline)):
        amounts = {"need": size(need.amount), "have": size(need.free(trials.bench.limits))}
        selection.warnings.append(warning("does-not-fit", resource=need.resource, **amounts))
    selection.warnings += [
        warning("trial-failed", settings=settings.describe(), reason=failure)
        for settings, failure in trials.failures.items()
        if failure.fault != "time" and (settings != baseline or not is_viable(trials, settings))
    ]
    return selection
