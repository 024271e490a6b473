"""Recognises a loader that a script makes anew, as for each epoch, so that it is tuned once."""

import collections
import weakref
from dataclasses import dataclass
from typing import Any

from speedtune.common.identity import outline
from speedtune.script.reviewer import Reviewer
from speedtune.script.settled import NoteKey


@dataclass(kw_only=True)
class KnownLoader:
    reviewer: Reviewer
    signature: str  # Of its first dataset.
    note_key: NoteKey | None
    latest_dataset: int = 0  # Its id, for as long as it lives.


class LoadersOfOneCall:
    """Those that the same lines made with the same settings. No look-up depends on their number.

    A loader goes on as a known one if it has that one's dataset, or a dataset with the same
    signature, or one that is built alike and takes the place of a dataset that is gone.
    """

    def __init__(self) -> None:
        self._by_dataset: dict[int, KnownLoader] = {}
        self._by_signature: dict[str, KnownLoader] = {}
        self._without_dataset = collections.defaultdict[str, list[KnownLoader]](list)  # By outline.

    def with_dataset(self, dataset: Any) -> KnownLoader | None:
        return self._by_dataset.get(id(dataset))

    def replaced_by(self, dataset: Any, dataset_signature: str) -> KnownLoader | None:
        known = self._by_signature.get(dataset_signature)
        if known or not self._without_dataset:
            return known
        orphans = self._without_dataset.get(outline(dataset), [])
        while orphans:
            known = orphans.pop()
            if self._by_dataset.get(known.latest_dataset) is not known:  # It has no newer one.
                return known
        return None

    def add(self, known: KnownLoader, dataset: Any) -> None:
        """`dataset` is the one that it has from now on."""
        self._by_signature[known.signature] = known
        try:
            gone = weakref.finalize(dataset, self._forget, id(dataset), outline(dataset))
        except TypeError:  # A list, which is known by its signature alone.
            return
        gone.atexit = False
        self._by_dataset[id(dataset)] = known
        known.latest_dataset = id(dataset)

    def _forget(self, dataset_id: int, dataset_outline: str) -> None:
        known = self._by_dataset.pop(dataset_id)
        orphans = self._without_dataset[dataset_outline]
        if known.latest_dataset == dataset_id and not (orphans and orphans[-1] is known):
            orphans.append(known)
