"""Generated training programs are the same plain and tuned. studies/differential.py runs more."""

import copy

import comparison
import programs
import pytest
from programs import Program

from speedtune.notices import DRAWS_DIFFER


@pytest.mark.timed
@pytest.mark.parametrize("seed", range(16))
def test_a_generated_program_has_a_promised_outcome(seed):
    found = comparison.compare(programs.generate(seed), seed, plain_seconds=0)
    assert found["outcome"] in ("same", "told", "kept"), found


@pytest.mark.timed
@pytest.mark.parametrize(
    ("program", "outcome"),
    [
        (Program("run", "rows", "endless", "whole"), "same"),
        (Program("run", "rows", "shuffled", "zip", workers=1), "same"),
        (Program("run", "rows", "eager", "peek"), "same"),
        (Program("run", "rows", "resuming", "break"), "same"),
        (Program("run", "rows", "shuffled", "cycle", writes="array", when="now and then"), "same"),
        (Program("run", "rows", "shuffled", "whole", writes="weights", when="later"), "kept"),
        (Program("run", "rows", "fed", "whole"), "kept"),
        (Program("run", "rows", "torch per batch", "evaluation"), "kept"),
        (Program("run", "torch draws", "shuffled", "rebuilt"), "told"),
        (Program("run", "sized stream", "sequential", "whole"), "told"),
        (Program("auto", "rows", "shuffled", "zip"), "same"),
    ],
    ids=str,
)
def test_these_programs_get_workers_and_this_outcome(program, outcome):
    found = comparison.compare(program, 1, plain_seconds=0)
    assert found["outcome"] == outcome and found["workers"] > program.workers, found


def test_the_judge_knows_a_violation():
    program = Program("run", "torch draws", "shuffled", "whole")
    plain = programs.train(program)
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
