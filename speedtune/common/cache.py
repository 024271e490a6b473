"""The cache folder. A file there that is damaged, or can't be written, only costs time.

Every script under `speedtune run` imports this, so the slow imports wait until they are needed.
"""

import json
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import platformdirs

from speedtune.common.identity import hashed
from speedtune.errors import UsageError

T = TypeVar("T")


def cache_folder() -> str:
    return os.environ.get("SPEEDTUNE_CACHE_DIR") or platformdirs.user_cache_dir("speedtune")


def cache_path(kind: str, key: Any, suffix: str = ".json") -> Path:
    return Path(cache_folder(), f"{kind}-{hashed(key)}{suffix}")


def read_cached(path: Path, kind: type[T]) -> T | None:
    import cattrs

    with suppress(OSError, ValueError, cattrs.BaseValidationError):
        return cattrs.structure(json.loads(path.read_bytes()), kind)
    return None


def write_cached(path: Path, content: Any) -> str | None:
    """`content` is bytes or a dataclass. Returns why it could not be written, if so.

    Tunes that run at once can't damage each other's file.
    """
    from speedtune.common.files import write_atomically

    data = content if isinstance(content, bytes) else json.dumps(asdict(content)).encode()
    try:
        write_atomically(path, data)
    except UsageError as error:
        return str(getattr(error.__cause__, "strerror", error))
    return None
