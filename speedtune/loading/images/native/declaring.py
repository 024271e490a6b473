"""How a kernel and its helpers are declared."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba import types

Pointer = Any
KERNELS: dict[str, Any] = {}

BYTES = types.CPointer(types.uint8)
PIXELS = types.CPointer(types.uint32)
INTEGERS = types.CPointer(types.int32)
FLOATS = types.CPointer(types.float32)
DOUBLES = types.CPointer(types.float64)
SIZE = types.intp
REAL = types.float64

F = TypeVar("F", bound=Callable[..., Any])
_HELPER = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def shared(function: F) -> F:
    return cast(F, numba.njit(**_HELPER)(function))


def inlined(function: F) -> F:
    return cast(F, numba.njit(forceinline=True, **_HELPER)(function))


def kernel(*arguments: Any, result: Any = types.void) -> Callable[[F], F]:
    def compiled(function: F) -> F:
        KERNELS[function.__name__] = numba.cfunc(result(*arguments), error_model="numpy")(function)
        return function

    return compiled


@inlined
def bands_of(pixel: Any) -> tuple[Any, Any, Any]:
    value = np.int64(pixel)
    return np.int32(value & 255), np.int32(value >> 8 & 255), np.int32(value >> 16 & 255)


@inlined
def as_byte(value: Any) -> Any:
    whole = np.int32(value)
    return np.int32(0) if whole < 0 else np.int32(255) if whole > 255 else whole


@inlined
def as_pixel(first: Any, second: Any, third: Any) -> Any:
    """From three bytes."""
    return first | second << 8 | third << 16 | 255 << 24
