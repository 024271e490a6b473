"""Tunes on every rank at once, then trains: torchrun --nproc-per-node 2 examples/ddp.py"""

import torch
import torch.distributed as dist
from dataset import make_dataset
from torch.utils.data import DistributedSampler

import speedtune

if __name__ == "__main__":
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    def step(batch) -> float:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        return loss.item()

    data = make_dataset()
    loader = speedtune.auto(
        data, 32, sampler=DistributedSampler(data), step=step, restore=[model, optimizer], budget=8
    )
    losses = [step(batch) for batch in loader]
    if dist.get_rank() == 0:
        print(f"{len(losses)} steps, loss {losses[-1]:.2f}")
    dist.destroy_process_group()
