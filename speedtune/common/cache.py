"""The cache folder. A file there that is damaged, or can't be written, only costs time.

Every script under `speedtune run` imports this, so the slow imports wait until they are needed.
"""

import dataclasses
import json
import logging
import os
from pathlib import Path
from typing import Generic, TypeVar

import platformdirs

from speedtune.common.identity import hashed
from speedtune.errors import UsageError

_log = logging.getLogger(__name__)

# Raise this when a cached decision, or the key that it is filed under, changes its meaning.
VERSION = 9

T = TypeVar("T")


def cache_folder() -> str:
    return os.environ.get("SPEEDTUNE_CACHE_DIR") or platformdirs.user_cache_dir("speedtune")


def cache_path(kind: str, key: object, suffix: str = ".json") -> Path:
    return Path(cache_folder(), f"{kind}-{hashed(key)}{suffix}")


def write_cached(path: Path, content: bytes) -> str | None:
    """Returns why it could not be written, if so. Jobs that run at once can't damage the file."""
    from speedtune.common.files import write_atomically

    try:
        write_atomically(path, content, durable=False)
    except UsageError as error:
        _log.debug("Nothing is cached. %s", error)
        return str(getattr(error.__cause__, "strerror", error))
    return None


class CacheEntry(Generic[T]):
    """One decision, filed under a key. It holds dataclasses and plain values, as JSON."""

    def __init__(self, kind: str, key: object, content_type: type[T]) -> None:
        self.path = cache_path(kind, [VERSION, key])
        self._content_type = content_type

    def read(self) -> T | None:
        """None if there is none, or if it is damaged."""
        try:
            document = json.loads(self.path.read_bytes())
        except (OSError, ValueError) as error:
            _log.debug("Not in the cache: %s (%s)", self.path.name, error)
            return None

        import cattrs

        try:
            return cattrs.structure(document, self._content_type)
        except (cattrs.BaseValidationError, AttributeError, TypeError, ValueError) as error:
            _log.debug("%s is damaged: %r", self.path, error)
            return None

    def write(self, content: T) -> str | None:
        """Returns why it could not be written, if so."""
        return write_cached(self.path, json.dumps(content, default=dataclasses.asdict).encode())
