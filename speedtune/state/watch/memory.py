"""The bytes behind an array, a tensor or a buffer. A write through `.data` shows only there."""

import ctypes
import itertools
import mmap
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from speedtune.state.walk import Found

Read = Callable[[], Any]

_SHARED_MAPPING = re.compile(rb"^(\w+)-(\w+) rw.s (.*)$", re.MULTILINE)


def applied(function: Callable[[Any], Any], read: Read) -> Read:
    """Does `function(read())` without running a line of Python."""
    return map(function, itertools.starmap(read, itertools.repeat(()))).__next__


def _owner(thing: Any) -> Any:
    """The object that an array or a memoryview has its memory from."""
    while True:
        inner = thing.obj if type(thing) is memoryview else None
        inner = thing.base if issubclass(type(thing), np.ndarray) else inner
        if inner is None:
            return thing
        thing = inner


def _span(address: int, shape: Sequence[int], strides: Sequence[int], item: int) -> tuple[int, int]:
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    if not address or not all(shape):
        return 0, 0
    return address + sum(min(0, each) for each in reaches), sum(map(abs, reaches)) + item


class Memory:
    """It neither refers to an ndarray nor exports a buffer, as that would forbid resizing them.

    So the memory may be freed at any time. What `view` gives may be read only while all of
    `layout()` return what they did when it was made.
    """

    def __init__(self, found: Found) -> None:
        self.found = found
        thing = found.thing
        self.is_tensor = issubclass(type(thing), torch.Tensor)
        self._array: Read = found.get or (lambda: thing)
        self._is_buffer = not self.is_tensor and not issubclass(type(thing), np.ndarray)
        if self._is_buffer:
            self._array = applied(partial(np.frombuffer, dtype=np.uint8), self._array)

    def layout(self) -> list[Read]:
        """Functions that tell its shape and where it lies. Each guards the next."""
        thing = self._array()
        if self.is_tensor:
            return [thing.size, thing.data_ptr]
        shape = applied(operator.attrgetter("shape"), self._array)
        if self._is_buffer:
            return [shape, applied(operator.attrgetter("__array_interface__"), self._array)]
        # NumPy takes 25 us to tell the address. It is the first field of an array, in every ABI.
        address = (ctypes.c_void_p * 1).from_address(id(thing) + object.__basicsize__)
        strides = applied(operator.attrgetter("strides"), self._array)
        return [shape, strides, applied(id, self._array), memoryview(address).tobytes]

    def can_be_written(self) -> bool:
        thing = self._array()
        if self.is_tensor:
            is_plain = type(thing) in (torch.Tensor, torch.nn.Parameter)
            return is_plain and thing.is_cpu and thing.layout == torch.strided
        owner = _owner(thing)
        return bool(thing.flags.writeable or (type(owner) is np.ndarray and owner.flags.writeable))

    def is_pinned(self) -> bool:
        """Not for a forked child, where asking raises."""
        owner = _owner(self.found.thing)
        return type(owner) in (torch.Tensor, torch.nn.Parameter) and bool(owner.is_pinned())

    def holds_objects(self) -> bool:
        return not self.is_tensor and self._array().dtype.hasobject

    def item_size(self) -> int:
        thing = self.found.thing
        return int(
            thing.itemsize if hasattr(type(thing), "itemsize") else memoryview(thing).itemsize
        )

    def place(self) -> tuple[int, int]:
        """The lowest address, and the number of bytes from there to the highest."""
        thing = self._array()
        if not self.is_tensor:
            address = thing.__array_interface__["data"][0]
            return _span(address, thing.shape, thing.strides, thing.itemsize)
        if not thing.is_cpu:  # A parameter may have moved to a device.
            return 0, 0
        strides = [stride * thing.itemsize for stride in thing.stride()]
        address, size = _span(thing.data_ptr(), thing.shape, strides, thing.itemsize)
        end = thing.storage_offset() * thing.itemsize + size
        return (address, size) if end <= thing.untyped_storage().nbytes() else (0, 0)

    def view(self) -> Any:
        """Not by Tensor.numpy(), which forbids resizing for good."""
        address, size = self.place()
        memory: Any = (ctypes.c_char * size).from_address(address) if size else bytearray()
        return np.frombuffer(memory, np.uint8)

    def put(self, shape: Any, saved: bytes) -> None:
        """`shape` and `saved` are from earlier. It may have been resized since."""
        kind = type(self.found.thing)
        if self.is_tensor and self._array().size() != shape:
            self._array().resize_(shape)
        elif kind is np.ndarray and self._array().shape != shape:
            self._array().resize(shape)
        self.view()[:] = np.frombuffer(saved, np.uint8)


class _Mapping(NamedTuple):
    addresses: range
    has_name: bool


class SharedMappings:
    """Tells which memory other processes can write. Linux is asked once, and only if need be."""

    @cached_property
    def _mappings(self) -> list[_Mapping] | None:
        try:
            return list(self._listed(Path("/proc/self/maps").read_bytes()))
        except OSError:
            return None

    @staticmethod
    def _listed(maps: bytes) -> Iterator[_Mapping]:
        for start, end, rest in _SHARED_MAPPING.findall(maps):
            has_name = b"/" in rest and not rest.endswith(b"(deleted)")
            yield _Mapping(range(int(start, 16), int(end, 16)), has_name)

    def _mapping_of(self, memory: Memory) -> _Mapping | None:
        address = memory.place()[0]
        return next((each for each in self._mappings or () if address in each.addresses), None)

    def is_shared(self, memory: Memory) -> bool:
        owner = _owner(memory.found.thing)
        kind = type(owner)
        if issubclass(kind, torch.Tensor):
            if owner.is_shared() or owner.untyped_storage().resizable():
                return bool(owner.is_shared())
        elif issubclass(kind, bytearray) or (kind is np.ndarray and owner.flags.owndata):
            return False
        if self._mappings is None:  # multiprocessing gives its ctypes objects a `_wrapper`.
            return kind is mmap.mmap or "_wrapper" in getattr(owner, "__dict__", ())
        return self._mapping_of(memory) is not None

    def has_name(self, memory: Memory) -> bool:
        """Whether a process that is no relative of this one could open that shared memory."""
        if mapping := self._mapping_of(memory):
            return mapping.has_name
        return type(_owner(memory.found.thing)) is mmap.mmap
