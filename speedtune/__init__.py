"""Finds the fastest DataLoader settings for your data, model and machine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from speedtune.api import auto, tune
    from speedtune.errors import SpeedtuneError, SpeedtuneWarning
    from speedtune.loading.config import Config, load
    from speedtune.loading.padding import PadCollate
    from speedtune.sources.images import ImageFolder
    from speedtune.tuning.result import Result

__version__ = "0.1.0"
__all__ = [
    "Config",
    "ImageFolder",
    "PadCollate",
    "Result",
    "SpeedtuneError",
    "SpeedtuneWarning",
    "auto",
    "load",
    "tune",
]

# Resolved on first use, so that `speedtune --help` imports no torch and `load` no Optuna.
_HOMES = {
    "Config": "loading.config",
    "ImageFolder": "sources.images",
    "PadCollate": "loading.padding",
    "Result": "tuning.result",
    "SpeedtuneError": "errors",
    "SpeedtuneWarning": "errors",
    "auto": "api",
    "load": "loading.config",
    "tune": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'speedtune' has no attribute {name!r}")
    return getattr(import_module(f"speedtune.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
