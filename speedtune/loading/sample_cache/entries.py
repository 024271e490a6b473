"""The bytes that the cache keeps for a sample: pickles, and beside them its arrays' memory."""

import ctypes
import io
import pickle
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from speedtune.loading.buffers.packing import ALIGNMENT, is_plain, span, tensor_over
from speedtune.loading.sample_cache.holes import Hole, Place, place_of
from speedtune.state.digests import is_image
from speedtune.state.random_state import GENERATORS

_IMMUTABLE = (str, bytes, int, float, complex, type(None), tuple, frozenset, type, np.generic)
_CONSTANT = (*_IMMUTABLE, np.dtype, torch.dtype, type(len), type(lambda: None))
_LENGTH = struct.Struct("Q")


class Uncacheable(Exception):
    """Replaying this sample might not give what reading it gives."""


def _tensor(data: memoryview, dtype: torch.dtype, *layout: Any) -> torch.Tensor:
    storage = torch.frombuffer(data, dtype=torch.uint8).untyped_storage()
    return tensor_over(storage, dtype, 0, *layout)


def _dressed(bare: Any, shape: Any, dtype: Any, kind: type, attributes: Any) -> torch.Tensor:
    bare = torch.empty(shape, dtype=dtype, device="cpu") if bare is None else bare
    tensor: torch.Tensor = bare.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


def _spread_tensor(data: memoryview, dtype: torch.dtype, shape: Any, strides: Any) -> torch.Tensor:
    dense = torch.frombuffer(data, dtype=dtype).view(shape)
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu").copy_(dense)


def _extent(shape: Any, strides: Any, item_bytes: int) -> tuple[int, int]:
    """How many of an array's bytes lie before its first element, and how many it spans."""
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return -sum(min(0, each) for each in reaches), sum(map(abs, reaches)) + item_bytes


def _array(
    data: memoryview, dtype: Any, shape: Any, strides: Any, is_dense: bool, axes: Any, writes: bool
) -> Any:
    if is_dense:
        array: Any = np.ndarray(shape, dtype, data, strides=strides)
    else:
        before, whole = _extent(shape, strides, dtype.itemsize)
        array = np.ndarray(shape, dtype, np.empty(whole, np.uint8), before, strides)
        array[...] = np.frombuffer(data, dtype).reshape(shape)
    array.flags.writeable = writes
    return array.transpose(np.argsort(axes))


def _image(data: memoryview, mode: str, size: Any, info: Any) -> Any:
    from PIL import Image

    image = Image.new(mode, size, None)
    image.frombytes(data)
    image.info = info
    return image


def _taken_apart(value: Any) -> tuple[Callable[..., Any], bytes, tuple[Any, ...]] | None:
    """How to make `value` again, if it is an array of some kind: a function, memory, and more."""
    kind = type(value)
    if kind is torch.Tensor and is_plain(value) and value.numel() and not vars(value):
        if span(value) > 2 * value.nbytes and 0 not in value.stride():  # Such as a crop.
            dense = value.contiguous()
            memory = ctypes.string_at(dense.data_ptr(), dense.nbytes)
            return _spread_tensor, memory, (value.dtype, tuple(value.shape), value.stride())
        memory = ctypes.string_at(value.data_ptr(), span(value))
        return _tensor, memory, (value.dtype, tuple(value.shape), value.stride())
    if kind is np.ndarray and value.size and value.ndim and value.dtype.kind in "biufc":
        axes = sorted(range(value.ndim), key=lambda axis: -abs(value.strides[axis]))
        ordered = value.transpose(axes)
        layout = ordered.shape, ordered.strides, ordered.flags.c_contiguous
        return _array, ordered.tobytes(), (value.dtype, *layout, axes, value.flags.writeable)
    if is_image(value) and value.mode in ("RGB", "RGBA", "L") and all(value.size):
        return _image, value.tobytes(), (value.mode, value.size, dict(value.info))
    return None


def _bounds(value: Any) -> tuple[int, int]:
    """The addresses of an array's first byte, and of the one after its last."""
    if type(value) is torch.Tensor and is_plain(value):
        return value.data_ptr(), value.data_ptr() + span(value)
    if type(value) is np.ndarray and value.size:
        before, whole = _extent(value.shape, value.strides, value.itemsize)
        return value.ctypes.data - before, value.ctypes.data - before + whole
    return 0, 0


