"""No two lines of a summary contradict each other, on any simulated machine."""

import re

import pytest
import torch
from simulated_search import random_world
from simulation import ROWS, simulate
from simulator import SimulatedBench

from speedtune.report import formatting
from speedtune.report.terms import TERMS


@pytest.mark.parametrize("seed", range(16))
def test_the_lines_of_a_summary_agree(seed):
    budget, bench = (8, 30)[seed % 2], SimulatedBench(random_world(1000 + seed), seed)
    sizes = {"batch_size": [32, 64, 128], "sampling": "auto", "shuffle": True}
    result = simulate(ROWS, bench, step=0.01, budget=budget, cache=False, **sizes)
    found, said = result.diagnosis, " ".join(result.warnings)
    rate, (low, high) = result.samples_per_second, result.samples_per_second_interval
    ceiling = found.ceiling_samples_per_second * (1 + 1e-9)
    assert result.seconds <= budget and low <= rate <= high <= ceiling
    assert all(predicted <= ceiling for _, predicted in found.predicted_rates)
    assert all(rate * (1 + tip.gain) <= ceiling for tip in found.advice)

    assert (result.speedup == 1) == (result.config.values() == result.baseline.values())
    if result.speedup != 1:
        old, (least, most) = result.baseline_samples_per_second, result.speedup_interval
        assert result.speedup == pytest.approx(rate / old) and least > 1 and most * old <= ceiling
    assert (found.verdict == "step") <= (found.share_of_ceiling >= 0.85)
    assert (found.verdict == "stragglers") <= ("rare slow samples" in found.sample_seconds)
    assert (found.verdict == "startup") <= (result.config.num_workers > 0)

    if "sampling was not searched" in " ".join(result.notes):
        assert not re.search(r"no room to try [^.]*sampling", said)
    for size in re.findall(r"\d+", "".join(re.findall(r"to try batch_size=([\d or]+)", said))):
        assert not any(t.batch_size == int(size) and not t.failure for t in result.trials)
    for count in re.findall(r"left num_workers=(\d+) untried", said):
        assert not any(t.num_workers == int(count) and not t.failure for t in result.trials)
    if "Raise budget" in said:  # Then what it names can't have fitted into the time unspent.
        needs = [int(n) for n in re.findall(r"needs about (\d+) s", said)]
        assert budget - result.seconds < max([*needs, 3.5 * max(t.seconds for t in result.trials)])

    lines = [*formatting.headline(result), *formatting.diagnosis_lines(result)]
    assert {label for label, _ in lines} <= TERMS.keys()


def test_the_page_names_the_model_and_draws_the_curve():
    def fit(batch):
        pass

    result = simulate(step=fit, restore=[torch.nn.Linear(1, 1)])
    page, counts = result._repr_html_(), dict(result.diagnosis.predicted_rates)
    assert "with fit (Linear)</h1>" in page and "<dt>prefetch</dt>" in page and ">0 B<" not in page
    assert (
        page.count('class="curve"') == len(counts) - 1 and max(counts) > result.config.num_workers
    )
    assert counts[result.config.num_workers] == pytest.approx(result.samples_per_second, rel=0.05)
