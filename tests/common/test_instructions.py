"""Readers of bytecode agree on every Python, though 3.13 and later fuse some instructions."""

import dis
from collections import namedtuple
from pathlib import Path

import pytest

import speedtune
from speedtune.common.instructions import instructions
from speedtune.state.bytecode import mentions

Instruction = namedtuple("Instruction", "opname argval argrepr")


def code_of(body):
    names = {}
    exec(f"def method(self, other): {body}", names)
    return names["method"].__code__


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("LOAD_FAST", "LOAD_FAST"),
        ("STORE_FAST", "LOAD_FAST"),
        ("STORE_FAST", "STORE_FAST"),
        ("LOAD_FAST_BORROW", "LOAD_FAST_BORROW"),
    ],
)
def test_a_fused_instruction_is_split(monkeypatch, first, second):
    whole = [Instruction("LOAD_FAST_AND_CLEAR", "x", "x"), Instruction("LOAD_CONST", (1, 2), "")]
    fused = Instruction(f"{first}_{second}", ("x", "self"), "x, self")
    code = code_of("pass")
    with monkeypatch.context() as patch:
        patch.setattr(dis, "get_instructions", lambda code: [fused, *whole])
        found = instructions(code)
    assert found == [(first, "x", "x"), (second, "self", "self"), *whole]


@pytest.mark.parametrize(
    ("body", "passes_self"),
    [
        ("helper(self, other.x)", True),
        ("helper(other, self)", True),
        ("x = self; y = self; return y", True),
        ("x = 1; return self", True),
        ("x = 1; helper(self)", True),
        ("helper(other, self.x)", False),
        ("x = 1; return self.x", False),
        ("self.x = other", False),
    ],
)
def test_self_is_seen_beside_another_variable(body, passes_self):
    assert mentions(code_of(body)).passes_self == passes_self


def test_a_counter_is_seen_beside_another_variable():
    assert mentions(code_of("x = 1; other[0] += 1")).counted == {"other"}


def test_a_counter_is_seen_in_a_function_with_many_names():
    many = "; ".join(f"other.name{number}" for number in range(300))
    assert mentions(code_of(f"{many}; self.epoch += 1")).counters == ("epoch",)


def test_all_bytecode_is_read_through_one_function():
    sources = Path(speedtune.__file__).parent.rglob("*.py")
    readers = [path.name for path in sources if "get_instructions" in path.read_text()]
    assert readers == ["instructions.py"]
