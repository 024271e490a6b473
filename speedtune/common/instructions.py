"""A function's bytecode, in a form that differs less between versions of Python."""

import dis
import re
from types import CodeType

# From 3.13 on, two neighbours on one line that each load or store a local variable become one.
_FUSED = re.compile(r"((?:LOAD|STORE)_FAST\w*?)_((?:LOAD|STORE)_FAST\w*)")


def _parts(instruction: dis.Instruction) -> list[dis.Instruction]:
    fused = _FUSED.fullmatch(instruction.opname)
    if not fused:
        return [instruction]
    return [
        instruction._replace(opname=opname, argval=variable, argrepr=variable)
        for opname, variable in zip(fused.groups(), instruction.argval, strict=True)
    ]


def instructions(code: CodeType) -> list[dis.Instruction]:
    """Each does one thing, so that its neighbours tell what a value is used for.

    `STORE_FAST_LOAD_FAST (x, self)` becomes `STORE_FAST x` and `LOAD_FAST self`. Go by `opname`,
    `argval` and `argrepr`, since the other fields of such a part are those of the whole.
    """
    whole = (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    return [part for each in whole for part in _parts(each)]
