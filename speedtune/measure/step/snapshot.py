"""Puts back whatever a training step changes, into the same objects on the same devices."""

import collections
import copy
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from speedtune._compat.torch_state import (
    buffer_table,
    forget_unfinished_step,
    is_weight_view,
    own_attributes,
)
from speedtune.errors import Unmeasurable, UsageError
from speedtune.isolation.signals import shielded
from speedtune.measure.step.saved_tensors import SavedTensors
from speedtune.notices import size

Undo = Callable[[], object]
T = TypeVar("T")
_CONTAINERS = (list, dict, collections.OrderedDict, collections.defaultdict, collections.deque)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(contents)


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _numbers(thing: Any) -> dict[str, Any]:
    public = {name: value for name, value in vars(thing).items() if not name.startswith("_")}
    return {name: value for name, value in public.items() if isinstance(value, int | float)}


def _is_stateful(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def _can_change(part: Any) -> bool:
    is_container = type(part) in (list, dict, tuple)
    return is_container or isinstance(part, torch.Tensor) or _is_stateful(type(part))


class Snapshot:
    """Copies of the objects in `restore`, taken before the first step.

    An object's own `load_state_dict` may replace its tensors, or cast them. So the tensors that it
    holds are also written in place, and put back into the containers and attributes that held them.
    """

    def __init__(self, objects: Iterable[Any], free_bytes: float = math.inf) -> None:
        self.unlisted: list[str] = []
        self._tensors = SavedTensors()
        self._loads: list[Undo] = []
        self._places: list[Undo] = []
        self._last: list[Undo] = []
        self._seen: dict[int, Any] = {}
        self._walked: dict[int, tuple[Any, bool]] = {}
        self._is_dirty = False
        for thing in objects:
            self._add(thing)
        if self.nbytes > free_bytes:
            raise Unmeasurable(
                f"a copy of restore needs {size(self.nbytes)} of host memory, and "
                f"{size(free_bytes)} is free. Give the step in seconds, or use `speedtune run`."
            )
        self._tensors.copy()

    @property
    def nbytes(self) -> int:
        """The host memory that the copies take."""
        return self._tensors.nbytes

    def _add(self, thing: Any) -> None:
        if thing is None or id(thing) in self._seen:
            return
        self._seen[id(thing)] = thing
        parts: Iterable[Any] = ()
        if isinstance(thing, torch.Tensor):
            self._tensors.add(thing)
        elif isinstance(thing, torch.nn.Module):
            self._walk(thing)
            parts = [*thing.parameters(), *thing.buffers()]
        elif _is_stateful(thing):
            self._walk(thing)
            if not _loads_as_torch_does(thing):
                self._save(thing.state_dict(), thing.load_state_dict)
            if isinstance(thing, torch.amp.GradScaler):
                self._loads.append(partial(forget_unfinished_step, thing))
            parts = [getattr(thing, "optimizer", None)]  # A scheduler sets its learning rates.
            parts += _parameters(thing) if isinstance(thing, Optimizer) else []
        elif isinstance(thing, torch.Generator):
            self._loads.append(partial(thing.set_state, thing.get_state()))
        elif isinstance(thing, list | dict | tuple):
            if not isinstance(thing, tuple):
                self._places.append(partial(_refill, thing, copy.copy(thing)))
            parts = filter(_can_change, thing.values() if isinstance(thing, dict) else thing)
        else:
            raise UsageError(
                f"Can't restore a {type(thing).__name__}. restore takes whole modules, "
                "optimizers, tensors, torch.Generators, lists, dicts, and objects with a "
                "load_state_dict method."
            )
        for part in parts:
            self._add(part)

    def _save(self, state: Any, load: Callable[[Any], object]) -> None:
        rebuild = self._tensors.keep(state)
        self._loads.append(lambda: load(rebuild()))

    def _walk(self, thing: Any) -> bool:
        """Saves the tensors in `thing`, and where each is held. Returns whether there are any."""
        if isinstance(thing, torch.Tensor):
            if is_own := not is_weight_view(thing):
                self._tensors.add(thing)
            return is_own
        is_container = type(thing) in _CONTAINERS or isinstance(thing, tuple)
        if not is_container and not _is_stateful(type(thing)):
            return False
        if id(thing) not in self._walked:
            self._walked[id(thing)] = thing, False
            found = self._walk_container(thing) if is_container else self._walk_object(thing)
            self._walked[id(thing)] = thing, found
        return self._walked[id(thing)][1]

    def _walk_container(self, container: Any) -> bool:
        parts = container.values() if isinstance(container, dict) else container
        found = sum(map(self._walk, parts)) > 0
        if found and not isinstance(container, tuple):
            self._places.append(partial(_refill, container, copy.copy(container)))
        return found

    def _walk_object(self, thing: Any) -> bool:
        if isinstance(thing, Optimizer) and "state" in vars(thing):
            # State that the first step makes stays from trial to trial, as it does in training.
            # A compiled optimizer would otherwise compile again each time.
            self._walked[id(thing.state)] = thing.state, True
            self._last.append(partial(_refill, thing.state, dict(thing.state)))
            for state in thing.state.values():
                self._walk(state)
                for each in (state, *state.values()):  # Those that hold no tensor yet too.
                    if type(each) in _CONTAINERS:
                        self._last.append(partial(_refill, each, copy.copy(each)))
            self._places.append(partial(vars(thing).update, _numbers(thing)))
        if isinstance(thing, torch.nn.Module):
            self._walk_module(thing)
        held = {name: part for name, part in own_attributes(thing).items() if self._walk(part)}
        if held:
            self._places.append(partial(vars(thing).update, held))
        return bool(held) or isinstance(thing, torch.nn.Module)

    def _walk_module(self, module: torch.nn.Module) -> None:
        if isinstance(buffers := buffer_table(module), dict):  # TorchScript has its own.
            self._places.append(partial(_refill, buffers, dict(buffers)))
        self._places.append(partial(vars(module).update, _numbers(module)))  # `training` too.
        for part in (*module.parameters(False), *module.buffers(False), *module.children()):
            self._walk(part)
        if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
            self._save(module.get_extra_state(), module.set_extra_state)

    def holds(self, kind: type[T]) -> list[T]:
        return [thing for thing in self._seen.values() if isinstance(thing, kind)]

    def restore_for_next_trial(self) -> None:
        self._undo([*self._tensors.undos, *self._loads, *self._places])

    def close(self) -> None:
        """Takes away what was left in place between trials."""
        if self._is_dirty:
            self._undo(self._last)

    def _undo(self, undos: list[Undo]) -> None:
        with shielded(), ExitStack() as stack:  # All of them run, even if one raises.
            for undo in reversed(undos):
                stack.callback(undo)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Steps may run in this block. An optimizer that was not listed is saved on first sight."""

        def notice(optimizer: Optimizer, *_: Any) -> None:
            if id(optimizer) not in self._seen and id(optimizer) not in self._walked:
                self.unlisted.append(type(optimizer).__name__)
                fresh = [each for each in _parameters(optimizer) if id(each) not in self._seen]
                self._add(optimizer)
                self._tensors.copy()
                self._places.extend(partial(setattr, each, "grad", None) for each in fresh)

        hook = register_optimizer_step_pre_hook(notice)
        self._is_dirty = True
        try:
            yield
        finally:
            with shielded():
                hook.remove()
                self.restore_for_next_trial()


def _loads_as_torch_does(thing: Any) -> bool:
    """Such an optimizer has no state but what is in its attributes."""
    return getattr(type(thing), "load_state_dict", None) is Optimizer.load_state_dict
