"""A stream that packs, filters or counts its samples gives others with other workers."""

import collections
import itertools
import random

import pytest
from helpers import codes
from simulation import simulate
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

pytestmark = pytest.mark.slow


class Documents(IterableDataset):
    def __init__(self, samples_of):
        self.samples_of = samples_of

    def __iter__(self):
        info = get_worker_info()
        mine = range(2000)[info.id :: info.num_workers] if info else range(2000)
        return self.samples_of([*range(10 * index, 10 * index + 7)] for index in mine)


def packs_by_slices(documents):
    buffer = []
    for tokens in documents:
        buffer += tokens
        while len(buffer) >= 16:
            block, buffer = buffer[:16], buffer[16:]
            yield block


def packs_one_by_one(documents):
    block = []
    for tokens in documents:
        for token in tokens:
            block.append(token)
            if len(block) == 16:
                yield {"ids": tuple(block)}
                block = []


def cuts_each_document(documents):
    for document in documents:
        tokens = []
        tokens.extend(document)
        yield tokens[:4]


def shuffles(documents):
    buffer = []
    for tokens in documents:
        buffer.extend(tokens)
        if len(buffer) > 50:
            random.shuffle(buffer)
            yield from buffer[:25]
            yield buffer.pop()
            del buffer[:25]
    yield from buffer


def drops_repeats(documents):
    seen = set()
    for tokens in documents:
        if tokens[0] % 15000 in seen:
            continue
        seen.add(tokens[0] % 15000)
        yield tokens


def caps_each_class(documents):
    given = collections.Counter()
    for tokens in documents:
        if given[tokens[0] % 3] < 500:
            given[tokens[0] % 3] += 1
            yield tokens


def stops_at_a_limit(documents):
    count = 0
    for tokens in documents:
        yield tokens
        count += 1  # noqa: SIM113
        if count >= 1500:
            return


def stops_by_enumerate(documents):
    for count, tokens in enumerate(documents):
        if count >= 1500:
            break
        yield tokens


def edits_each_record(documents):
    while tokens := next(documents, None):
        record = list(tokens)
        if record[0] < 0:
            continue
        record[1] = 0
        yield record


def gives_a_range(documents, start=0, end=7):
    yield from documents
    place = start
    while place < end:
        yield [place] * 7
        place += 1


def stops_at_its_share_of_a_limit(documents):
    info = get_worker_info()
    count, limit = 0, 1680 // (info.num_workers if info else 1)
    for tokens in documents:
        yield tokens
        count += 1  # noqa: SIM113
        if count >= limit:
            return


def shuffles_by_swapping(documents):
    buffer = []
    for tokens in documents:
        if len(buffer) < 50:
            buffer.append(tokens)
            continue
        place = random.randrange(50)
        yield buffer[place]
        buffer[place] = tokens
    yield from buffer


def keeps_a_cache(documents):
    squares = {}
    for tokens in documents:
        if tokens[0] % 7 not in squares:
            squares[tokens[0] % 7] = (tokens[0] % 7) ** 2
        yield [*tokens, squares[tokens[0] % 7]]


@pytest.mark.parametrize(
    "samples_of",
    [
        packs_by_slices,
        packs_one_by_one,
        drops_repeats,
        caps_each_class,
        stops_at_a_limit,
        stops_by_enumerate,
    ],
)
def test_a_stream_that_depends_on_earlier_samples_keeps_its_one_reader(samples_of):
    result = simulate(DataLoader(Documents(samples_of), 8))
    assert result.config.num_workers <= 1 and codes(result) == {"stream-batch-count"}
    assert samples_of.__name__ in result.warnings[0]


@pytest.mark.parametrize(
    "samples_of",
    [
        cuts_each_document,
        shuffles,
        shuffles_by_swapping,
        keeps_a_cache,
        stops_at_its_share_of_a_limit,
        edits_each_record,
        gives_a_range,
    ],
)
def test_other_buffers_get_workers(samples_of):
    result = simulate(DataLoader(Documents(samples_of), 8))
    assert result.config.num_workers > 1 and not codes(result)


class Endless(Documents):
    def __iter__(self):
        while True:
            yield from super().__iter__()


def test_a_stream_with_several_workers_keeps_them_unless_it_has_no_last_batches():
    result = simulate(DataLoader(Documents(iter), 8, num_workers=2))
    assert result.config.num_workers == max(trial.num_workers for trial in result.trials) == 2
    assert codes(result) == {"stream-batch-count"}
    result = simulate(DataLoader(Endless(iter), 8, num_workers=2))
    assert max(trial.num_workers for trial in result.trials) > 2 and not codes(result)


@pytest.mark.alone  # The count is cut short unless its child has a quarter of a core.
@pytest.mark.parametrize("files", [1, 3])
def test_an_endless_stream_gets_no_worker_that_would_loop_over_no_files(files):
    class Repeating(IterableDataset):
        def __iter__(self):
            info = get_worker_info()
            while True:
                for file in range(files)[info.id :: info.num_workers] if info else range(files):
                    yield from range(1000 * file, 1000 * file + 1000)

    result = simulate(DataLoader(Repeating(), 8))
    assert max(trial.num_workers for trial in result.trials) == files
    assert not codes(result)


class Sliced(Documents):
    def __iter__(self):
        return itertools.islice(super().__iter__(), 1500)


class Unique(Documents):
    def __init__(self, samples_of):
        self.samples_of, self.seen = samples_of, set()

    def __iter__(self):
        self.seen.clear()
        for tokens in super().__iter__():
            if tokens[0] % 15000 not in self.seen:
                self.seen.add(tokens[0] % 15000)
                yield tokens


class MayEnd(Documents):
    def __iter__(self):
        if self.samples_of:
            yield from super().__iter__()
            return
        while True:
            yield from super().__iter__()


@pytest.mark.parametrize(("kind", "own"), [(Sliced, 0), (Unique, 0), (MayEnd, 2)])
def test_the_same_holds_for_a_streams_own_method(kind, own):
    result = simulate(DataLoader(kind(iter), 8, num_workers=own))
    assert result.config.num_workers <= max(1, own) and "stream-batch-count" in codes(result)
