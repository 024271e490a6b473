"""Real training steps for `--model`, on freshly initialised weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from speedtune.common.parsers import suggestion
from speedtune.errors import UsageError


def _training(name: str, model: nn.Module, loss: Callable[[Any], torch.Tensor]) -> dict[str, Any]:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        loss(batch).backward()
        optimizer.step()

    step.__name__ = name  # The report shows it.
    return {"step": step, "restore": [model, optimizer]}


def image_training(name: str, classes: int, size: int, device: torch.device) -> dict[str, Any]:
    """`step` and `restore` for one of torchvision's classifiers."""
    from torchvision import models

    if (name := name.lower()) not in (known := models.list_models(models)):
        raise UsageError(f"torchvision has no classifier {name!r}. {suggestion(name, known)}")
    model = models.get_model(name, num_classes=max(2, classes)).to(device)

    def loss(batch: Any) -> torch.Tensor:
        images, labels = (part.to(device, non_blocking=True) for part in batch)
        output = model(images)
        return nn.functional.cross_entropy(getattr(output, "logits", output), labels)

    try:
        with torch.no_grad():
            loss([torch.zeros(2, 3, size, size), torch.zeros(2, dtype=torch.long)])
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UsageError(f"{name} can't take {size} pixels ({error}). Pass --image-size.") from None
    return _training(name, model, loss)


def text_training(name: str, vocabulary: int, device: torch.device) -> dict[str, Any]:
    """`step` and `restore` for a small transformer encoder."""
    if name.lower() != "transformer":
        raise UsageError(f"The model for text is 'transformer', not {name!r}. Or pass --step.")
    layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
    model = nn.Sequential(nn.Embedding(vocabulary, 64), layer).to(device)
    return _training(
        "transformer", model, lambda ids: model(ids.to(device, non_blocking=True)).square().mean()
    )
