"""Reads what a function mentions from its bytecode, without running it."""

import dis
import functools
import itertools
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_BY_ANY_NAME = frozenset(("vars", "__dict__", "asdict", "attrgetter"))


@dataclass(frozen=True)
class Mentions:
    names: frozenset[str]
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    passes_self: bool  # Whether its first argument is used for more than its attributes.
    computes_names: bool  # Whether it may read attributes that it does not name.
    counters: tuple[str, ...]  # Attributes that it counts up, as in `self.epoch += 1`.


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


@functools.lru_cache(4096)
def mentions(code: types.CodeType) -> Mentions:
    ops = [op for each in _nested(code) for op in dis.get_instructions(each)]
    names = frozenset(
        op.argval for op in ops if isinstance(op.argval, str) and "FAST" not in op.opname
    )
    first = code.co_varnames[:1]
    getattrs = (at for at, op in enumerate(ops) if op.argval == "getattr")
    return Mentions(
        names,
        tuple(dict.fromkeys(op.argval for op in ops if op.opname.endswith("_GLOBAL"))),
        tuple(op.argval for op in ops if op.opname == "IMPORT_NAME"),
        any(
            op.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
            and not set(first).isdisjoint(op.argval if type(op.argval) is tuple else [op.argval])
            and not after.opname.endswith(("_ATTR", "_METHOD"))
            for op, after in itertools.pairwise(ops)
        ),
        bool(names & _BY_ANY_NAME) or not all(_names_its_attribute(ops[at:]) for at in getattrs),
        tuple(
            op.argval
            for before, op in zip(ops, ops[2:], strict=False)
            if op.opname == "STORE_ATTR" and _adds(before)
        ),
    )
