"""Whether the data is the same with fewer native threads, which can change how sums round."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch

from speedtune._compat.dataloader import Loader
from speedtune.isolation.read_samples import samples
from speedtune.loading.build import is_stream
from speedtune.loading.fetching import fetches_singly
from speedtune.machine.native_threads import NativeThreads
from speedtune.state.digests import sample_digest
from speedtune.state.random_state import seed_globals


def digests_with_limit(
    loader: Loader, keys: Sequence[Any], batch: Sequence[Any], limit: int | None
) -> list[bytes]:
    """For a new child. It covers the samples at `keys`, and a `batch` of others once collated."""
    torch.set_num_threads(1)  # As in a worker.
    seed_globals(0)
    threads = NativeThreads()

    def read(keys: Sequence[Any]) -> Iterator[Any]:
        threads.limit_to(limit)
        for sample in islice(samples(loader, keys), len(keys)):
            yield sample
            threads.limit_to(limit)  # Loading may have imported a library.

    found = [*map(sample_digest, read(keys))]
    if batch:
        dataset: Any = loader.dataset
        is_whole = not (is_stream(loader) or fetches_singly(dataset))
        rows = dataset.__getitems__(batch) if is_whole else [*read(batch)]
        found.append(sample_digest(loader.collate_fn(rows)))
    return found
