"""The settings that a study searches."""

from dataclasses import dataclass, fields, replace
from typing import Any

BY_LENGTH = ("bucket", "tokens")
GROUPED = (*BY_LENGTH, "block")
SAMPLINGS = ("sequential", "random", *GROUPED)


@dataclass(frozen=True)
class Settings:
    """One point in the search space. Settings that mean the same compare equal."""

    num_workers: int = 0
    prefetch_factor: int | None = None
    pin_memory: bool = False
    batch_size: int | None = 1  # With `tokens`, the mean size that the budget stands for.
    sampling: str | None = None  # None: the user's own sampler or stream sets the order.
    token_budget: int | None = None
    persistent_workers: bool = False
    in_order: bool = True
    fetch_threads: int = 1
    batch_indexing: bool = False

    def __post_init__(self) -> None:
        # DataLoader rejects these without workers.
        workers = self.num_workers > 0
        object.__setattr__(self, "prefetch_factor", self.prefetch_factor or 2 if workers else None)
        object.__setattr__(self, "persistent_workers", self.persistent_workers and workers)
        if self.sampling != "tokens":
            object.__setattr__(self, "token_budget", None)

    @property
    def batching(self) -> "Settings":
        """These settings without workers or threads: what decides the batches and their cost."""
        return Settings(
            batch_size=self.batch_size,
            sampling=self.sampling,
            token_budget=self.token_budget,
            batch_indexing=self.batch_indexing,
        )

    @property
    def queue_depth(self) -> int:
        return self.num_workers * (self.prefetch_factor or 0)

    def but(self, **changes: Any) -> "Settings":
        return replace(self, **changes)

    def values(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(Settings)}

    def describe(self) -> str:
        """The settings as arguments, without those at their defaults."""
        default = Settings().values()
        shown = {k: v for k, v in self.values().items() if k == "num_workers" or v != default[k]}
        return ", ".join(f"{name}={value!r}" for name, value in shown.items())
