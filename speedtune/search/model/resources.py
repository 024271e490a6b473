"""Whether a setting fits the machine for a whole epoch, with its queue full."""

from typing import NamedTuple

from speedtune.machine.limits import Limits
from speedtune.records.measurements import BatchWeight, Probe, Traits
from speedtune.settings import Settings

SHARED_MEMORY = "shared memory"
MEMORY = "memory"
DESCRIPTORS = "file descriptors"
USABLE = {SHARED_MEMORY: 0.95, MEMORY: 0.8, DESCRIPTORS: 0.9}  # Shares of what is free.


class Need(NamedTuple):
    resource: str
    amount: float

    @property
    def with_margin(self) -> float:
        return self.amount / USABLE[self.resource]

    def free(self, limits: Limits) -> float:
        if self.resource == DESCRIPTORS:
            return limits.open_files
        return limits.memory_bytes if self.resource == MEMORY else limits.shared_memory_bytes

    def met(self, limits: Limits) -> bool:
        return self.with_margin <= self.free(limits)


def needs(
    settings: Settings, probe: Probe, traits: Traits, worker_bytes: int, always_reuses: bool = False
) -> list[Need]:
    samples = traits.epoch_samples
    epoch_batches = int(samples / probe.run.samples_per_batch) + 1 if samples else None
    return needs_for(settings, probe.weight, epoch_batches, traits, worker_bytes, always_reuses)


def needs_for(
    settings: Settings,
    weight: BatchWeight,
    epoch_batches: int | None,
    traits: Traits,
    worker_bytes: int = 0,
    always_reuses: bool = False,
) -> list[Need]:
    """Reused buffers take no room in /dev/shm. That counts only if the user has asked for them,
    since otherwise the workers and the prefetch may be copied into a stock DataLoader."""
    workers = settings.num_workers
    samples = traits.epoch_samples or 0
    if not workers:
        return []
    batches = settings.queue_depth + 2  # The step holds one, and the one before may linger.
    batches = min(batches, epoch_batches or batches)
    copied = min(traits.copy_bytes_per_sample * samples / workers, traits.heap_bytes)
    if settings.persistent_workers and traits.copy_bytes_per_sample:
        copied = min(traits.copy_bytes_per_sample * samples, traits.heap_bytes)
    each = max(worker_bytes, traits.worker_memory_bytes + weight.batch_bytes) + copied
    # The pin thread moves each batch out of shared memory as it arrives.
    unpinned = min(batches, workers + 2) if settings.pin_memory and weight.pinned_bytes else batches
    held = unpinned
    if settings.reuse_buffers:  # Each worker keeps as many as it has ever needed at once.
        held = min(batches, unpinned + workers) + workers
    queue = batches * (weight.batch_bytes - weight.shared_bytes) + held * weight.shared_bytes
    queue += batches * weight.pinned_bytes * settings.pin_memory
    memory = workers * each + queue + traits.leak_bytes_per_sample * samples
    shared = unpinned * weight.shared_bytes * (not always_reuses) + 2**19
    # A worker costs the caller two pipes, and each queued tensor holds a descriptor, unless it
    # comes in a buffer, for which each worker has a socket.
    queued = unpinned * weight.tensors * traits.tensors_hold_descriptors
    descriptors = 16 + 4 * workers + (workers if settings.reuse_buffers else queued)
    return [Need(SHARED_MEMORY, shared), Need(MEMORY, memory), Need(DESCRIPTORS, descriptors)]
