"""The names that pickles from earlier releases use for what has since moved."""

import importlib
import sys
from types import ModuleType
from typing import Any

_FORMER_LOADERS = "speedtune.engine.former_loaders"
# By the module that a pickle names: where each of its names is now.
_MOVED = {
    "speedtune.loading.config": {"Config": "speedtune.config"},
    "speedtune.loading.added_workers": {"start_watched": _FORMER_LOADERS},
    "speedtune.loading.kept_batches": {"KeptBatches": _FORMER_LOADERS},
    "speedtune.loading.seeding": {"Seeded": _FORMER_LOADERS},
    "speedtune.loading.reuse": {},
    "speedtune.loading.reuse.context": {"WorkerContext": _FORMER_LOADERS},
    "speedtune.loading.reuse.sample_cache": {"Cached": _FORMER_LOADERS},
}


class _FormerModule(ModuleType):
    """Imports a name's new home only when a pickle asks for that name."""

    def __getattr__(self, name: str) -> Any:
        homes = _MOVED[self.__name__]
        if name not in homes:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(homes[name]), name)


def register() -> None:
    """Lets pickle import the former modules."""
    for name in _MOVED:
        sys.modules[name] = _FormerModule(name)
