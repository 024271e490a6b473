"""A plain PyTorch script that spends most of its time waiting for data. See docs/walkthrough.md."""

import time

import torch
from dataset import make_dataset
from torch.utils.data import DataLoader

if __name__ == "__main__":
    model = torch.nn.Linear(16, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    def step(batch) -> None:
        points, labels = batch
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(points), labels).backward()
        optimizer.step()

    loader = DataLoader(make_dataset(), batch_size=32, shuffle=True, num_workers=0)

    for epoch in range(1, 4):
        start = time.perf_counter()
        for batch in loader:
            step(batch)
        print(f"epoch {epoch}: {time.perf_counter() - start:.1f} s", flush=True)
