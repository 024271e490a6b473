"""A step that runs out of memory on some ranks, wherever in the step that is."""

import pytest

DDP = """
    import itertools, torch, torch.distributed as dist, helpers, simulation
    dist.init_process_group("gloo")
    rank, last = dist.get_rank(), dist.get_world_size() - 1

    class Net(torch.nn.Module):
        def __init__(self, check, spare_layer):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Linear(300, 300) for _ in range(4))
            self.check, self.unused = check, torch.nn.Linear(1, 1) if spare_layer else None
        def forward(self, rows):
            self.check("forward", rows)
            for at, layer in enumerate(self.layers):
                rows = layer(rows)
                if at == 0:
                    rows.register_hook(lambda gradient: self.check("backward", gradient))
            return rows

    teacher = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))  # In no step.

    def case(place, ranks, sizes=(8, 32), after=0, logs=False, unused=False, counts=False):
        large = itertools.count()
        def check(here, rows):
            if here == place and rank in ranks and len(rows) == 32 and next(large) >= after:
                raise torch.OutOfMemoryError("out of memory")

        net = Net(check, unused)
        model = torch.nn.parallel.DistributedDataParallel(
            net, bucket_cap_mb=0.2, find_unused_parameters=unused
        )
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        def step(rows):
            optimizer.zero_grad()
            if counts:
                dist.all_reduce(torch.tensor([len(rows)]))
            loss = model(rows + rank).square().mean()
            loss.backward()
            check("optimizer", rows)
            optimizer.step()
            if logs:
                dist.all_reduce(loss.detach())

        result = simulation.rehearse(
            torch.zeros(999, 300), list(sizes), num_workers=0, step=step, restore=[net, optimizer],
            world=simulation.STEP_BOUND, cache=False,
        )
        assert result.config.batch_size == 8 and "out of memory" in result.warnings[0], place
        for _ in range(3):
            step(torch.zeros(8, 300))
        return net.layers[0].weight.sum().item()

    helpers.note(weights=[
        case("backward", {0, last}),
        case("backward", {last}, after=4, logs=True),
        case("backward", {0}, unused=True),
        case("backward", {last}, sizes=(32, 8)),
        case("forward", {last}, sizes=(32, 8)),
        case("forward", {0}, after=4, logs=True),
        case("forward", {last}, after=4, logs=True, counts=True),
        case("optimizer", {last}),
        case("optimizer", {0}, logs=True),
    ])
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_size_is_ruled_out_and_training_goes_on_in_step(run_ranks, ranks):
    notes, _ = run_ranks(DDP, nodes=(ranks,))
    assert len(notes[0]["weights"]) == 9 and notes[0] == notes[-1]


@pytest.mark.emulated
def test_with_collectives_that_are_only_queued(run_ranks):
    notes, _ = run_ranks("""
        import itertools, emulator, torch, torch.distributed as dist, helpers, simulation
        dist.init_process_group("gloo")
        rank, large = dist.get_rank(), itertools.count()
        model = torch.nn.Linear(2, 2).to(emulator.NAME)

        def step(rows):
            emulator.kernel(0.005)
            if rank == 1 and len(rows) == 32 and next(large) >= 6:
                raise torch.OutOfMemoryError("out of memory")
            emulator.all_reduce(torch.zeros(1))

        given = dict(step=step, restore=[model], world=simulation.STEP_BOUND)
        result = simulation.rehearse(torch.zeros(9999, 2), [8, 32], **given)
        emulator.all_reduce(total := torch.tensor([1.0 + rank]))
        emulator.synchronize()
        helpers.note(size=result.config.batch_size, total=total.item(), said=result.warnings)
    """)
    for note in notes:
        assert (note["size"], note["total"]) == (8, 3)
        assert any("on rank 1, the device ran out of memory" in text for text in note["said"])


def test_a_static_graph_that_was_cut_off_is_an_error_and_not_a_silent_change(run_ranks):
    (note,), _ = run_ranks(
        """
        import gc, torch, torch.distributed as dist, helpers, simulation, pytest, speedtune
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2), static_graph=True)
        gc.freeze()

        def refuse(gradient):
            raise torch.OutOfMemoryError("out of memory")

        model.module.weight.register_hook(refuse)
        with pytest.raises(speedtune.SpeedtuneError) as raised:
            step = lambda rows: model(rows).sum().backward()
            simulation.rehearse(torch.zeros(999, 2), [32, 8], step=step, restore=[model])
        helpers.note(error=str(raised.value))
        """,
        nodes=(1,),
    )
    assert "static_graph=True" in note["error"] and "smallest batch_size first" in note["error"]
