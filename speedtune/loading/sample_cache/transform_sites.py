"""Finds the transforms that a dataset holds, and watches their calls."""

import copy
import functools
import itertools
from collections.abc import Mapping
from typing import Any

import wrapt

from speedtune.common.instructions import instructions
from speedtune.state.digests import own_code
from speedtune.state.held import is_dataset


def transforms_of(datasets: Mapping[str, Any]) -> dict[str, tuple[Any, str]]:
    """The table and name of each attribute that can be called, by its path."""
    tables = {path: getattr(dataset, "__dict__", {}) for path, dataset in datasets.items()}
    return {
        f"{path}.{name}": (table, name)
        for path, table in tables.items()
        for name, value in table.items()
        if callable(value) and not isinstance(value, type) and not is_dataset(value)
    }


@functools.cache
def compares_identities(kind: Any) -> bool:
    """Whether its methods use `type()` or `a is b`, which see a stand-in and don't touch it."""
    methods = (code for code in own_code(kind) if code.co_name not in ("__init__", "__repr__"))
    pairs = (pair for code in methods for pair in itertools.pairwise(instructions(code)))
    return any(
        (step.opname == "IS_OP" and before.opname != "LOAD_CONST")
        or (step.opname, step.argval) == ("LOAD_GLOBAL", "type")
        for before, step in pairs
    )


class Watched(wrapt.CallableObjectProxy):  # type: ignore[type-arg, unused-ignore]
    def __init__(self, transform: Any, call: Any) -> None:
        super().__init__(transform)
        self._self_call = call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._self_call(args, kwargs)

    def __copy__(self) -> Any:
        return copy.copy(self.__wrapped__)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy, (self.__wrapped__,)
