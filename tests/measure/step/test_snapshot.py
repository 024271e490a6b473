"""Unusual things that a model or an optimizer may hold."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from speedtune.measure.step.snapshot import Snapshot


def undone(objects, step):
    snapshot = Snapshot(objects)
    for _ in range(2):
        with snapshot.stepping():
            step()
    snapshot.close()


def test_lists_in_an_optimizer_s_state_that_are_still_empty():
    model = nn.Linear(3, 1)
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=1)

    def loss():
        optimizer.zero_grad()
        (value := model(torch.eye(3)).square().sum()).backward()
        return value

    optimizer.step(loss)
    before = copy.deepcopy(optimizer.state_dict()["state"])
    undone([model, optimizer], lambda: [optimizer.step(loss) for _ in range(3)])
    torch.testing.assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_attributes_of_a_module(tmp_path):
    class Frozen(dict):
        clear = update = None

    class Strict:
        def __getattr__(self, name):
            raise KeyError(name)

    np.save(tmp_path / "table.npy", np.ones(4))
    model, average = nn.Linear(2, 2), torch.ones(3)
    vars(model).update(
        output=Frozen(loss=torch.ones(1)), config=Strict(), averages={"weight": average},
        table=torch.from_numpy(np.load(tmp_path / "table.npy", mmap_mode="r")),
        element=torch.ones(2, 2)[:1, 0], stale=model.weight.split(1)[0], freed=torch.ones(4),
    )  # fmt: skip
    model.freed.untyped_storage().resize_(0)
    with torch.no_grad():
        model.weight.mul_(2)
    undone([model], lambda: model.averages.update(weight=average.add_(1) * 2))
    assert model.averages["weight"] is average and average.tolist() == [1, 1, 1]


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.torchscript
def test_a_scripted_module():
    model = torch.jit.script(nn.BatchNorm1d(2))
    undone([model], lambda: model(torch.rand(4, 2) + 1))
    assert model.running_mean.tolist() == [0, 0]


def test_containers_inside_containers():
    shadow, state = torch.zeros(1), {"history": []}
    state["averages"] = ([shadow],)
    undone([state], lambda: state["history"].append(shadow.add_(1).item()))
    assert state["history"] == [] and shadow.item() == 0
