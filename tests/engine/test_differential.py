"""Generated programs train the same plain and tuned. studies/run/differential.py runs more."""

import copy
import os
import signal
import time
from dataclasses import replace

import comparison
import own_session
import programs
import psutil
import pytest
from comparison import ENTRIES
from programs import Program

from speedtune.notices import DRAWS_DIFFER


def assert_promised(program, entry, seed, switches=True):
    found = comparison.compare(program, entry, seed, seconds=0, switches=switches)
    assert found["outcome"] in ("same", "told", "kept"), found


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_a_generated_program_has_a_promised_outcome(seed, entry):
    assert_promised(programs.generate(seed), entry, seed)


# With nothing else that could keep workers away, and so hide the kind.
PLAIN = {"dataset": "rows", "sampler": "shuffled", "workers": 0, "writes": None, "fault": None}
STREAM = {"sampler": "sequential", "loop": "whole"}
KINDS = [
    *({"dataset": name} for name in programs.CLEAN if name != "rows"),
    *({"dataset": name} for name in ("one connection", "records", "tagged tensors")),
    *({"dataset": name} for name in ("module's generator", "generator in C")),
    {"dataset": "held lock", "loop": "whole"},
    *({"dataset": name, "writes": "label", "when": "later"} for name in programs.LABELLED),
    *({"dataset": name, **STREAM} for name in ("inbox", "disk cache")),
    {"dataset": "stream", "writes": "attribute", "when": "later", **STREAM},
    {"dataset": "stream", "fault": "killed worker", **STREAM},
    *({"fault": name} for name in programs.FAULTS),
]


@pytest.mark.parametrize(("entry", "switches"), [("run", False), ("run", True), ("auto", False)])
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: ", ".join(kind.values()))
@pytest.mark.slow
def test_each_kind_and_fault_has_a_promised_outcome(kind, entry, switches):
    program = programs.generate(f"{kind} {entry}", fault_at=52, **PLAIN | kind)
    assert_promised(program, entry, 1, switches)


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
    found = comparison.compare(program, entry, 1, seconds=0, switches=False)
    assert found["outcome"] == outcome and found["workers"] > program.workers, found


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("dataset", ["rows", "torch draws"])
@pytest.mark.parametrize("loop", ["whole", "break"])
@pytest.mark.slow
def test_the_scripts_own_workers_can_be_switched_again_and_again(loop, dataset, persistent):
    program = Program(dataset, "shuffled", loop, workers=2, persistent=persistent)
    assert_promised(program, "run", f"{program}")


def test_a_sampler_that_the_loop_feeds_gets_its_own_settings_back():
    found = comparison.compare(Program("rows", "fed", "whole"), "run", 1, seconds=0)
    assert found["outcome"] == "kept" and "between batches" in found["said"], found


def test_the_judge_knows_a_violation():
    program = Program("torch draws", "shuffled", "whole")
    plain = programs.train(program)
    assert "no more workers" in comparison.judge(program, plain, plain, "")
    plain.workers = [3, 3, 3]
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


def test_the_judge_knows_a_trace_and_a_needless_refusal():
    program = Program("shared counter", "shuffled", "whole", fault="killed worker")
    plain = replace(programs.train(replace(program, fault=None)), workers=[3, 3, 3], saves=["9"])
    lost, other = "warning: A worker was lost.", "warning: dataset.reads changes."

    def judged(said="", **changes):
        return comparison.judge(program, plain, replace(plain, **changes), said)

    assert judged() == "same"
    assert "exactly once" in judged(saves=["9", "2"]) and "exactly once" in judged(saves=[])
    assert "files or records" in judged(remains=["eaten"])
    assert "training differs" in judged(parts=[None])
    assert "lost its workers" in judged(workers=[3, 3, 0])
    assert judged(lost, was_struck=True) == "kept"
    assert "clean program" in judged(lost) and "clean program" in judged(other, was_struck=True)


def leave_an_orphan(note):
    if not (child := os.fork()):
        if not (orphan := os.fork()):
            time.sleep(60)
        note.write_text(str(orphan))
        os._exit(0)
    os.waitpid(child, 0)


@pytest.mark.slow
def test_a_hang_a_crash_and_a_process_that_is_left_are_failures(tmp_path, monkeypatch):
    monkeypatch.setattr(own_session, "_GRACE_SECONDS", 0)
    for work, seconds, failure in (
        (lambda: time.sleep(60), 0.1, "hung"),
        (lambda: 1 / 0, 60, "raised ZeroDivisionError"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), 60, "died"),
        (lambda: leave_an_orphan(tmp_path / "orphan"), 60, "processes are left"),
    ):
        with pytest.raises(own_session.Failed, match=failure):
            own_session.call(work, seconds)
    orphan = int((tmp_path / "orphan").read_text())
    assert not psutil.pid_exists(orphan) or not own_session._is_left(psutil.Process(orphan))


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["SIGTERM", "killed worker"])
def test_a_fault_strikes_a_stock_loader_that_was_given_workers(fault):
    def with_workers(loader, step):
        loader.num_workers, loader.prefetch_factor = 2, 2
        return loader

    program = Program("rows", "shuffled", "whole", fault=fault, fault_at=5)
    assert own_session.call(lambda: programs.train(program).saves, 60) == ["5"] * ("SIG" in fault)
    with pytest.raises(own_session.Failed, match="raised"):
        own_session.call(lambda: programs.train(program, 0.001, with_workers).saves, 60)
