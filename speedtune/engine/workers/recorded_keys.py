"""Makes a worker's copy of a long list or dict tell which of its entries are read.

No rule about indices can follow every dataset from a batch's indices to the entries behind them.
A table may have any number of holders, and copying it would copy each page that its items lie on.
So it stays where it is and becomes an instance of a subclass, which adds no field.
"""

import collections
import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

RECORDABLE = (list, tuple, dict, collections.OrderedDict, collections.defaultdict)
_recorded: list[object] = []


class _PassesForBase(type):
    """So that `type(table) == list` and `type(table) in (list, tuple)` still hold."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__

    def __hash__(cls) -> int:
        return hash(cls.__base__)


def _set_class(table: object, kind: type) -> None:
    """Python refuses to assign the `__class__` of a built-in object."""
    offset = object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)  # The header ends on it.
    field = ctypes.c_void_p.from_address(id(table) + offset)
    if field.value == id(type(table)):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(kind))
        field.value = id(kind)


def record_keys(table: Any, on_read: Callable[[Any], bool]) -> None:
    """`on_read` gets each key before its entry is read or set, until it returns False."""
    base = type(table)

    def recording(stock: Callable[..., Any]) -> Callable[..., Any]:
        def method(self: Any, key: Any, *arguments: Any, **options: Any) -> Any:
            if self is table and not on_read(key):
                _set_class(table, base)
            return stock(self, key, *arguments, **options)

        return method

    def reduce(self: Any, protocol: int) -> Any:
        """Copies and pickles are plain."""
        if not issubclass(base, dict):
            return base, (list(self),)
        factory = (self.default_factory,) if base is collections.defaultdict else ()
        return base, factory, None, None, iter(self.items())

    names = {"__getitem__", "__setitem__"} & set(dir(base))
    names |= {"get", "setdefault", "__contains__"} if issubclass(base, dict) else set()
    members: dict[str, Any] = {name: recording(getattr(base, name)) for name in names}
    members |= {"__slots__": (), "__module__": base.__module__, "__reduce_ex__": reduce}
    members["__new__"] = lambda _, *arguments, **options: base(*arguments, **options)
    subclass = _PassesForBase(base.__name__, (base,), members)
    if (subclass.__basicsize__, subclass.__itemsize__) == (base.__basicsize__, base.__itemsize__):
        _set_class(table, subclass)
        _recorded.append(table)


def stop_recording() -> None:
    """Each table gets its own class back, and can be freed."""
    while _recorded:
        table = _recorded.pop()
        if type(type(table)) is _PassesForBase:
            _set_class(table, type(table).__mro__[1])


@contextmanager
def recording_paused() -> Iterator[None]:
    """Inside, each table has its own class again."""
    tables = [(each, type(each)) for each in _recorded if type(type(each)) is _PassesForBase]
    for table, subclass in tables:
        _set_class(table, subclass.__mro__[1])
    try:
        yield
    finally:
        for table, subclass in tables:
            _set_class(table, subclass)
