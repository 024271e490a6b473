"""Searches the samplers for variable-length data, saves the config, and builds a loader from it."""

import torch

import speedtune

lengths = torch.randint(1, 200, (2000,), generator=torch.Generator().manual_seed(0))
dataset = [torch.randint(1, 100, (length,)) for length in lengths.tolist()]
pad = speedtune.PadCollate(mask=True)
model = torch.nn.Sequential(torch.nn.Embedding(100, 128), torch.nn.Linear(128, 128))


def step(batch) -> None:
    tokens, mask = batch
    model(tokens)[mask].mean().backward()


if __name__ == "__main__":
    result = speedtune.tune(
        dataset,
        batch_size=32,
        sampling="auto",
        collate_fn=pad,
        step=step,
        restore=[model],
        budget=6,
    )
    result.config.save("speedtune.yaml")

    loader = speedtune.load("speedtune.yaml").loader(dataset, collate_fn=pad)
    print(f"{sum(len(tokens) for tokens, _ in loader)} samples in {len(loader)} batches")
