"""Turns a batch into one short message over reused buffers, and back into the same batch.

The batch is pickled as torch pickles it, except for the memory of its tensors and large arrays. A
large piece of memory is lent in a buffer of its own. The small ones travel side by side and are
copied out on arrival, so that labels which the script keeps hold on to nothing.
"""

import ctypes
import io
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from speedtune.loading.buffers.pool import Borrower, Buffer, Pool, aligned_bytes, storage_over

LENT_BYTES = 2**20  # From this size on, a piece of memory gets its own buffer.
_INLINE_BYTES = 2**14  # Up to this, the small pieces go through the pipe.
ALIGNMENT = 64  # Of torch's own memory.
_SLACK_BYTES = 4096


class Guarded:
    """Base of a message that handles its own pickling errors. Packed, it arrives as `parts()`."""

    def parts(self) -> list[Any]:
        raise NotImplementedError


class _Use(NamedTuple):
    """The bytes of a storage that one tensor lies in."""

    start: int
    end: int
    number: int


@dataclass
class _Source:
    storage: UntypedStorage
    uses: list[_Use] = field(default_factory=list)
    wanted_bytes: int = 0

    def pieces(self) -> list[tuple[int, int, list[int]]]:
        """Start, end and uses of each stretch to send. Views that overlap stay together."""
        size = self.storage.nbytes()
        if size <= 2 * self.wanted_bytes + _SLACK_BYTES:
            return [(0, size, [use.number for use in self.uses])]
        merged: list[list[Any]] = []
        for start, end, number in sorted(self.uses):
            if not merged or start >= merged[-1][1]:
                merged.append([start - start % ALIGNMENT, end, []])
            merged[-1][1] = max(merged[-1][1], end)
            merged[-1][2].append(number)
        return [(start, end, numbers) for start, end, numbers in merged]


def _storage_slot(number: int) -> Any:
    """This and the next two are only names in a pickle, which `_Unpacker` fills in."""


def _tensor_slot(number: int, *layout: Any) -> Any: ...


def _array_slot(flat: Any, *layout: Any) -> Any: ...


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory, dtype and strides say all about it."""
    return (
        type(tensor) is Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested)
        and not (tensor.is_conj() or tensor.is_neg())
    )


def tensor_over(storage: UntypedStorage, dtype: torch.dtype, *layout: Any) -> Tensor:
    """`layout` is the offset, the shape and the strides."""
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *layout)


def span(tensor: Tensor) -> int:
    """The bytes from its first element to its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.element_size()