def _has_state(kind: type) -> bool:
    """A copy of it would start each epoch anew, and miss what the original goes through."""
    runs = any("__call__" in vars(each) for each in kind.__mro__) and not hasattr(kind, "keys")
    return runs or issubclass(kind, (*GENERATORS, Dataset))


class Writer(pickle.Pickler):
    """Takes values at several moments of one read. What they share stays shared."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)
        self._memory: list[bytes] = []
        self._arrays: dict[int, tuple[int, Any]] = {}  # These two keep objects alive, by their ids.
        self._earlier: dict[int, Any] = {}
        self._now: dict[int, Any] = {}
        self._earlier_bounds: list[tuple[int, int]] = []

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, _CONSTANT):
            return None
        if kind is Hole:
            return None, place_of(value), ()
        if id(value) in self._arrays and id(value) not in self._earlier:
            return False, self._arrays[id(value)][0], ()
        self._now[id(value)] = value
        if parts := _taken_apart(value):
            make, memory, arguments = parts
            number, _ = self._arrays.setdefault(id(value), (len(self._memory), value))
            if number == len(self._memory):
                self._memory.append(memory)
                self._refuse_view_of_earlier(value)
            elif self._memory[number] != memory:  # It was written in place, by we can't tell whom.
                raise Uncacheable
            return make, number, arguments
        if id(value) in self._earlier or _has_state(kind):
            raise Uncacheable
        return None

    def _refuse_view_of_earlier(self, array: Any) -> None:
        """Their copies would share no memory, so a transform's edit would reach only one."""
        start, end = _bounds(array)
        for other_start, other_end in self._earlier_bounds:
            if start < other_end and other_start < end:
                raise Uncacheable

    def reducer_override(self, value: Any) -> Any:
        """For the tensors that are more than their memory, or have none."""
        kind = type(value)
        if not issubclass(kind, torch.Tensor):
            return NotImplemented
        bare = torch.Tensor.as_subclass(value, torch.Tensor)
        hooks = ("__reduce_ex__", "__setstate__", "__torch_dispatch__")
        if not is_plain(bare) or any(getattr(kind, n) != getattr(torch.Tensor, n) for n in hooks):
            raise Uncacheable
        return _dressed, (bare if bare.numel() else None, bare.shape, bare.dtype, kind, vars(value))

    def add(self, value: Any) -> None:
        try:
            self.dump(value)
        except Exception:  # Pickling hooks raise errors of every kind.
            raise Uncacheable from None
        self.clear_memo()
        self._earlier |= self._now
        self._earlier_bounds = [_bounds(array) for _, array in self._arrays.values()]

    def chunks(self) -> list[bytes]:
        head = pickle.dumps(([*map(len, self._memory)], self._file.getvalue()))
        chunks = []
        for chunk in (_LENGTH.pack(len(head)) + head, *self._memory):
            chunks += [chunk, bytes(-len(chunk) % ALIGNMENT)]
        return chunks


class Reader:
    """Gives a `Writer`'s values in turn, over the memory of `entry`, which must be writable."""

    def __init__(self, entry: memoryview) -> None:
        at = _LENGTH.size + _LENGTH.unpack_from(entry)[0]
        sizes, pickles = pickle.loads(entry[_LENGTH.size : at])
        self._file = io.BytesIO(pickles)
        self._memory = list[memoryview]()
        for size in sizes:
            at += -at % ALIGNMENT
            self._memory.append(entry[at : (at := at + size)])
        self._arrays: dict[int, Any] = {}

    @property
    def has_more(self) -> bool:
        return self._file.tell() < len(self._file.getvalue())

    def next(self, holes: Callable[[Place], Any]) -> Any:
        unpickler = _Unpickler(self._file)
        unpickler.parts = holes, self._arrays, self._memory
        return unpickler.load()


class _Unpickler(pickle.Unpickler):
    parts: Any

    def persistent_load(self, name: Any) -> Any:
        (make, number, arguments) = name
        (holes, arrays, memory) = self.parts
        if make is None:
            return holes(number)
        if number not in arrays:
            arrays[number] = make(memory[number], *arguments)
        return arrays[number]


def values_of(entry: memoryview) -> list[Any]:
    """All of them, with its place for each hole."""
    reader = Reader(entry)
    values = []
    while reader.has_more:
        values.append(reader.next(tuple))
    return values
