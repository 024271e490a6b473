"""A base for objects that take the place of the user's dataset."""

import copy
from typing import Any


class StandIn:
    """Behaves as the dataset that it wraps, in `isinstance` and attribute writes too."""

    def __init__(self, dataset: Any, *options: Any) -> None:
        vars(self).update(__wrapped__=dataset, _options=options)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), (self.__wrapped__, *self._options)

    def __copy__(self) -> Any:
        return type(self)(copy.copy(self.__wrapped__), *self._options)

    def __eq__(self, other: object) -> Any:
        return self is other or self.__wrapped__ == other

    def __hash__(self) -> int:
        try:
            return hash(self.__wrapped__)
        except TypeError:
            return id(self.__wrapped__)

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __getitem__(self, index: Any) -> Any:
        return self.__wrapped__[index]

    def __add__(self, other: Any) -> Any:
        return self.__wrapped__ + other

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def innermost(dataset: Any) -> Any:
    """The user's own dataset."""
    return innermost(dataset.__wrapped__) if issubclass(type(dataset), StandIn) else dataset
