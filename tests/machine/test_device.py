"""The device interface, as far as it can be seen without an accelerator."""

import pytest
import torch
from hazards import Healthy
from helpers import using
from simulation import rehearse

from speedtune.machine.device import Device


@pytest.mark.parametrize(
    ("name", "accelerated", "can_pin"),
    [("cpu", False, False), ("mps", True, False), ("cuda:1", True, True)],
)
def test_what_each_kind_of_device_offers(name, accelerated, can_pin):
    device = Device(torch.device(name))
    assert (device.accelerated, device.can_pin) == (accelerated, can_pin)


def test_tuning_reaches_the_accelerator_through_its_interface_alone():
    calls = set()

    class Recording(Device):
        accelerated = True

        def move(self, batch):
            calls.add("move")

        def synchronize(self):
            calls.add("synchronize")

        def save_random_state(self):
            return lambda: calls.add("restore")

    with using(device=Recording):
        result = rehearse(Healthy(), 16, num_workers=[0, 2])
    assert result.config.num_workers == 2 and calls == {"move", "synchronize", "restore"}
