"""The copy of a study in the user's Optuna storage. A storage that fails costs only that copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage

from speedtune.errors import UsageError
from speedtune.notices import Notice, redacted, warning


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")


class Storage:
    """`backend` is None where there is none, or once it has failed."""

    def __init__(self, place: str | None) -> None:
        self._place = place
        self.warnings = list[Notice]()
        self.backend: optuna.storages.BaseStorage | None = None
        if place and "://" in place:
            with self.opening():
                self.backend = optuna.storages.get_storage(place)
        elif place:
            with self.opening():
                Path(place).parent.mkdir(parents=True, exist_ok=True)
                # The default lock is a symbolic link, which needs a privilege on Windows. This one
                # has the same name, so it also keeps out a process that uses the default.
                lock = JournalFileOpenLock(place)
                self.backend = JournalStorage(JournalFileBackend(place, lock))

    @contextmanager
    def opening(self) -> Iterator[None]:
        """Before the first trial, a failure is most likely a wrong argument."""
        try:
            yield
        except Exception as error:
            raise UsageError(
                f"Can't open the storage {redacted(f'{self._place} ({_cause(error)})')}. "
                "Give a database URL or the path of a journal file."
            ) from None

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            place = redacted(f"{self._place or 'memory'} ({_cause(error)})")
            self.warnings.append(warning("study-not-stored", place=place))
            self.backend = None
