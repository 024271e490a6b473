"""Tune first, then prepare."""

import torch
from accelerate import Accelerator
from dataset import make_dataset

import speedtune

if __name__ == "__main__":
    accelerator, model = Accelerator(), torch.nn.Linear(16, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    loader = speedtune.auto(make_dataset(), 32, shuffle=True, step=0.01, budget=5)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for points, labels in loader:
        optimizer.zero_grad()
        accelerator.backward(torch.nn.functional.cross_entropy(model(points), labels))
        optimizer.step()
    accelerator.print(f"{len(loader)} steps")
