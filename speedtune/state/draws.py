"""Tells whether a piece of loading drew random numbers, and can take the draws back."""

import ctypes
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from speedtune._compat.workers import watch_worker_seed

GENERATORS = (
    *(random.Random, torch.Generator),
    *(np.random.RandomState, np.random.Generator, np.random.BitGenerator),
)
_Access = tuple[Callable[[], Any], Callable[[Any], object]]
_TWISTER_BYTES = 625 * 4
# What a generator that is made for one read gets a changing seed from.
_SEED_SOURCES = ((random, "_urandom"), (torch, "initial_seed"), (torch.random, "initial_seed"))
_seeds_taken = 0


def _note_seed() -> None:
    global _seeds_taken
    _seeds_taken += 1


def _noting_seed(source: Callable[..., Any], *args: Any) -> Any:
    _note_seed()
    return source(*args)


def _plain(state: Any) -> Any:
    """In a form that compares with `==`."""
    if type(state) is dict:
        return [*map(_plain, state.values())]
    if type(state) is torch.Tensor:
        state = state.numpy()
    return state.tobytes() if isinstance(state, np.ndarray) else state


def _access(generator: Any) -> _Access:
    if isinstance(generator, random.Random):
        return generator.getstate, generator.setstate
    if isinstance(generator, np.random.RandomState):
        return lambda: generator.get_state(legacy=False), generator.set_state
    if isinstance(generator, torch.Generator):
        return generator.get_state, generator.set_state
    bits = getattr(generator, "bit_generator", generator)
    return lambda: bits.state, lambda state: setattr(bits, "state", state)


class _NumpyGlobal:
    """NumPy takes 60 us to give its state, so it is asked only when that may have changed."""

    _raw, _state = b"", (dict[str, Any](), None)

    def __call__(self) -> tuple[Any, Any]:
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined, unused-ignore]
        is_twister = type(bits) is np.random.MT19937
        raw = ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES) if is_twister else b""
        # A normal number may be waiting, and can be drawn without moving the generator.
        if not raw or raw != self._raw or self._state[0]["has_gauss"]:
            state = np.random.get_state(legacy=False)
            self._raw, self._state = raw, (state, _plain(state))
        return self._state


def _with_plain(get: Callable[[], Any], put: Callable[[Any], object]) -> _Access:
    return lambda: (state := get(), _plain(state)), put


class Draws:
    """Follows the global generators, and those among `objects`."""

    def __init__(self, objects: Iterable[Any]) -> None:
        own = (each for each in objects if issubclass(type(each), GENERATORS))
        own = (each for each in own if not isinstance(each, random.SystemRandom))
        self._generators: list[_Access] = [  # Each gives its state, and that state's plain form.
            (_NumpyGlobal(), np.random.set_state),
            _with_plain(random.getstate, random.setstate),
            *(_with_plain(*_access(each)) for each in (torch.default_generator, *own)),
        ]
        self._last: list[Any] = []
        self._seeds_taken = _seeds_taken
        watch_worker_seed(_note_seed)

    @contextmanager
    def watching(self) -> Iterator[list[Any]]:
        """Gives the `states`. Asking for a seed counts as a draw, too."""
        first, stock = self.states(), [getattr(*each) for each in _SEED_SOURCES]
        self._last, self._seeds_taken = [plain for _, plain in first], _seeds_taken
        for place, source in zip(_SEED_SOURCES, stock, strict=True):
            setattr(*place, partial(_noting_seed, source))
        try:
            yield first
        finally:
            for place, source in zip(_SEED_SOURCES, stock, strict=True):
                setattr(*place, source)

    def happened(self) -> bool:
        """Since the last call."""
        before, self._last = self._last, [get()[1] for get, _ in self._generators]
        took, self._seeds_taken = self._seeds_taken != _seeds_taken, _seeds_taken
        return took or before != self._last

    def states(self) -> list[Any]:
        return [get() for get, _ in self._generators]

    def rewind(self, states: list[Any]) -> None:
        for (_, put), (state, _) in zip(self._generators, states, strict=True):
            put(state)
