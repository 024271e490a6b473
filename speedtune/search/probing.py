"""Probes the ways of batching: one short run without workers each, for the model to start from."""

import math

from speedtune.records.budget import Share
from speedtune.search.runner import TrialRunner
from speedtune.search.sampler import candidates, cheapest_of_best
from speedtune.settings import Settings


def probe_batchings(runner: TrialRunner) -> list[Settings]:
    """Probes each kind of batch at one size, then the best kind's others. Returns the skipped."""
    space, budget = runner.history.space, runner.history.budget
    home, size = space.baseline.batching, space.baseline.batch_size or 1
    by_nearness = sorted(
        space.batchings, key=lambda b: abs(math.log((b.batch_size or 1) / size) - 0.01)
    )
    skipped, seconds_per_row = [], 0.0

    def probe(batching: Settings) -> None:
        nonlocal seconds_per_row
        if batching in runner.history.probes or runner.history.ruled_out(batching):
            return
        rows = batching.batch_size or 1
        share = (budget.window + seconds_per_row * rows) / budget.seconds
        is_late = budget.spent + share > Share.PROBING_ENDS
        # Without the step, nothing shows that another batching is faster, or that it fits.
        if any(is_late or each.step_left_out for each in runner.history.probes.values()):
            skipped.append(batching)
        elif not (run := runner.run("probe", batching)):
            if runner.history.failures[batching].fault == "time":
                skipped.append(batching)
        elif not seconds_per_row:
            took = max(0.0, runner.history.probes[batching].seconds - budget.window)
            pace = 1 / runner.history.pipeline.rate(run)
            seconds_per_row = min(took / rows, 3 * pace)  # A first step may also compile.

    probe(home)
    if not runner.history.probes and runner.history.failures[home].fault != "batch":
        return []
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
