"""Tells the engine's events to the user of a marked loader, as warnings."""

import warnings

import torch

from speedtune.engine.events import Event, Note, Reverted
from speedtune.errors import SpeedtuneWarning
from speedtune.notices import DIFFERENCES, ROUNDING_DIFFERS, keeps_own_settings


class EventWarnings:
    """Gives each warning once, and none of the notes that the user has been `told`."""

    def __init__(self, told: tuple[str, ...] = ()) -> None:
        self._told = set(told)

    def __call__(self, event: Event) -> None:
        if isinstance(event, Reverted) and event.warn:
            self._warn(keeps_own_settings(event.reason.code, event.reason.text).text)
        elif isinstance(event, Note):
            is_about_seeded_runs = event.text in (*DIFFERENCES, ROUNDING_DIFFERS)
            if script_is_seeded() or not is_about_seeded_runs:
                self._warn(event.text)

    def _warn(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            warnings.warn(text, SpeedtuneWarning, stacklevel=1)


def script_is_seeded() -> bool:
    return torch.initial_seed() < 2**32  # torch's own seeds have 64 bits.
