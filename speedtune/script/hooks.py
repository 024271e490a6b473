"""Hooks into DataLoader. This runs before a script imports torch, so it imports little itself."""

import functools
from typing import Any

import wrapt

from speedtune.common.garbage import no_collection
from speedtune.script.call_sites import is_ours, note_origin
from speedtune.script.settled import SettledLoaders

TORCHDATA = "torchdata.stateful_dataloader"


class Hooks:
    """While installed, each loader notes where it was made, and a registry sees each epoch."""

    def __init__(self, **options: Any) -> None:
        self._options, self._settled = options, SettledLoaders(options)
        self._replaced: list[tuple[type, str, Any]] = []

    @functools.cached_property
    def registry(self) -> Any:
        """Imported on first use, since it needs all of torch."""
        with no_collection():
            from speedtune.script.registry import LoaderRegistry

        return LoaderRegistry(**self._options)

    def install(self) -> None:
        from torch.utils.data import DataLoader

        if not hasattr(DataLoader.__iter__, "watched"):  # As by a callback under `speedtune run`.
            self._hook(DataLoader, "__iter__")
            wrapt.register_post_import_hook(self.hook_torchdata, TORCHDATA)

    def hook_torchdata(self, module: Any) -> None:
        """Its loader calls neither of DataLoader's methods. It may be only half imported yet."""
        if len(self._replaced) == 2 and hasattr(module, "StatefulDataLoader"):
            from speedtune._compat import dataloader, torchdata

            self._hook(torchdata.stateful_class(), dataloader.START)

    def _hook(self, kind: Any, start: str) -> None:
        init, iterate = kind.__init__, getattr(kind, start)

        @functools.wraps(init)
        def noting_init(loader: Any, *args: Any, **kwargs: Any) -> None:
            init(loader, *args, **kwargs)
            if self._replaced:
                note_origin(loader)

        @functools.wraps(iterate)
        def watching_iter(loader: Any) -> Any:
            if not self._replaced:
                return iterate(loader)

            def hand_over(running: Any) -> Any:
                return self.registry.iterate(loader, iterate, running)

            is_plain = start == "__iter__" and not is_ours(loader)
            epoch = self._settled.iterate(loader, iterate, hand_over) if is_plain else None
            return self.registry.iterate(loader, iterate) if epoch is None else epoch

        vars(watching_iter)["watched"] = True
        for name, hook in (("__init__", noting_init), (start, watching_iter)):
            self._replaced.append((kind, name, hook))
            setattr(kind, name, hook)

    def uninstall(self) -> None:
        """A hook that another has been put around stays, and does nothing from now on."""
        while self._replaced:
            kind, name, hook = self._replaced.pop()
            if getattr(kind, name) is hook:
                setattr(kind, name, hook.__wrapped__)
