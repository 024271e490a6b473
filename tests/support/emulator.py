"""An emulated accelerator. Importing this makes it torch's accelerator for the rest of the process.

Tensors on it keep their values in host memory, and operations on them run at once. Time on the
device comes from `kernel(seconds)` and from copies. Like a GPU, it

- queues work, and holds the host up only at a wait or when the queue is full;
- copies pinned memory in the queue, and other memory more slowly, after the queue has emptied;
- runs out of memory, and keeps freed memory, pinned memory too, until its caches are emptied;
- starts on first use, after which a forked child can't use it, print or pickle its tensors, or ask
  whether a tensor is pinned;
- shares pinned memory with forked children, which get no copy of their own;
- answers NVML's queries, here from its queue.

It has two cards, and rests on an experimental API of torch.
"""

import collections
import math
import mmap
import os
import time
import weakref
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import pynvml
import torch
import torch.distributed as dist
from torch.utils import _pytree, backend_registration

NAME = "emulated"
_AVERAGING_SECONDS = 0.5


@dataclass
class Hardware:
    run_ahead: float = 64  # The kernels that may wait in the queue.
    memory_bytes: int = 2**33
    pinned_bytes_per_second: float = 24e9
    paged_bytes_per_second: float = 8e9
    has_float64: bool = True


@dataclass
class Card:
    queue: collections.deque[float] = field(default_factory=collections.deque)  # When each ends.
    busy: collections.deque[tuple[float, float]] = field(default_factory=collections.deque)
    collectives: list[Any] = field(default_factory=list)
    used_bytes: int = 0
    cached_bytes: int = 0  # The peak since the cache was emptied.
    waits: int = 0  # How often the host has waited for the queue to empty.
    draws: int = 0  # The state of its random generator.

    def worked(self, start: float, end: float) -> None:
        self.busy.append((start, end))
        while self.busy[0][1] < time.perf_counter() - _AVERAGING_SECONDS and len(self.busy) > 1:
            self.busy.popleft()

    def utilization_percent(self) -> int:
        now = time.perf_counter()
        since = now - _AVERAGING_SECONDS
        busy = sum(max(0.0, min(end, now) - max(start, since)) for start, end in list(self.busy))
        return min(100, round(100 * busy / _AVERAGING_SECONDS))


hardware, cards = Hardware(), (Card(), Card())
host = SimpleNamespace(started_in=None, pinned=set(), cached_bytes=0)
_allocated: set[int] = set()


def _is_in_bad_fork() -> bool:
    return host.started_in not in (None, os.getpid())


def _fail_in_bad_fork() -> None:
    if _is_in_bad_fork():
        raise RuntimeError("CUDA error: initialization error")  # The driver's words.


def _start() -> None:
    _fail_in_bad_fork()
    host.started_in = os.getpid()


def _index(device: Any) -> int:
    return device if isinstance(device, int) else torch.device(device or NAME).index or 0


def _sleep_until(moment: float) -> None:
    if (left := moment - time.perf_counter()) > 0:
        time.sleep(left)


def kernel(seconds: float, device: Any = None) -> None:
    """Queues work that takes this long."""
    _start()
    card, now = cards[_index(device)], time.perf_counter()
    start = max(now, card.queue[-1]) if card.queue else now
    card.queue.append(start + seconds)
    card.worked(start, start + seconds)
    while len(card.queue) > hardware.run_ahead or card.queue[0] < now:
        _sleep_until(card.queue.popleft())


def all_reduce(tensor: torch.Tensor) -> None:
    """Only queues the collective, as NCCL does. The next wait lasts until all ranks have joined."""
    _start()
    cards[0].collectives.append(dist.all_reduce(tensor, async_op=True))


def draw(device: Any = None) -> int:
    """Advances the card's random generator."""
    _start()
    cards[_index(device)].draws += 1
    return cards[_index(device)].draws


def synchronize(device: Any = None) -> None:
    _start()
    card = cards[_index(device)]
    card.waits += 1
    while card.collectives:
        card.collectives.pop(0).wait()
    while card.queue:
        _sleep_until(card.queue.pop())


def _allocate(values: torch.Tensor, card: Card) -> None:
    storage = values.untyped_storage()
    key, size = id(storage), storage.nbytes()
    if key in _allocated:
        return
    if card.used_bytes + size > hardware.memory_bytes:
        raise torch.OutOfMemoryError(f"The {NAME} device is out of memory.")

    def free() -> None:
        _allocated.discard(key)
        card.used_bytes -= size

    _allocated.add(key)
    card.used_bytes += size
    card.cached_bytes = max(card.cached_bytes, card.used_bytes)
    weakref.finalize(storage, free)


def _copy_in(source: torch.Tensor, device: torch.device, non_blocking: bool) -> None:
    if not (pinned := _is_pinned(source)):
        synchronize(device)
    speed = hardware.pinned_bytes_per_second if pinned else hardware.paged_bytes_per_second
    kernel(source.nbytes / speed + 1e-9, device)
    if not (pinned and non_blocking):
        synchronize(device)


class EmulatedTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values: torch.Tensor, index: int = 0) -> "EmulatedTensor":
        if values.dtype == torch.float64 and not hardware.has_float64:
            raise TypeError(f"The {NAME} device doesn't support float64.")
        _allocate(values, cards[index])
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=f"{NAME}:{index}", **layout
        )
        tensor.on_host = values
        return tensor

    def __repr__(self, **_: Any) -> str:
        _start()
        return f"{self.on_host} on {self.device}"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        _start()
        return EmulatedTensor, (self.on_host, self.device.index)

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None):
        if operation not in (torch.ops.aten.detach.default, torch.ops.aten.view.default):
            _start()
        given, shape = _pytree.tree_flatten((args, kwargs or {}))
        device = next(each.device for each in given if isinstance(each, cls))
        target = (kwargs or {}).get("device") or device
        if operation is torch.ops.aten.copy_.default:
            if not isinstance(args[1], cls):
                _copy_in(args[1], device, any(each is True for each in given))
            target = args[0].device
        if target.type == "cpu" or operation is torch.ops.aten._local_scalar_dense.default:
            synchronize(device)

        plain = [each.on_host if isinstance(each, cls) else each for each in given]
        inputs = {id(new): old for new, old in zip(plain, given, strict=True)}
        plain = [torch.device("cpu") if type(each) is torch.device else each for each in plain]
        (args, kwargs), start = _pytree.tree_unflatten(plain, shape), time.perf_counter()
        output = operation(*args, **kwargs)
        cards[device.index].worked(start, time.perf_counter())

        def placed(values: torch.Tensor) -> torch.Tensor:
            if id(values) in inputs or target.type == "cpu":
                return inputs.get(id(values), values)
            return cls(values, _index(target))

        return _pytree.tree_map_only(torch.Tensor, placed, output)


def _empty(size: Any, stride: Any = None, dtype: Any = None, device: Any = None, **_: Any):
    _start()
    values = torch.empty(size, dtype=dtype)
    values = values if stride is None else torch.empty_strided(size, stride, dtype=dtype)
    return EmulatedTensor(values, _index(device))


def _is_pinned(tensor: torch.Tensor, *_: Any) -> bool:
    _fail_in_bad_fork()
    return tensor.is_cpu and id(tensor.untyped_storage()) in host.pinned


def _pinned(tensor: torch.Tensor, *_: Any) -> torch.Tensor:
    _start()
    if not tensor.is_cpu:
        raise RuntimeError("Only dense CPU tensors can be pinned.")
    if _is_pinned(tensor):
        return tensor
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    elements = 1 + sum(max(0, size - 1) * stride for size, stride in steps)
    shared = mmap.mmap(-1, elements * tensor.element_size())
    copy = torch.frombuffer(shared, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())
    copy = copy.detach().copy_(tensor)
    host.pinned.add(key := id(copy.untyped_storage()))
    weakref.finalize(copy.untyped_storage(), host.pinned.discard, key)
    host.cached_bytes = max(host.cached_bytes, 2 ** math.ceil(math.log2(1 + copy.nbytes)))
    return copy


class _Module(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to CUDA."""

    def is_initialized(self) -> bool:
        return host.started_in == os.getpid()

    def _is_in_bad_fork(self) -> bool:
        return _is_in_bad_fork()

    def device_count(self) -> int:
        return len(cards)

    def get_device_properties(self, device: Any) -> Any:
        _start()
        return SimpleNamespace(uuid=_index(device), name=NAME, total_memory=hardware.memory_bytes)

    def get_rng_state(self, device: Any = None) -> torch.Tensor:
        _start()
        return torch.tensor([cards[_index(device)].draws])

    def set_rng_state(self, state: torch.Tensor, device: Any = None) -> None:
        cards[_index(device)].draws = int(state)

    def initial_seed(self) -> int:
        _start()
        return 0

    def manual_seed_all(self, seed: int) -> None:
        for card in cards:
            card.draws = 0

    def empty_cache(self) -> None:
        for card in cards:
            card.cached_bytes = card.used_bytes

    def empty_host_cache(self) -> None:
        host.cached_bytes = 0


def _answer_for_nvml() -> None:
    def by_uuid(uuid: str) -> Card:
        return cards[int(uuid.removeprefix("GPU-"))]

    vars(pynvml).update(
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: len(cards),
        nvmlDeviceGetHandleByIndex=cards.__getitem__,
        nvmlDeviceGetHandleByUUID=by_uuid,
        nvmlDeviceGetName=lambda card: NAME,
        nvmlDeviceGetUtilizationRates=lambda card: SimpleNamespace(gpu=card.utilization_percent()),
        nvmlDeviceGetMemoryInfo=lambda card: SimpleNamespace(used=card.cached_bytes),
    )


backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
_operations = torch.library.Library("aten", "IMPL")
_operations.impl("empty.memory_format", _empty, "PrivateUse1")
_operations.impl("empty_strided", _empty, "PrivateUse1")
torch.Tensor.pin_memory, torch.Tensor.is_pinned = _pinned, _is_pinned
torch._C._accelerator_synchronizeDevice = synchronize
_answer_for_nvml()
