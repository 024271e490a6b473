"""Finds the transforms that a dataset holds, and watches their calls."""

import copy
import dis
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import wrapt
from torch.utils.data import Dataset

from speedtune.state.digests import own_code


def _is_dataset(thing: Any) -> bool:
    kind = type(thing)
    reads = hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and not callable(thing)
    is_own = reads and hasattr(thing, "__dict__") and not hasattr(kind, "shape")
    return issubclass(kind, Dataset) or (is_own and not issubclass(kind, Mapping))


def datasets_in(dataset: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Itself, and those that it wraps."""
    if id(dataset) in seen:
        return
    seen.add(id(dataset))
    yield path, dataset
    for name, value in list(getattr(dataset, "__dict__", {}).items()):
        if _is_dataset(value):
            yield from datasets_in(value, f"{path}.{name}", seen)
        elif type(value) in (list, tuple) and value and issubclass(type(value[0]), Dataset):
            for at, each in enumerate(value):
                yield from datasets_in(each, f"{path}.{name}[{at}]", seen)


def transforms_of(datasets: Mapping[str, Any]) -> dict[str, tuple[Any, str]]:
    """The table and name of each attribute that can be called, by its path."""
    tables = {path: getattr(dataset, "__dict__", {}) for path, dataset in datasets.items()}
    return {
        f"{path}.{name}": (table, name)
        for path, table in tables.items()
        for name, value in table.items()
        if callable(value) and not isinstance(value, type) and not _is_dataset(value)
    }


@functools.cache
def compares_identities(kind: Any) -> bool:
    """Whether its methods use `type()` or `a is b`, which see a stand-in and don't touch it."""
    methods = (code for code in own_code(kind) if code.co_name not in ("__init__", "__repr__"))
    pairs = (pair for code in methods for pair in itertools.pairwise(dis.get_instructions(code)))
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
