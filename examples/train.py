"""Tunes against the real training step, then trains. A second run takes the cached result."""

import torch
from dataset import make_dataset

import speedtune

torch.manual_seed(0)
model = torch.nn.Linear(16, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)


def step(batch) -> float:
    points, labels = batch
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(points), labels)
    loss.backward()
    optimizer.step()
    return loss.item()


if __name__ == "__main__":
    loader = speedtune.auto(
        make_dataset(), batch_size=32, shuffle=True, step=step, restore=[model, optimizer], budget=8
    )
    losses = [step(batch) for batch in loader]
    print(f"loss: {losses[0]:.2f} at first, {losses[-1]:.2f} after an epoch")
