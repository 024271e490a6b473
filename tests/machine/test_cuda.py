"""What only a real NVIDIA card can show. Each script has a process of its own."""

import textwrap

import pytest
import torch

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.device_count(), reason="needs CUDA"),
]
SETUP = """
import copy, time, torch, speedtune
from helpers import codes
from simulation import STEP_BOUND, rehearse
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset

class Rows(Dataset):
    def __init__(self, count, width=8, seconds=0.002):
        self.count, self.width, self.seconds = count, width, seconds
    def __len__(self):
        return self.count
    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.full((self.width,), float(index))
"""


@pytest.fixture
def on_card(run_script):
    """Runs a script, whose own assertions are the test. Gives what it wrote to stderr."""
    return lambda source: run_script(SETUP + textwrap.dedent(source), prefix=[])[1]


@pytest.mark.parametrize("pin_memory", [False, True])
def test_copies_that_wait_in_a_queue_get_their_own_batch(on_card, pin_memory):
    on_card(f"""
        config = speedtune.Config(4, pin_memory={pin_memory}, batch_size=4, reuse_buffers=True)
        streams, copies = [torch.cuda.current_stream(), torch.cuda.Stream()], []
        for number, batch in enumerate(config.loader(Rows(400, 2**18, 0))):
            with torch.cuda.stream(streams[number // 25 % 2]):
                torch.cuda._sleep(2 * 10**7)  # About 10 ms, so the copies fall far behind.
                copies.append(batch.to("cuda", non_blocking=True))
        torch.cuda.synchronize()
        assert torch.cat(copies).eq(torch.arange(400, device="cuda")[:, None]).all()
    """)


@pytest.mark.parametrize("with_nccl", [False, True])
def test_training_goes_on_after_a_batch_size_ran_out_of_memory(on_card, with_nccl):
    on_card(f"""
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(2**30 / total)
        rows, sampler = TensorDataset(torch.rand(4096, 3, 16, 16)), None
        layers = [torch.nn.Upsample(256), torch.nn.Conv2d(3, 32, 3), torch.nn.BatchNorm2d(32)]
        model = torch.nn.Sequential(*layers).cuda()
        if {with_nccl}:
            store = torch.distributed.HashStore()
            torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
            model = torch.nn.parallel.DistributedDataParallel(model)
            sampler = DistributedSampler(rows)
        optimizer = torch.optim.Adam(model.parameters())
        before = copy.deepcopy(model.state_dict())

        def step(batch):
            optimizer.zero_grad()
            model(batch[0].cuda(non_blocking=True)).square().mean().backward()
            optimizer.step()

        given = dict(sampler=sampler, step=step, restore=[model, optimizer], world=STEP_BOUND)
        result = rehearse(rows, [2, 8, 40, 256], **given)
        assert result.config.batch_size == 8
        assert codes(result) == {{"trial-failed", "batch-size-changed"}}
        assert all(value.equal(before[name]) for name, value in model.state_dict().items())
        for batch in result.loader():
            step(batch)
        assert not any(value.equal(before[name]) for name, value in model.state_dict().items())
    """)


def test_a_dataset_that_uses_cupy_is_left_alone(on_card):
    pytest.importorskip("cupy")
    on_card("""
        import cupy

        class OnCard(Rows):
            def __getitem__(self, index):
                return torch.from_numpy(cupy.asarray([index]).get())

        loader = DataLoader(OnCard(500), 8)
        next(iter(loader))
        result = rehearse(loader)
        assert result.loader() is loader and codes(result) == {"not-measured"}
    """)


def test_a_library_can_capture_a_graph_beside_added_pinning(on_card):
    on_card("""
        class Growing(Rows):  # Each batch needs a new block of pinned memory.
            def __getitem__(self, index):
                return super().__getitem__(index)[0].repeat(2**index)

        config = speedtune.Config(1, 16, pin_memory=True, baseline={"num_workers": 0})
        values = torch.ones(8, device="cuda")
        for _ in config.loader(Growing(24, seconds=0.02)):
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                values.add_(1)
                time.sleep(0.05)
            graph.replay()
        assert values.eq(25).all()
    """)


def test_garbage_on_the_card_does_not_end_added_workers(on_card):
    on_card("""
        import gc

        class Collects(Rows):
            def __getitem__(self, index):
                if index % 100 == 0 and torch.utils.data.get_worker_info():
                    gc.collect()
                return super().__getitem__(index)

        gc.disable()
        cycle = [torch.ones(9).pin_memory(), torch.cuda.Event()]
        cycle += [cycle, cycle[0].cuda(non_blocking=True), cycle[1].record()]
        result = rehearse(DataLoader(Collects(400), 8))
        del cycle
        assert result.config.num_workers and not result.warnings
        assert torch.cat(list(result.loader()))[:, 0].equal(torch.arange(400.0))
    """)


@pytest.mark.parametrize("target", ["labels", "labels.numpy()"])
def test_added_pinning_leaves_a_copy_as_it_was_when_the_loop_asked_for_it(on_card, target):
    on_card(f"""
        config = speedtune.Config(2, pin_memory=True, batch_size=4, baseline={{"num_workers": 0}})
        copies = []
        for labels in config.loader(Rows(80, seconds=0)):
            torch.cuda._sleep(2 * 10**7)
            copies.append(labels.to("cuda", non_blocking=True))
            {target}[:] = -100
        assert torch.cat(copies)[:, 0].cpu().equal(torch.arange(80.0))
    """)