class _Packer(ForkingPickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.sources: dict[int, _Source] = {}
        self.count = 0

    def _source(self, storage: UntypedStorage) -> _Source:
        if (found := self.sources.get(id(storage))) is None:
            found = self.sources[id(storage)] = _Source(storage)
        return found

    def _use(self, storage: UntypedStorage, start: int, size: int, wanted: int) -> int:
        source = self._source(storage)
        source.uses.append(
            _Use(start, start + size, self.count) if size else _Use(0, 0, self.count)
        )
        source.wanted_bytes += wanted
        self.count += 1
        return self.count - 1

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is Tensor and is_plain(value):
            offset = value.storage_offset()
            start = offset * value.element_size()
            number = self._use(value.untyped_storage(), start, span(value), value.nbytes)
            return _tensor_slot, (number, value.dtype, offset, tuple(value.shape), value.stride())
        if kind is UntypedStorage and value.device.type == "cpu":
            return _storage_slot, (self._use(value, 0, value.nbytes(), 0),)
        if kind is np.ndarray and value.nbytes >= _INLINE_BYTES and _is_numeric(value):
            order: Any = "F" if value.flags.fnc else "C"  # As NumPy's own pickle has it.
            flat = np.require(value.ravel(order).view(np.uint8), requirements="W")
            return _array_slot, (torch.from_numpy(flat), value.shape, value.dtype, order)
        if issubclass(kind, Tensor) and value.layout is torch.strided and not value.is_nested:
            self._source(value.untyped_storage()).wanted_bytes += value.nbytes
        if issubclass(kind, Guarded):
            return list, (value.parts(),)
        return NotImplemented


def _is_numeric(array: Any) -> bool:
    return bool(array.dtype.kind in "biufc" and array.dtype.isnative)


class _Parcel:
    """Gathers a batch's memory. A place is how `unpack` finds one piece of it."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.lent: dict[Buffer, UntypedStorage] = {}
        self._small: list[tuple[int, int]] = []
        self._small_bytes = 0

    def _lend(self, storage: UntypedStorage) -> tuple[int, int]:
        buffer = self.pool.lendable(storage)
        assert buffer
        self.lent[buffer] = storage
        return buffer.number, storage.nbytes()

    def places(self, source: _Source) -> Iterator[tuple[str, Any, int, list[int]]]:
        """For each piece: how it travels, where it is, where it began, and its uses."""
        storage, pieces = source.storage, source.pieces()
        size, everyone = (
            sum(end - start for start, end, _ in pieces),
            [u.number for u in source.uses],
        )
        buffer = self.pool.lendable(storage)
        if size >= LENT_BYTES and buffer and buffer not in self.lent:
            yield "lent", self._lend(storage), 0, everyone
        elif storage.is_shared() or size > 4 * source.wanted_bytes + LENT_BYTES:
            yield "stock", storage, 0, everyone  # Such as a column of the whole dataset.
        else:
            for start, end, numbers in pieces:
                yield *self._copy(storage.data_ptr() + start, end - start), start, numbers

    def _copy(self, address: int, size: int) -> tuple[str, tuple[int, int]]:
        if size >= LENT_BYTES:
            copy = self.pool.storage(size)
            ctypes.memmove(copy.data_ptr(), address, size)
            return "lent", self._lend(copy)
        self._small.append((address, size))
        self._small_bytes += size
        return "small", (self._small_bytes - size, size)

    def small_pieces(self) -> bytes | tuple[int, int]:
        if self._small_bytes <= _INLINE_BYTES:
            return b"".join(ctypes.string_at(*piece) for piece in self._small if piece[1])
        joined = self.pool.storage(2 ** (self._small_bytes - 1).bit_length())
        at = joined.data_ptr()
        for address, size in self._small:
            ctypes.memmove(at, address, size)
            at += size
        return self._lend(joined)


def pack(batch: Any, pool: Pool) -> tuple[bytes, bytes, list[int]]:
    """The arguments for `unpack`. If this raises, nothing has been lent."""
    structure, parcel = io.BytesIO(), _Parcel(pool)
    packer = _Packer(structure)
    packer.dump(batch)
    places = [at for each in packer.sources.values() if each.uses for at in parcel.places(each)]
    memory = bytes(ForkingPickler.dumps((places, parcel.small_pieces())))
    return structure.getvalue(), memory, pool.lend(list(parcel.lent))


class _Unpacker(pickle.Unpickler):
    def __init__(self, structure: bytes, pieces: dict[int, tuple[UntypedStorage, int]]) -> None:
        super().__init__(io.BytesIO(structure))

        # Not methods: the unpickler's memo would hold them, and that cycle would hold the buffers.
        def tensor(number: int, dtype: torch.dtype, offset: int, *layout: Any) -> Tensor:
            storage, start = pieces[number]
            offset = max(0, offset - start // dtype.itemsize)
            return tensor_over(storage, dtype, offset, *layout)

        def array(flat: Tensor, shape: Any, dtype: Any, order: Any) -> Any:
            return flat.numpy().view(dtype).reshape(shape, order=order)

        self._makers = {
            "_tensor_slot": tensor,
            "_array_slot": array,
            "_storage_slot": lambda at: pieces[at][0],
        }

    def find_class(self, module: str, name: str) -> Any:
        return self._makers[name] if module == __name__ else super().find_class(module, name)


def unpack(borrower: Borrower, structure: bytes, memory: bytes, dropped: list[int]) -> Any:
    places, small = pickle.loads(memory)
    small = np.frombuffer(small, np.uint8) if type(small) is bytes else borrower.borrow(*small)
    pieces = {}
    for how, where, start, numbers in places:
        if how == "small":
            copy = aligned_bytes(where[1])
            copy[:] = small[where[0] : where[0] + where[1]]
            storage = storage_over(copy)
        else:
            storage = storage_over(borrower.borrow(*where)) if how == "lent" else where
        for number in numbers:
            pieces[number] = storage, start
    borrower.forget(dropped)
    return _Unpacker(structure, pieces).load()
