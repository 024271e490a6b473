"""Reads what a function mentions from its bytecode, without running it."""

import dis
import functools
import itertools
import re
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from speedtune.common.instructions import instructions

ASKS_EXACT_TYPE = "type(...) is"  # Among the names of code that may have such a test.
_BY_ANY_NAME = frozenset(("vars", "__dict__", "asdict", "attrgetter"))
_FORMAT_FIELD = re.compile(r"\{\w*\.([\w.]+)")  # As in "{0.options.size}".format(self).


@dataclass(frozen=True, kw_only=True)
class Mentions:
    names: frozenset[str]  # With its string constants, which getattr may be given.
    identifiers: frozenset[str]  # Only those of attributes, globals and imports.
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    passes_self: bool  # Whether its first argument is used for more than its attributes.
    computes_names: bool  # Whether it may read attributes that it does not name.
    counters: tuple[str, ...]  # Attributes that it counts up, as in `self.epoch += 1`.
    counted: frozenset[str]  # What holds a number that it counts up, as `reads` in `reads[0] += 1`.


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _nested(each)


def _names_its_attribute(after_getattr: Sequence[dis.Instruction]) -> bool:
    call = list(itertools.takewhile(lambda op: "CALL" not in op.opname, after_getattr))
    is_built = any(op.opname.startswith(("FORMAT", "BUILD_STRING", "BINARY")) for op in call)
    texts = (op.argval for op in call if op.opname == "LOAD_CONST" and isinstance(op.argval, str))
    return not is_built and next(texts, "").isidentifier()


def _adds(op: dis.Instruction) -> bool:
    return op.opname.endswith("_ADD") or (op.opname == "BINARY_OP" and "+" in op.argrepr)


def _passes_self(code: types.CodeType, ops: Sequence[dis.Instruction]) -> bool:
    first_argument = code.co_varnames[:1]
    for op, following in itertools.pairwise(ops):
        if op.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
            takes_attribute = following.opname.endswith(("_ATTR", "_METHOD"))
            if op.argval in first_argument and not takes_attribute:
                return True
    return False


def _compares_identities(ops: Sequence[dis.Instruction]) -> bool:
    """Other than with a constant such as None."""
    pairs = itertools.pairwise(ops)
    return any(op.opname == "IS_OP" and before.opname != "LOAD_CONST" for before, op in pairs)


def _counters(ops: Sequence[dis.Instruction]) -> Iterator[str]:
    for addition, store in zip(ops, ops[2:], strict=False):  # The stack is turned in between.
        if store.opname == "STORE_ATTR" and _adds(addition):
            yield store.argval


def _counted(ops: Sequence[dis.Instruction]) -> Iterator[str]:
    """An augmented assignment loads its target, and copies it for the store."""
    for at, op in enumerate(ops):
        if op.opname.startswith(("COPY", "DUP_TOP")):
            loads = (each for each in ops[at - 1 : max(at - 3, 0) : -1] if type(each.argval) is str)
            target = next(loads, None)
            rest = itertools.takewhile(lambda each: "STORE" not in each.opname, ops[at:])
            if target and any(
                "+=" in each.argrepr or each.opname == "INPLACE_ADD" for each in rest
            ):
                yield target.argval


@functools.lru_cache(4096)
def mentions(code: types.CodeType) -> Mentions:
    ops = [op for each in _nested(code) for op in instructions(each)]
    names = frozenset(
        op.argval for op in ops if isinstance(op.argval, str) and "FAST" not in op.opname
    )
    fields = (field for text in names for field in _FORMAT_FIELD.findall(text))
    names |= {name for field in fields for name in field.split(".")}
    if names & {"type", "__class__"} and _compares_identities(ops):
        names |= {ASKS_EXACT_TYPE}
    getattrs = (at for at, op in enumerate(ops) if op.argval == "getattr")
    getattrs_are_plain = all(_names_its_attribute(ops[at:]) for at in getattrs)
    return Mentions(
        names=names,
        identifiers=frozenset(name for each in _nested(code) for name in each.co_names),
        globals=tuple(dict.fromkeys(op.argval for op in ops if op.opname.endswith("_GLOBAL"))),
        imports=tuple(op.argval for op in ops if op.opname == "IMPORT_NAME"),
        passes_self=_passes_self(code, ops),
        computes_names=bool(names & _BY_ANY_NAME) or not getattrs_are_plain,
        counters=tuple(_counters(ops)),
        counted=frozenset(_counted(ops)),
    )
