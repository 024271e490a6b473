"""The lines that `speedtune run` prints. Only rank 0 does."""

import sys

from speedtune.common.ranks import own_rank
from speedtune.settings import IN_LOADER, IN_PICK, Settings

_MEANINGS = {"native_threads": " (for BLAS, OpenMP and OpenCV)"}


class Announcer:
    def __init__(self, verbose: bool) -> None:
        self._verbose, self._said = verbose, set[str]()
        self._rank = 0

    def say(self, text: str, always: bool = False) -> None:
        self._rank = (
            self._rank or own_rank()
        )  # A script may leave its process group before it ends.
        if not self._rank and (always or self._verbose):
            print(f"speedtune: {text}", file=sys.stderr, flush=True)

    def once(self, text: str) -> None:
        """For notes and warnings, which --quiet keeps."""
        if text not in self._said:
            self._said.add(text)
            self.say(text, always=True)


def arguments(settings: Settings) -> str:
    """To paste into the call of DataLoader."""
    values = ((name, getattr(settings, name)) for name in IN_PICK if name in IN_LOADER)
    return ", ".join(f"{name}={value}" for name, value in values if value is not None)


def extras(settings: Settings) -> list[str]:
    names = sorted(settings.non_defaults().keys() - {*IN_LOADER, "sampling"})
    values = [f"{name}={getattr(settings, name)}{_MEANINGS.get(name, '')}" for name in names]
    if not values:
        return []
    return [f"with {' and '.join(values)}, which need{'s' * (len(values) == 1)} speedtune"]
