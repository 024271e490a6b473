"""Lists and reads the files under an fsspec URL."""

import os
import random
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import tenacity

from speedtune.errors import SpeedtuneError, UsageError
from speedtune.notices import redacted

T = TypeVar("T")
ATTEMPTS = 4
PATIENCE_SECONDS = 20  # For a busy server. This is the longest back-off of the AWS SDKs.
_LONGEST_PAUSE = 4
_SECRET_WORDS = ("key", "secret", "token", "password")
_S3_CONFIG = {
    "connect_timeout": 2,
    "read_timeout": 15,
    "retries": {"total_max_attempts": 1},  # Ours are the only retries.
    "max_pool_connections": 64,
}
_NO_CREDENTIALS = ("NoCredentialsError", "PartialCredentialsError")
_BUSY = r"Slow ?Down|Throttl|Too ?Many|Unavailable|InternalError|RequestLimit|\b(429|50[0234])\b"


class _Unreachable(Exception):
    """Another attempt may succeed. With `is_passing`, a much later one may too."""

    def __init__(self, cause: str, is_passing: bool) -> None:
        super().__init__(cause)
        self.is_passing = is_passing


def _gives_up(state: tenacity.RetryCallState) -> bool:
    error: Any = state.outcome and state.outcome.exception()
    is_patient = error.is_passing and state.idle_for < PATIENCE_SECONDS
    return state.attempt_number >= ATTEMPTS and not is_patient


def _pause(state: tenacity.RetryCallState) -> float:
    """tenacity's own jitter would draw from the user's seeded `random`."""
    return random.SystemRandom().uniform(0, min(_LONGEST_PAUSE, 0.1 * 2**state.attempt_number))


class Store:
    """Each process makes its own client, on first use."""

    def __init__(self, url: str, options: Mapping[str, Any] | None = None) -> None:
        if "?" in url:
            raise UsageError(
                f"{redacted(url)} has a query, so no path can follow it. Pass tokens through "
                "storage_options or fsspec's variables."
            )
        self._url, self._options = url, dict(options or {})
        self._clients: dict[int, tuple[Any, str]] = {}  # Keeps a parent's: closing could block.
        self._locks: dict[int, threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._url, self._options)

    def _connect(self) -> tuple[Any, str]:
        options, is_s3 = self._options, self._url.startswith(("s3://", "s3a://"))
        if is_s3:
            options = {**options, "config_kwargs": _S3_CONFIG | options.get("config_kwargs", {})}
        try:
            from fsspec import url_to_fs

            client, path = url_to_fs(self._url, skip_instance_cache=True, **options)
        except ImportError as error:
            hint = 'In a clone of speedtune, run pip install ".[remote]".' * is_s3
            raise UsageError(f"Can't open {self.name}: {error}. {hint}".strip()) from None
        except (TypeError, ValueError) as error:
            cause = self._cause(error)
            raise UsageError(f"Can't open {self.name}: {cause}. Check the URL.") from None
        if is_s3:
            client.retries = client.max_concurrency = 1  # Or each read first asks for the size.
            client.connect()  # Now, or else each thread's first read would make a connection pool.
        return client, path.rstrip("/")

    def _client(self) -> tuple[Any, str]:
        if (pid := os.getpid()) not in self._clients:
            with self._locks.setdefault(pid, threading.Lock()):
                if pid not in self._clients:
                    self._clients[pid] = self._connect()
        return self._clients[pid]

    @property
    def name(self) -> str:
        return redacted(self._url).rstrip("/")

    def _cause(self, error: BaseException) -> str:
        """The error's text without any credential, which servers and clients like to quote."""
        text = redacted(f"{type(error).__name__}: {error}".replace(self._url, self.name))
        scopes = [self._options, self._options.get("client_kwargs", {})]
        scopes.append({k: v for k, v in os.environ.items() if k.startswith(("AWS_", "FSSPEC_"))})
        scopes += [{"password": each} for each in re.findall(r"://([^@]*:[^@]*)@", self._url)]
        for name, value in (pair for scope in scopes for pair in scope.items()):
            if isinstance(value, str) and value and any(w in name.lower() for w in _SECRET_WORDS):
                text = text.replace(value, "***")
        return text.rstrip(".")

    def _attempt(self, what: str, action: Callable[[], T], has_answered: bool) -> T:
        try:
            return action()
        except SpeedtuneError:
            raise
        except FileNotFoundError:
            raise UsageError(f"There is no {what}. Check the bucket and the path.") from None
        except Exception as error:
            cause = self._cause(error)
            if isinstance(error, PermissionError) or type(error).__name__ in _NO_CREDENTIALS:
                raise UsageError(
                    f"No access to {what} ({cause}). Set or check the credentials; for S3 "
                    "these are AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
                ) from None
            is_busy = re.search(_BUSY, f"{error} {error.__cause__}")
            # A server that has answered before is likely to come back.
            is_cut_off = has_answered and re.search("Connect|Timeout", type(error).__name__)
        raise _Unreachable(cause, bool(is_busy or is_cut_off))

    def _retried(self, what: str, action: Callable[[], T], has_answered: bool) -> T:
        retry = tenacity.retry_if_exception_type(_Unreachable)
        try:
            retrying = tenacity.Retrying(stop=_gives_up, wait=_pause, retry=retry)
            result: T = retrying(self._attempt, what, action, has_answered)
            return result
        except tenacity.RetryError as error:
            last = error.last_attempt
        raise UsageError(
            f"Can't reach {what} after {last.attempt_number} attempts ({last.exception()}). "
            "Check the endpoint, the URL and the network, or read with fewer workers."
        )

    def paths(self) -> list[str]:
        """Every file, relative to the URL."""

        def find() -> list[str]:
            client, root = self._client()
            found = [path[len(root) :].lstrip("/") for path in client.find(root)]
            if not found:
                client.ls(root)  # Raises what `find` hides, such as a missing bucket.
            with suppress(AttributeError):
                client.dircache.clear()
            return found

        return self._retried(self.name, find, False)

    def read(self, path: str) -> bytes:
        def fetch() -> Any:
            client, root = self._client()
            return client.cat_file(f"{root}/{path}")

        return bytes(self._retried(f"{self.name}/{path}", fetch, True))
