"""The device that batches go to. All that depends on the kind of accelerator is here.

Nothing here starts an accelerator unless its name says so. Once one has started, no process that is
forked later can use it, and some launchers fork their ranks after the loaders are made.
"""

import collections
import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from speedtune._compat.dataloader import pin_batch
from speedtune._compat.torch_state import release_pinned_cache
from speedtune.common.nested import instances_of, leaves
from speedtune.errors import UsageError, first_sentence
from speedtune.machine.nvml import Card

_CPU = torch.device("cpu")
# The last line of a traceback from torch, CuPy, Numba, JAX or a library below them, such as
# "CUDA error", "cudaErrorInitializationError", "CUBLAS_STATUS_..." or "cuInit failed".
_ACCELERATOR_ERROR = re.compile(
    r"^(?=[\w.]+: ).*(?<![\w/])"
    r"((CUDA|HIP|XPU|MPS)\b|(CUDA|Cuda|cuda|hip)\w*(Error|ERROR)|"
    r"(CU(BLAS|DNN|FFT|RAND)|NVJPEG)_|cu(Init|Ctx|Mem|Device))",
    re.MULTILINE,
)
_OUT_OF_MEMORY = re.compile(
    r"out[ _]?of[ _]?memory|ALLOC(ATION)?_FAILED|cudaErrorMemoryAllocation", re.IGNORECASE
)


def _count(place: torch.device) -> int:
    """Counting asks NVML, where `is_available` would load the driver."""
    return int(torch.get_device_module(place).device_count())


def _built_in() -> torch.device:
    """The kind of accelerator that this torch is built for, or else the CPU."""
    if torch.__version__ < "2.7" and torch.backends.cuda.is_built():
        return torch.device("cuda")  # Asking those releases would load the driver.
    with suppress(RuntimeError):  # Older releases raise where there is none.
        return torch.accelerator.current_accelerator() or _CPU
    return _CPU


def _is_started(place: torch.device) -> bool:
    module = torch.get_device_module(place)
    if hasattr(module, "is_initialized") or place.type == "cpu":
        return bool(getattr(module, "is_initialized", lambda: True)())
    return bool(module.is_available() and module.current_allocated_memory())  # Apple's MPS.


def _home_of(modules: Iterable[torch.nn.Module], recurse: bool) -> torch.device | None:
    """The accelerator that holds most of their parameters."""
    sizes = collections.Counter[torch.device]()
    for module in modules:
        with suppress(AttributeError):  # A module that was never initialised.
            for each in torch.nn.Module.parameters(module, recurse):
                if each.device.type not in ("cpu", "meta"):
                    sizes[each.device] += 1 if torch.nn.parameter.is_lazy(each) else each.numel()
    return max(sizes, key=sizes.__getitem__, default=None)


def find_device(device: Any, restore: Iterable[Any] = ()) -> torch.device:
    """By default the accelerator that the model is on, or else the current one."""
    if device is None:
        home = _home_of((each for each in restore if isinstance(each, torch.nn.Module)), True)
        return home or (_built_in() if _count(_built_in()) else _CPU)
    try:
        found = torch.device(device)
        if found.type != "cpu" and (found.index or 0) >= (count := _count(found)):
            raise RuntimeError(f"This machine has {count} of that kind.")
    except (RuntimeError, TypeError, AssertionError, AttributeError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise UsageError(f"Can't use device {device!r}: {cause} Leave device out.") from None
    return found


@dataclass(frozen=True)
class Started:
    place: torch.device
    held: torch.Tensor | None = None  # MPS is in use only while it holds something.
    failure: str | None = None  # Why `place` is the CPU, on a machine with an accelerator.


def start_device(device: Any) -> Started:
    """For a process of speedtune's own, which forks nothing that needs the device.

    A card can be counted and yet fail to start, as with a driver that is older than torch's CUDA.
    """
    place = find_device(device)
    try:
        return Started(place, held=torch.empty(1, device=place))
    except RuntimeError as error:
        cause = first_sentence(error)
    if device is not None:
        raise UsageError(f"Can't use device {device!r}: {cause}. Leave device out.")
    return Started(_CPU, failure=cause)


def accelerator_is_started() -> bool:
    return _built_in().type != "cpu" and _is_started(_built_in())


def device_in_use() -> torch.device:
    """The device of a running script's model. With an accelerator, this walks the whole heap."""
    if not accelerator_is_started():
        return _CPU
    return _home_of(instances_of(torch.nn.Module), False) or _built_in()


def is_accelerator_error(text: str) -> bool:
    """Whether a traceback's error comes from using an accelerator, which no forked child can."""
    return bool(_ACCELERATOR_ERROR.search(text))


@dataclass(frozen=True)
class Device:
    place: torch.device

    @property
    def accelerated(self) -> bool:
        return self.place.type != "cpu"

    @property
    def active(self) -> bool:
        """Whether it is an accelerator that the program has started. Any other is left alone."""
        return self.accelerated and _is_started(self.place)

    @property
    def can_pin(self) -> bool:
        return self.place.type not in ("cpu", "mps")

    @property
    def pins(self) -> bool:
        """Whether trials may pin, which would start the accelerator too."""
        return self.can_pin and self.active

    def pin(self, batch: Any) -> Any:
        return pin_batch(batch) if self.pins else batch

    def move(self, batch: Any) -> None:
        for leaf in leaves(batch) if self.active else ():
            if isinstance(leaf, torch.Tensor):
                with suppress(TypeError, NotImplementedError):  # Such as float64 on MPS.
                    leaf.to(self.place, non_blocking=True)

    def synchronize(self) -> None:
        if self.active:
            torch.accelerator.synchronize(self.place)

    def is_out_of_memory(self, error: Exception) -> bool:
        """Whether it says so, or the error that it was raised from does."""
        causes = filter(None, (error, error.__cause__))
        return any(
            isinstance(each, MemoryError) or _OUT_OF_MEMORY.search(f"{type(each)} {each}")
            for each in causes
        )

    def release_memory(self) -> None:
        """Empties torch's caches of device memory and of pinned memory."""
        if not self.active:
            return
        for name in ("empty_cache", "empty_host_cache"):
            getattr(torch.get_device_module(self.place), name, lambda: None)()
        if self.place.type in ("cuda", "xpu"):  # It crashes on a backend with no such cache.
            release_pinned_cache()

    def save_random_state(self) -> Callable[[], object]:
        """Of every card, since a model may span several. Returns the undo.

        Reading a card's generator takes none of its memory.
        """
        module = torch.get_device_module(self.place)
        count = _count(self.place) if self.active else 0
        cards = [torch.device(self.place.type, index) for index in range(count)]
        states = {card: module.get_rng_state(card) for card in cards}

        def restore() -> None:
            for card, state in states.items():
                module.set_rng_state(state, card)
            if not states and self.active and hasattr(module, "initial_seed"):
                # The step has started the device, so its generators go back to their first number.
                module.manual_seed_all(module.initial_seed())

        return restore

    def open_card(self) -> AbstractContextManager[Card]:
        """NVML's view of this device, for its utilization and memory."""
        describe = getattr(torch.get_device_module(self.place), "get_device_properties", None)
        uuid = getattr(describe(self.place), "uuid", None) if describe and self.active else None
        return Card.open(None if uuid is None else str(uuid))
