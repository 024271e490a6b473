"""Every setting that a study can search, declared once. CONTRIBUTING.md shows how to add one."""

from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any

from speedtune.common.parsers import Parser, boolean, one_of, optional, whole

BY_LENGTH = ("bucket", "tokens")
GROUPED = (*BY_LENGTH, "block")
SAMPLINGS = ("sequential", "random", *GROUPED)
_WORKERS = (0, 1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 40, 48, 64, 80, 96, 128, 160, 192, 256)
_DOUBLINGS = (1, 2, 4, 8, 16, 32)
_BOTH = (False, True)


@dataclass(frozen=True)
class Setting:
    """A row of the table. Parsing, files, ranges, the study and the reports all follow from it."""

    default: Any
    parse: Parser
    heading: str
    auto: tuple[Any, ...] = ()  # What "auto" searches, unless the machine or the data narrow it.
    derived: bool = False  # speedtune works it out, so it is no argument.
    in_loader: bool = False  # DataLoader has an argument of this name.
    searched_by_default: bool = False  # Left out, it is "auto". `speedtune run` searches it too.
    changes_training: bool = False  # Another value has to gain more to win.
    needs_workers: bool = False  # Without workers it has nothing to gain, so it is not varied.
    shapes_batches: bool = False  # Each value makes other batches, and gets its own probe.
    distance: float = 1.0  # How much less a measurement says after a doubling, or another value.


def _row(*values: Any, **flags: Any) -> Any:
    return field(default=values[0], metadata={"row": Setting(*values, **flags)})


@dataclass(frozen=True)
class Settings:
    """One point in the search space. Settings that mean the same compare equal."""

    num_workers: int = _row(
        0, whole(0), "workers", _WORKERS, in_loader=True, searched_by_default=True
    )
    prefetch_factor: int | None = _row(
        None, optional(whole(1)), "prefetch", _DOUBLINGS,
        in_loader=True, searched_by_default=True, distance=1 / 16,
    )  # fmt: skip
    pin_memory: bool = _row(
        False, boolean, "pin", _BOTH,
        in_loader=True, searched_by_default=True, needs_workers=True, distance=1.5,
    )  # fmt: skip
    batch_size: int | None = _row(  # With `tokens`, the mean size that the budget stands for.
        1, optional(whole(1)), "batch",
        in_loader=True, changes_training=True, shapes_batches=True, distance=1 / 1.5,
    )  # fmt: skip
    sampling: str | None = _row(  # None: the user's own sampler or stream sets the order.
        None, optional(one_of(SAMPLINGS)), "sampling", SAMPLINGS,
        changes_training=True, shapes_batches=True,
    )  # fmt: skip
    token_budget: int | None = _row(
        None, optional(whole(1)), "tokens", derived=True, shapes_batches=True, distance=0
    )
    persistent_workers: bool = _row(
        False, boolean, "persist", _BOTH,
        in_loader=True, changes_training=True, needs_workers=True, distance=0.5,
    )  # fmt: skip
    in_order: bool = _row(
        True, boolean, "in order", (True, False),
        in_loader=True, changes_training=True, needs_workers=True, distance=0.5,
    )  # fmt: skip
    fetch_threads: int = _row(1, whole(1), "threads", _DOUBLINGS)
    batch_indexing: bool = _row(
        False, boolean, "indexed", derived=True, shapes_batches=True, distance=1.5
    )
    _: KW_ONLY  # New rows go below, so that Config's positional arguments keep their places.
    reuse_buffers: bool = _row(
        False, boolean, "reuse", _BOTH, searched_by_default=True, needs_workers=True
    )
    sample_cache: bool = _row(  # It would change training if the data changed.
        False, boolean, "cache", _BOTH, changes_training=True, shapes_batches=True, distance=2
    )
    native_threads: int | None = _row(  # The most that BLAS, OpenMP and OpenCV use in a worker.
        None, optional(whole(1)), "native threads", derived=True, needs_workers=True, distance=2
    )
    keep_workers: bool = _row(  # Between epochs, where they load as new ones would.
        False, boolean, "keep", derived=True, needs_workers=True
    )
    fuse_transforms: bool = _row(False, boolean, "fuse", _BOTH, searched_by_default=True)

    def __post_init__(self) -> None:
        # DataLoader rejects these without workers.
        workers = self.num_workers > 0
        object.__setattr__(self, "prefetch_factor", self.prefetch_factor or 2 if workers else None)
        object.__setattr__(self, "persistent_workers", self.persistent_workers and workers)
        object.__setattr__(self, "native_threads", self.native_threads if workers else None)
        object.__setattr__(self, "keep_workers", self.keep_workers and workers)
        if self.sampling != "tokens":
            object.__setattr__(self, "token_budget", None)

    @property
    def batching(self) -> "Settings":
        """These settings without workers or threads: what decides the batches and their cost."""
        return Settings(**{name: getattr(self, name) for name in BATCHING})

    @property
    def queue_depth(self) -> int:
        return self.num_workers * (self.prefetch_factor or 0)

    def but(self, **changes: Any) -> "Settings":
        return replace(self, **changes)

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in TABLE}

    def non_defaults(self) -> dict[str, Any]:
        return {k: value for k, value in self.values().items() if value != TABLE[k].default}

    def describe(self) -> str:
        """The settings as arguments, without those at their defaults."""
        shown = {"num_workers": self.num_workers} | self.non_defaults()
        return ", ".join(f"{name}={value!r}" for name, value in shown.items())


TABLE: dict[str, Setting] = {each.name: each.metadata["row"] for each in fields(Settings)}
SEARCHABLE = {name: row.parse for name, row in TABLE.items() if not row.derived}
BATCHING = [name for name, row in TABLE.items() if row.shapes_batches]
# What `speedtune run` can change under a running loop, and so what a loader's pick holds.
IN_PICK = [
    name
    for name, row in TABLE.items()
    if row.searched_by_default
    or name in ("fetch_threads", "batch_indexing", "sample_cache", "native_threads", "keep_workers")
]
IN_LOADER = [name for name, row in TABLE.items() if row.in_loader]
