"""Messages between the ranks of a process group while they tune.

They go through the group's key-value store, not through collectives. So every wait can end, none
can pair up with a collective in the user's step, and any backend will do.
"""

import pickle
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from speedtune._compat.torch_state import process_group_store
from speedtune.errors import Unmeasurable

_OUTCOME = "outcome"
T = TypeVar("T")


class TuningEnded(BaseException):
    """Some rank has ended the work, and `RankChannel.settle` tells how."""


class RankChannel:
    """All ranks make the same calls in the same order, each wait lasting at most `patience`."""

    def __init__(self, name: str, patience: float) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.patience = patience
        self._turn = 0
        store = process_group_store()
        while True:  # Skips the meetings that the others gave up on before this rank came.
            meeting = store.add(f"speedtune/{name}/rank{self.rank}", 1)
            prefix = f"speedtune/{name}/{meeting}"
            self._store = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
            if not self._store.check([_OUTCOME]):
                break

    def _wait(self, key: str, meanwhile: Callable[[float], None] | None = None) -> bytes:
        began = time.perf_counter()
        while not self._store.check([key]):
            waited = time.perf_counter() - began
            if self._store.check([_OUTCOME]) and not self._store.check([key]):
                raise TuningEnded
            if waited > self.patience:
                raise Unmeasurable(
                    f"the other ranks gave no answer for {self.patience:g} s. In a process group, "
                    "every rank has to make the same call."
                )
            if meanwhile:
                meanwhile(waited)
            time.sleep(min(0.005, 5e-5 + waited / 20))
        return bytes(self._store.get(key))

    def _next_key(self) -> str:
        self._turn += 1
        return str(self._turn)

    def gather(self, value: Any, everywhere: bool = True) -> list[Any]:
        """Each rank's value. Without `everywhere`, only rank 0 waits for them and gets them."""
        key = self._next_key()
        self._store.set(f"{key}/{self.rank}", pickle.dumps(value))  # type: ignore[arg-type]
        if self._store.add(f"{key}/count", 1) == self.size:  # This rank is the last one.
            self._store.set(key, "whole")
        if self.rank and not everywhere:
            return []
        self._wait(key)
        return [pickle.loads(self._store.get(f"{key}/{rank}")) for rank in range(self.size)]

    def broadcast(self, value: Any = None) -> Any:
        """Rank 0's value."""
        key = self._next_key()
        if self.rank:
            return pickle.loads(self._wait(key))
        self._store.set(key, pickle.dumps(value))  # type: ignore[arg-type]
        return value

    def combine(self, value: Any, merge: Callable[[list[Any]], T]) -> T:
        """Rank 0's `merge` of each rank's value. It leaves no keys behind, so it can be called for
        as long as a job runs."""
        values = self.gather(value, everywhere=False)
        gathered = str(self._turn)
        merged: T = self.broadcast(None if self.rank else merge(values))
        used = [f"{gathered}/{self.rank}"]
        if not self.rank:  # All have read the last call's result, or they would not have come.
            used += [gathered, f"{gathered}/count", str(self._turn - 2)]
        for key in used:
            self._store.delete_key(key)
        return merged

    def end(self) -> None:
        """Ends the meeting without waiting for the others."""
        self._store.compare_set(_OUTCOME, "", pickle.dumps((self.rank, None)))  # type: ignore[arg-type]

    def highest(self, level: int, meanwhile: Callable[[float], None] | None = None) -> int:
        """The highest of the ranks' levels, from 0 to 2. Cheap enough to call before each step."""
        key = self._next_key()
        base = self.size + 1
        total = self._store.add(f"{key}/count", 1 + (base**level if level else 0))
        if total % base != self.size:
            return int(self._wait(key, meanwhile))
        found = (total >= base) + (total >= base**2)
        self._store.set(key, str(found))
        return found

    def settle(self, outcome: Any) -> tuple[int, Any]:
        """Ends the meeting. The first outcome offered holds for all; returns it, with its rank."""
        offer: Any = pickle.dumps((self.rank, outcome))
        rank, first = pickle.loads(self._store.compare_set(_OUTCOME, "", offer))
        self._store.add("left", 1)
        patience = time.perf_counter() + 1  # Rank 0 may hold the store, and exit next.
        while not self.rank and self._store.add("left", 0) < self.size:
            if time.perf_counter() > patience:
                break
            time.sleep(0.002)
        return rank, first
