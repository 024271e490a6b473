"""`reuse_buffers` on real DataLoaders: the same batches, in memory that is never taken back."""

import collections
import copy
import dataclasses
import gc
import itertools
import multiprocessing
import os
import pickle
import resource
import signal
import subprocess
import time
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from socket import SOCK_SEQPACKET, socketpair

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchvision import tv_tensors

import speedtune
from speedtune.loading.buffers import packing
from speedtune.loading.buffers.pool import Borrower, Pool

LARGE = packing.LENT_BYTES // 4  # Of float32 values.
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Box:
    content: object


@pytest.fixture(autouse=True)
def one_thread():
    """torch's threads would spin against the workers."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def reusing(dataset, batch_size=2, workers=2, **arguments):
    config = speedtune.Config(num_workers=workers, batch_size=batch_size, reuse_buffers=True)
    return config.loader(dataset, **arguments)


def assert_same(ours, stock):
    assert type(ours) is type(stock)
    if isinstance(stock, torch.Tensor):
        about = ("dtype", "shape", "layout", "requires_grad")
        assert [getattr(ours, name) for name in about] == [getattr(stock, name) for name in about]
        assert stock.is_sparse or ours.stride() == stock.stride()
        flat = (
            torch.empty(t.shape, dtype=t.dtype).copy_(t.detach().to_dense()) for t in (ours, stock)
        )
        assert torch.equal(*(each.reshape(-1).view(torch.uint8) for each in flat))
    elif isinstance(stock, np.ndarray):
        assert (ours.dtype, ours.shape, ours.strides) == (stock.dtype, stock.shape, stock.strides)
        assert ours.tobytes() == stock.tobytes() and ours.flags.writeable
    elif isinstance(stock, dict):
        assert_same(list(ours.items()), list(stock.items()))
    elif isinstance(stock, list | tuple):
        for one, other in zip(ours, stock, strict=True):
            assert_same(one, other)
    elif isinstance(stock, Box):
        assert_same(ours.content, stock.content)
    else:
        assert ours == stock


DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.complex128]
SHAPES = [(), (0, 4), (3,), (2, 5), (2, 3, 4), (90, 70), (LARGE // 512 + 1, 512)]
VIEWS = {
    "whole": lambda t: t,
    "transposed": lambda t: t.permute([*reversed(range(t.ndim))]),
    "tail": lambda t: t[len(t) - 1 :] if t.ndim and len(t) else t,
    "column": lambda t: t[..., 1] if t.ndim else t,
    "expanded": lambda t: t.expand(2, *t.shape),
    "overlapping": lambda t: (t[1:], t[:-1], t) if t.ndim else t,
    "subclass": lambda t: tv_tensors.Mask(t) if t.ndim > 1 else t,
    "array": lambda t: t.numpy() if t.dtype != torch.bfloat16 else t,
    "fortran": lambda t: t.numpy().T if t.dtype != torch.bfloat16 else t,
    "skipping array": lambda t: t.numpy()[::-2] if t.ndim and t.dtype != torch.bfloat16 else t,
    "leaf": lambda t: t.requires_grad_(t.is_floating_point()),
    "sparse": lambda t: t.to_sparse() if t.dtype == torch.int64 and t.numel() < 99 else t,
}
CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "dict": lambda parts: {str(at): part for at, part in enumerate(parts)},
    "ordered": lambda parts: collections.OrderedDict(enumerate(parts)),
    "named": lambda parts: Pair(parts[0], parts[1:]),
    "object": Box,
}


def structures(views, containers):
    leaves = st.tuples(*map(st.sampled_from, (views, DTYPES, SHAPES))) | st.sampled_from([7, "a"])
    return st.recursive(
        leaves,
        lambda parts: st.tuples(
            st.sampled_from(containers), st.lists(parts, min_size=1, max_size=3)
        ),
        max_leaves=6,
    )


def built(plan, luck):
    """Tensors are filled with random bits, which makes every kind of NaN."""
    if not isinstance(plan, tuple):
        return plan
    if plan[0] in CONTAINERS:
        return CONTAINERS[plan[0]]([built(part, luck) for part in plan[1]])
    view, dtype, shape = plan
    tensor = torch.empty(shape, dtype=dtype)
    bits = tensor.reshape(-1).view(torch.uint8).numpy()
    bits[:] = np.frombuffer(luck.bytes(len(bits)), np.uint8)
    return VIEWS[view](tensor)


@dataclasses.dataclass
class Generated:
    plan: object

    def __len__(self):
        return 11

    def __getitem__(self, index):
        return built(self.plan, np.random.default_rng(index))


def assert_same_epoch(dataset, **arguments):
    stock = list(DataLoader(dataset, 2, num_workers=1, **arguments))
    for ours, theirs in zip(reusing(dataset, workers=1, **arguments), stock, strict=True):
        assert_same(ours, theirs)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(structures(["whole", "transposed", "column", "subclass", "array"], [*CONTAINERS][:5]))
def test_default_batches_are_the_stock_loaders_bit_for_bit(plan):
    assert_same_epoch(Generated(plan))


@settings(max_examples=50, derandomize=True, deadline=None)
@given(structures([*VIEWS], [*CONTAINERS]))
def test_any_collate_functions_batches_are_the_stock_loaders_bit_for_bit(plan):
    assert_same_epoch(Generated(plan), collate_fn=tuple)


class Numbered:
    def __init__(self, count=40, size=LARGE):
        self.count, self.size = count, size

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.full((self.size,), float(index)), index


class NumberedStream(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return (Numbered()[at] for at in range(info.id, 40, info.num_workers))


def is_intact(values, labels):
    return bool((np.asarray(values) == labels.numpy()[:, None]).all())


def mapped_buffers():
    return Path("/proc/self/maps").read_text().count("speedtune-batch")


def test_a_long_epoch_runs_on_a_few_buffers_which_end_with_it():
    gc.collect()
    batches, addresses = iter(reusing(Numbered(200))), set()
    for values, labels in batches:
        assert is_intact(values, labels)
        addresses.add(values.data_ptr())
    del values
    assert len(addresses) <= 2 * 5 and not mapped_buffers()


@pytest.mark.parametrize(
    "keep",
    [lambda t: t, lambda t: t[:, 5:9], lambda t: t.numpy()[:, ::99], torch.from_dlpack],
    ids=["batch", "view", "array", "dlpack"],
)
def test_what_is_kept_is_never_overwritten_and_holds_no_descriptor(keep):
    loader, before = reusing(Numbered(300), persistent_workers=True), psutil.Process().num_fds()
    kept = [(keep(values), labels) for values, labels in loader]
    assert sum(1 for _ in loader) == 150 and psutil.Process().num_fds() < before + 20
    del loader
    assert all(is_intact(*batch) for batch in kept)


def test_kept_labels_hold_no_buffer():
    gc.collect()
    labels = [label for _, label in reusing(Numbered(100))]
    assert torch.cat(labels).tolist() == [*range(100)] and not mapped_buffers()


def test_two_storages_over_one_buffer_are_not_both_lent():
    def twice(samples):
        values, labels = torch.utils.data.default_collate(samples)
        return values, labels, values.numpy()

    assert all(is_intact(*kept) for kept in [b[:2] for b in reusing(Numbered(), collate_fn=twice)])


def test_an_array_outlives_the_move_of_its_tensor_to_shared_memory():
    kept = []
    for values, labels in reusing(Numbered()):
        kept.append((values.numpy(), torch.from_numpy(labels.numpy())))
        values.share_memory_(), labels.share_memory_()
    assert all(is_intact(*batch) for batch in kept) and kept[3][1].tolist() == [6, 7]


def test_a_subclass_with_a_context_of_its_own_still_goes_through_lightnings_rebuild():
    from lightning.fabric.utilities.data import _replace_dunder_methods
    from lightning.pytorch.utilities.data import _update_dataloader

    class Forking(DataLoader):
        def __init__(self, dataset, **arguments):
            super().__init__(dataset, multiprocessing_context="fork", **arguments)

    with _replace_dunder_methods(DataLoader, "dataset"):
        loader = reusing(Forking(Numbered(8), batch_size=2, num_workers=1))
    assert _update_dataloader(loader, range(4)).num_workers == 2


def test_a_batch_that_only_a_forked_child_holds_is_not_overwritten():
    batches, go = iter(reusing(Numbered(), workers=1)), multiprocessing.Event()
    held = [next(batches)]
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(not (go.wait() and (held[0][0].numpy()[1] == 1).all()))
    )
    child.start()
    held.clear()
    assert all(is_intact(*batch) for batch in batches)
    go.set()
    child.join()
    assert child.exitcode == 0


def test_a_batch_that_the_collate_function_keeps_is_not_overwritten():
    earlier = []

    def with_the_first(samples):
        earlier.append(torch.utils.data.default_collate(samples))
        return earlier[-1], earlier[0]

    for batch, first in reusing(Numbered(), workers=1, collate_fn=with_the_first):
        assert is_intact(*batch) and is_intact(*first) and first[1].tolist() == [0, 1]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.slow
def test_every_start_method_with_a_pickled_loader_and_epochs_that_break_off(method):
    loader = reusing(
        Numbered(),
        workers=1,
        multiprocessing_context=method,
        persistent_workers=True,
        in_order=False,
    )
    loader = pickle.loads(pickle.dumps(loader))
    first = next(iter(loader))
    assert sorted(int(batch[1][0]) for batch in loader if is_intact(*batch)) == [*range(0, 40, 2)]
    assert is_intact(*first) and mapped_buffers() and not first[0].is_shared()


def test_a_stream():
    labels = [batch[1] for batch in reusing(NumberedStream()) if is_intact(*batch)]
    assert sorted(torch.cat(labels).tolist()) == [*range(40)]


def test_batches_that_grow_do_not_pile_buffers_up():
    sizes = [LARGE + at * LARGE // 8 for at in range(60)]
    for size, batch in zip(sizes, reusing(sizes, None, 1, collate_fn=torch.ones), strict=True):
        assert len(batch) == size and batch.all() and mapped_buffers() < 12


def test_without_memory_for_buffers_batches_travel_as_usual():
    def refuse(_):
        Pool._new = lambda *_: os.close(-1)

    for values, labels in reusing(Numbered(8), worker_init_fn=refuse):
        assert is_intact(values, labels) and values.is_shared()


def test_hundreds_of_tensors_in_a_batch_need_no_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 50, hard))
    try:
        batches = list(reusing(Numbered(2000, 30), 200, collate_fn=list, timeout=30))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert [int(values[-1]) for batch in batches for values, _ in batch] == [*range(2000)]


@pytest.mark.torchscript
def test_graphs():
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader as GraphLoader

    graphs = [Data(torch.rand(n, 3), torch.randint(n, (2, 2 * n))) for n in range(2, 22)]
    own = GraphLoader(graphs, 4)
    for ours, stock in zip(reusing(own, 4), own, strict=True):
        assert_same(ours.to_dict(), stock.to_dict())
        assert_same(ours[1].x, stock[1].x)


def test_views_stay_views_and_a_row_travels_without_its_table():
    near, far = socketpair(type=SOCK_SEQPACKET)
    table, pool, borrower = torch.rand(5000, 500), Pool(far), Borrower(near)
    with near, far:
        packed = packing.pack([table[7, :-1], table[7, 1:], table[4000]], pool)
        inputs, targets, other = packing.unpack(borrower, *packed)
    assert len(ForkingPickler.dumps(packed)) < 5000 and torch.equal(other, table[4000])
    inputs[1] = 9
    assert targets[0] == 9 and torch.equal(targets[1:], table[7, 2:])


def test_a_datasets_error_arrives():
    epoch = iter(reusing([1, 2], sampler=[5]))
    with pytest.raises(IndexError, match="worker process"):
        next(epoch)
    assert list(epoch) == []


@pytest.mark.slow
def test_batches_of_many_sizes_leave_no_buffer_for_each():
    near, far = socketpair(type=SOCK_SEQPACKET)
    pool, borrower = Pool(far), Borrower(near)
    with near, far:
        for last, size in itertools.pairwise((0, 12, 90, 18, 66, 27, 48, 36, 80)):
            batch = torch.full((size * LARGE,), float(size))
            assert packing.unpack(borrower, *packing.pack(batch, pool)).equal(batch)
            held = sum(each.size for each in pool._by_address.values())
            assert held <= (1.25 * (last + size) + 32) * packing.LENT_BYTES


def test_small_batches_that_vary_share_a_few_buffers():
    near, far = socketpair(type=SOCK_SEQPACKET)
    pool, borrower = Pool(far), Borrower(near)
    with near, far:
        for sizes in np.random.default_rng(0).integers(LARGE, 3 * LARGE, (30, 2)):
            packing.unpack(borrower, *packing.pack([*map(torch.zeros, sizes.tolist())], pool))
    assert next(pool._numbers) <= 8


def test_the_parts_of_a_batch_keep_their_buffers():
    near, far = socketpair(type=SOCK_SEQPACKET)
    pool, borrower, kept = Pool(far), Borrower(near), []
    with near, far:
        for _ in range(5):  # The loop keeps the first part, so that needs a new buffer each time.
            batch = torch.zeros(LARGE), torch.zeros(33 * LARGE)
            kept.append(packing.unpack(borrower, *packing.pack(batch, pool))[0])
    assert next(pool._numbers) == 6


def test_the_loaders_parts_are_the_users_own_and_rebuilds_keep_the_buffers():
    from accelerate.data_loader import prepare_data_loader
    from lightning.pytorch.utilities.data import _update_dataloader

    dataset = Numbered(8)
    loader = reusing(dataset, worker_init_fn=int)
    assert type(loader) is DataLoader and loader.dataset is dataset and loader.worker_init_fn is int
    assert loader.collate_fn is torch.utils.data.default_collate
    sharded = prepare_data_loader(loader, num_processes=2, process_index=0)
    for rebuilt in (sharded, _update_dataloader(loader, range(4)), copy.deepcopy(loader)):
        values, labels = next(iter(rebuilt))
        assert is_intact(values, labels) and not values.is_shared()


@pytest.mark.parametrize("reuses", [False, True])
def test_a_workers_garbage_collector_leaves_inherited_objects_alone(reuses):
    rows, frozen = [[at] for at in range(300_000)], gc.get_freeze_count()

    def copied_bytes(_):
        before = psutil.Process().memory_full_info().uss
        gc.collect()
        return psutil.Process().memory_full_info().uss - before

    config = speedtune.Config(num_workers=1, reuse_buffers=reuses)
    assert next(iter(DataLoader(rows, num_workers=1, collate_fn=copied_bytes))) > 15e6
    assert next(iter(config.loader(rows, collate_fn=copied_bytes))) < 3e6
    assert gc.get_freeze_count() <= frozen


def test_nothing_is_left_after_sigkill(script, tmp_path):
    command = script("""
        import time, torch, speedtune
        config = speedtune.Config(num_workers=2, reuse_buffers=True, sample_cache=True)
        batches = iter(config.loader(torch.zeros(20, 2**19)))
        print(len([next(batches) for _ in range(5)]), flush=True)
        time.sleep(100)
    """)
    (scratch := tmp_path / "scratch").mkdir()
    env = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, start_new_session=True) as job:
        assert job.stdout.readline() == b"5\n"
        pids = [job.pid, *(child.pid for child in psutil.Process(job.pid).children())]
        os.killpg(job.pid, signal.SIGKILL)
    time.sleep(0.2)
    assert not list(scratch.iterdir())
    assert not [name for name in os.listdir("/dev/shm") if any(f"_{p}_" in name for p in pids)]
