"""Puts back whatever a training step changes."""

import copy
import multiprocessing
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from speedtune._compat.torch_state import buffer_table, forget_unfinished_step
from speedtune.errors import UsageError
from speedtune.machine.device import Device
from speedtune.measure.isolation.signals import shielded

Undo = Callable[[], object]
T = TypeVar("T")


def _on_cpu(value: Any) -> Any:
    """A deep copy that takes no device memory."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if type(value) is dict:
        return {key: _on_cpu(part) for key, part in value.items()}
    if type(value) is list:
        return [_on_cpu(part) for part in value]
    return copy.deepcopy(value)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)


def _tensor_undo(tensor: torch.Tensor) -> Undo:
    if torch.nn.parameter.is_lazy(tensor):
        raise UsageError("restore holds a lazy module. Run one forward pass before tuning.")
    grad = tensor.grad if tensor.is_leaf else None
    value, grad_value = _on_cpu(tensor), _on_cpu(grad)

    def undo() -> None:
        with torch.no_grad():
            if tensor.shape != value.shape:  # Quantisation observers resize their buffers.
                tensor.resize_(value.shape)
            # An expanded view can't be written, by the step either.
            if tensor.is_sparse or tensor.is_contiguous() or 0 not in tensor.stride():
                tensor.data.copy_(value)
            if tensor.is_leaf:
                tensor.grad = grad if grad is None else grad.copy_(grad_value)

    return undo


def _module_undos(root: torch.nn.Module) -> Iterator[Undo]:
    for module in root.modules():
        yield partial(_refill, buffer_table(module), dict(buffer_table(module)))
        public = {k: v for k, v in vars(module).items() if not k.startswith("_")}  # `training` too.
        numbers = {name: value for name, value in public.items() if isinstance(value, int | float)}
        yield partial(vars(module).update, numbers)
        if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
            yield _saved(module.get_extra_state(), module.set_extra_state)


def _saved(state: Any, put: Callable[[Any], object]) -> Undo:
    state = _on_cpu(state)
    return lambda: put(_on_cpu(state))  # A new copy each time: `put` may keep what it is given.


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _load_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Loads the state into the same group dicts, which user code may hold on to."""
    groups = optimizer.param_groups
    optimizer.load_state_dict(state)
    for group, loaded in zip(groups, optimizer.param_groups, strict=True):
        if group is not loaded:
            _refill(group, loaded)
    optimizer.param_groups = groups


class Snapshot:
    """Copies of the objects in `restore`, taken before the first step."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self.unlisted: list[str] = []
        self._undos: list[Undo] = []
        self._seen: dict[int, Any] = {}
        for thing in objects:
            self._add(thing)

    def _add(self, thing: Any) -> None:
        if thing is None or id(thing) in self._seen:
            return
        self._seen[id(thing)] = thing
        parts: Iterable[Any] = ()
        if isinstance(thing, torch.Tensor):
            self._undos.append(_tensor_undo(thing))
        elif isinstance(thing, torch.nn.Module):
            self._undos.extend(_module_undos(thing))
            parts = [*thing.parameters(), *thing.buffers()]
        elif isinstance(thing, Optimizer):
            self._undos.append(_saved(thing.state_dict(), partial(_load_optimizer, thing)))
            parts = _parameters(thing)
        elif hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict"):
            self._undos.append(_saved(thing.state_dict(), thing.load_state_dict))
            if isinstance(thing, torch.amp.GradScaler):
                self._undos.append(partial(forget_unfinished_step, thing))
            parts = [getattr(thing, "optimizer", None)]  # A scheduler sets its learning rates.
        elif isinstance(thing, torch.Generator):
            self._undos.append(_saved(thing.get_state(), thing.set_state))
        elif isinstance(thing, list | dict):
            self._undos.append(partial(_refill, thing, copy.copy(thing)))
            parts = thing.values() if isinstance(thing, dict) else thing
            parts = [p for p in parts if isinstance(p, torch.Tensor) or hasattr(p, "state_dict")]
        else:
            raise UsageError(
                f"Can't restore a {type(thing).__name__}. restore takes whole modules, "
                "optimizers, tensors, torch.Generators, lists, dicts, and objects with a "
                "load_state_dict method."
            )
        for part in parts:
            self._add(part)

    def holds(self, kind: type[T]) -> list[T]:
        return [thing for thing in self._seen.values() if isinstance(thing, kind)]

    def restore(self) -> None:
        with shielded(), ExitStack() as undos:  # All of them run, even if one raises.
            for undo in reversed(self._undos):
                undos.callback(undo)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Steps may run in this block. An optimizer that was not listed is saved on first sight."""

        def notice(optimizer: Optimizer, *_: Any) -> None:
            known = [getattr(thing, "optimizer", None) for thing in self._seen.values()]
            if id(optimizer) not in self._seen and optimizer not in known:
                self.unlisted.append(type(optimizer).__name__)
                fresh = [each for each in _parameters(optimizer) if id(each) not in self._seen]
                self._add(optimizer)
                self._undos.extend(partial(setattr, parameter, "grad", None) for parameter in fresh)

        hook = register_optimizer_step_pre_hook(notice)
        try:
            yield
        finally:
            with shielded():
                hook.remove()
                self.restore()


@contextmanager
def process_state_kept(device: Device) -> Iterator[None]:
    """Keeps the global random generators, and leaves the start method unset if it was."""
    undos: list[Undo] = [
        partial(random.setstate, random.getstate()),
        partial(np.random.set_state, np.random.get_state()),
        partial(torch.set_rng_state, torch.get_rng_state()),
        device.save_random_state(),
    ]
    if multiprocessing.get_start_method(allow_none=True) is None:  # Spawning a child sets it.
        undos.append(partial(multiprocessing.set_start_method, None, force=True))
    try:
        yield
    finally:
        with shielded():
            for undo in undos:
                undo()
