"""Probes the ways of batching: one short run without workers each, for the model to start from."""

import math

from speedtune.records.budget import Share
from speedtune.search.history import History
from speedtune.search.runner import TrialRunner
from speedtune.search.sampler import candidates, cheapest_of_best
from speedtune.settings import Settings


def _seconds_to_confirm(history: History) -> float:
    """For two rounds, if the search so far has a gain to confirm."""
    baseline, found = (
        history.space.baseline,
        history.runs and candidates(history, True, history.most_workers),
    )
    best = cheapest_of_best(history, found) if found else baseline
    return (
        2 * (history.seconds_for(best) + history.seconds_for(baseline)) if best != baseline else 0.0
    )


def probe_batchings(runner: TrialRunner) -> list[Settings]:
    """Probes each other kind of batch at one size, then the best kind's other sizes.

    Returns those that there was no time for.
    """
    space, budget = runner.history.space, runner.history.budget
    home, size = runner.history.probes.get(space.baseline.batching), space.baseline.batch_size or 1
    by_nearness = sorted(
        space.batchings, key=lambda b: abs(math.log((b.batch_size or 1) / size) - 0.01)
    )
    skipped, seconds_per_row = [], 0.0
    if home:
        took, pace = max(0.0, home.seconds - budget.window), runner.history.pipeline.rate(home.run)
        seconds_per_row = min(took / size, 3 / pace)  # A first step may also compile.
    reserved = _seconds_to_confirm(runner.history)

    def probe(batching: Settings) -> None:
        if batching in runner.history.probes or runner.history.ruled_out(batching):
            return
        seconds = budget.window + seconds_per_row * (batching.batch_size or 1)
        is_late = budget.spent + seconds / budget.seconds > Share.PROBING_ENDS
        is_late = is_late or seconds + reserved > budget.left
        # Without the step, nothing shows that another batching is faster, or that it fits.
        if is_late or any(each.step_left_out for each in runner.history.probes.values()):
            skipped.append(batching)
        elif not runner.run("probe", batching):
            skipped.extend([batching] * (runner.history.failures[batching].fault == "time"))

    for kind in dict.fromkeys(batching.sampling for batching in by_nearness):
        for batching in (each for each in by_nearness if each.sampling == kind):
            probe(batching)
            if batching in runner.history.probes or batching in skipped:
                break
    if outlooks := runner.history.probes and candidates(runner.history):
        best = cheapest_of_best(runner.history, outlooks)
        for batching in by_nearness:
            if batching.sampling == best.sampling and batching not in skipped:
                probe(batching)
    return skipped
