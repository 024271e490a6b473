"""What the engine reports. It prints nothing itself: each entry point has its own way to tell."""

from dataclasses import dataclass
from typing import Literal

# For how long a reason to go back to the baseline holds.
Scope = Literal[
    "this run",  # It comes from how this run began, so a saved or cached pick stays.
    "this pick",  # The pick is taken back, and a later run may tune again.
    "every run",  # It would turn up too late again, so later runs must know it from the start.
]


@dataclass(frozen=True)
class Note:
    """The run differs from the baseline's in a way that is as good, such as in its random draws."""

    text: str


@dataclass(frozen=True)
class Reason:
    """Why a loader can't have other workers than its own. `text` continues "..., as"."""

    text: str
    code: str = "own-settings"  # That of the warning which tells it.


class WorkersLost(Exception):
    """Ends a wait for added workers. The text continues "a worker ..."."""

    def __init__(self, text: str, *, hangs: bool = False) -> None:
        super().__init__(text)
        self.hangs = hangs


@dataclass(frozen=True)
class Reverted:
    """The engine is back at the baseline's settings. Workers may still finish their epoch."""

    reason: Reason
    warn: bool
    scope: Scope


@dataclass(frozen=True)
class StreamCounted:
    """A stream gave so many batches in a whole epoch with the baseline's settings."""

    batches: int


Event = Note | Reverted | StreamCounted
