"""Generated programs train the same plain and tuned. studies/run/differential.py runs more."""

import copy

import comparison
import programs
import pytest
from comparison import ENTRIES
from programs import Program

from speedtune.notices import DRAWS_DIFFER


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_a_generated_program_has_a_promised_outcome(seed, entry):
    found = comparison.compare(programs.generate(seed), entry, seed, seconds=0)
    assert found["outcome"] in ("same", "told", "kept"), found


OUTCOMES = [
    (Program("rows", "endless", "whole"), "same"),
    (Program("rows", "shuffled", "zip", workers=1), "same"),
    (Program("rows", "eager", "peek"), "same"),
    (Program("rows", "resuming", "break"), "same"),
    (Program("rows", "own generator", "break"), "same"),
    (Program("rows", "shuffled", "cycle", writes="array", when="now and then"), "same"),
    (Program("rows", "shuffled", "whole", writes="weights", when="later"), "kept"),
    (Program("rows", "torch per batch", "evaluation"), "kept"),
    (Program("torch draws", "shuffled", "rebuilt"), "told"),
    (Program("sized stream", "sequential", "whole"), "told"),
]


@pytest.mark.parametrize("entry", ["run", pytest.param("auto", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("program", "outcome"), OUTCOMES, ids=str)
def test_these_programs_get_workers_and_this_outcome(program, outcome, entry):
    found = comparison.compare(program, entry, 1, seconds=0)
    assert found["outcome"] == outcome and found["workers"] > program.workers, found


def test_a_sampler_that_the_loop_feeds_gets_its_own_settings_back():
    found = comparison.compare(Program("rows", "fed", "whole"), "run", 1, seconds=0)
    assert found["outcome"] == "kept" and "between batches" in found["said"], found


def test_the_judge_knows_a_violation():
    program = Program("torch draws", "shuffled", "whole")
    plain = programs.train(program)
    assert "no more workers" in comparison.judge(program, plain, plain, "")
    plain.workers = {3}
    redrawn, shorter, stale, repeating = (copy.deepcopy(plain) for _ in range(4))
    index, scale, draw = plain.epochs[0][0][0]
    redrawn.epochs[0][0][0] = index, scale, draw + 1
    shorter.epochs[1].pop()
    stale.epochs[0][0][0] = index, scale + 1, draw
    repeating.epochs[2] = repeating.epochs[1]
    assert comparison.judge(program, plain, redrawn, DRAWS_DIFFER) == "told"
    assert "nothing was said" in comparison.judge(program, plain, redrawn, "")
    for tuned, fault in ((shorter, "number of batches"), (stale, "stale"), (repeating, "repeat")):
        assert fault in comparison.judge(program, plain, tuned, DRAWS_DIFFER)
