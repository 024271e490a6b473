"""A base for objects that take the place of the user's dataset."""

import copy
from typing import Any

import wrapt


class StandIn(wrapt.BaseObjectProxy):  # type: ignore[type-arg]
    """Behaves as the dataset that it wraps, in `isinstance` and attribute writes too.

    `vars` gives the dataset's attributes. A stand-in's own have names that begin with `_self_`.
    """

    def __init__(self, dataset: Any, *options: Any) -> None:
        super().__init__(dataset)
        self._self_options = options

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), (self.__wrapped__, *self._self_options)

    def __copy__(self) -> Any:
        return type(self)(copy.copy(self.__wrapped__), *self._self_options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        kind, arguments = self.__reduce_ex__(4)
        return kind(*copy.deepcopy(arguments, memo))

    def __hash__(self) -> int:
        try:
            return hash(self.__wrapped__)
        except TypeError:
            return id(self.__wrapped__)

    def __eq__(self, other: object) -> Any:
        return self is other or self.__wrapped__ == other

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def innermost(dataset: Any) -> Any:
    """The user's own dataset."""
    return innermost(dataset.__wrapped__) if issubclass(type(dataset), StandIn) else dataset
