"""Hooks into DataLoader. This runs while a script imports torch, so it imports little itself."""

import functools
from typing import Any

from speedtune.script.call_sites import MADE_AT, callers


class Hooks:
    """While installed, each loader notes where it was made, and a registry sees each epoch."""

    def __init__(self, **options: Any) -> None:
        from torch.utils.data import DataLoader

        self._class: Any = DataLoader
        self._options, self._stock = options, (DataLoader.__init__, DataLoader.__iter__)

    @functools.cached_property
    def registry(self) -> Any:
        """Imported on first use, since it needs all of torch."""
        from speedtune.script.registry import LoaderRegistry

        return LoaderRegistry(self._stock[1], **self._options)

    def install(self) -> None:
        init, iterate = self._stock
        if hasattr(iterate, "watched"):  # As by a callback under `speedtune run`.
            return

        @functools.wraps(init)
        def noting_init(loader: Any, *args: Any, **kwargs: Any) -> None:
            init(loader, *args, **kwargs)
            vars(loader)[MADE_AT] = callers()

        @functools.wraps(iterate)
        def watching_iter(loader: Any) -> Any:
            return self.registry.iterate(loader)

        vars(watching_iter)["watched"] = True
        self._class.__init__, self._class.__iter__ = noting_init, watching_iter

    def uninstall(self) -> None:
        self._class.__init__, self._class.__iter__ = self._stock
