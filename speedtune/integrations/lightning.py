"""A Lightning callback that tunes a fit's loaders against its real steps."""

from typing import Any

from speedtune.common import parsers
from speedtune.common.switch import is_disabled
from speedtune.errors import UsageError
from speedtune.script.hooks import Hooks

try:
    from lightning.pytorch import Callback
except ImportError:
    raise UsageError('TuneLoaders needs Lightning. Install it: pip install "lightning".') from None


class TuneLoaders(Callback):  # type: ignore[misc, unused-ignore]
    """Does for one Trainer what `speedtune run` does for a script."""

    def __init__(
        self, budget: float = 30, cache: bool = True, storage: Any = None, verbose: bool = True
    ) -> None:
        budget = parsers.budget(budget)
        self._options = {"budget": budget, "cache": cache, "storage": storage, "verbose": verbose}
        self._hooks: Hooks | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if not is_disabled():
            self._hooks = Hooks(**self._options)
            self._hooks.install()

    def teardown(self, *_: Any, **__: Any) -> None:
        if self._hooks:
            self._hooks.uninstall()
            self._hooks.registry.report()
            self._hooks = None

    on_exception = teardown

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_hooks": None}
