"""Whether the data is the same with fewer native threads, which can change how sums round."""

from collections.abc import Sequence
from typing import Any

import torch

from speedtune._compat.dataloader import Loader
from speedtune.isolation.read_samples import read_one
from speedtune.machine.native_threads import NativeThreads
from speedtune.state.digests import sample_digest
from speedtune.state.random_state import RandomState
from speedtune.state.shared_state import find_shared_state


def is_same_with_limit(
    loader: Loader, keys: Sequence[Any], batch: Sequence[Any], limit: int
) -> bool:
    """For a child. It compares the samples at `keys`, and a `batch` of others once collated."""
    torch.set_num_threads(1)  # As in a worker.
    random_state = RandomState(find_shared_state(loader).generators)

    def digests() -> list[bytes]:
        random_state.restore()
        found = [sample_digest(read_one(loader, key)) for key in keys]
        if batch:
            found.append(sample_digest(loader.collate_fn([read_one(loader, key) for key in batch])))
        return found

    unlimited = digests()
    NativeThreads().limit_to(limit)
    return digests() == unlimited
