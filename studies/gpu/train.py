"""Four ordinary training scripts, which know nothing of speedtune. The last line of output is the
list of every step's loss.

    python -m studies.gpu.train KIND FOLDER BATCHES BATCH_SIZE

The transforms draw no random numbers, so the losses don't depend on the number of workers.
"""

import json
import os
import sys
import tempfile

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision import datasets, models, transforms

EPOCHS = 2
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def images(folder: str, count: int) -> Dataset:
    stages = [
        transforms.Resize(256),
        transforms.CenterCrop(224),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
    found = datasets.ImageFolder(folder, transforms.Compose(stages))
    return Subset(found, [index % len(found) for index in range(count)])


def plain(dataset: Dataset, batch_size: int, compiles: bool = False) -> list[torch.Tensor]:
    loader = DataLoader(dataset, batch_size, shuffle=True, num_workers=4)
    model = models.resnet18().to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    if compiles:
        model = torch.compile(model)
    losses = []
    for _ in range(EPOCHS):
        for pixels, labels in loader:
            pixels = pixels.to(DEVICE).contiguous(memory_format=torch.channels_last)
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = cross_entropy(model(pixels), labels.to(DEVICE))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
    return losses


def compiled(dataset: Dataset, batch_size: int) -> list[torch.Tensor]:
    return plain(dataset, batch_size, compiles=True)


def with_lightning(dataset: Dataset, batch_size: int) -> list[torch.Tensor]:
    import lightning

    losses = []

    class Photos(lightning.LightningDataModule):
        def collate(self, samples):
            return torch.utils.data.default_collate(samples)

        def train_dataloader(self):
            return DataLoader(
                dataset, batch_size, True, num_workers=4, pin_memory=True, collate_fn=self.collate
            )

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = models.resnet18().to(memory_format=torch.channels_last)

        def training_step(self, batch, _):
            pixels = batch[0].contiguous(memory_format=torch.channels_last)
            loss = cross_entropy(self.network(pixels), batch[1])
            losses.append(loss.detach())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)

    trainer = lightning.Trainer(
        max_epochs=EPOCHS,
        devices=1,
        precision="bf16-mixed",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Classifier(), datamodule=Photos())
    return losses


def with_transformers(dataset: Dataset, batch_size: int) -> list[torch.Tensor]:
    """The Trainer's default is no workers."""
    from transformers import Trainer, TrainingArguments, ViTConfig, ViTForImageClassification

    losses = []

    class RecordingTrainer(Trainer):
        def training_step(self, *arguments, **named):
            losses.append(super().training_step(*arguments, **named))
            return losses[-1]

    def collate(samples):
        pixels, labels = torch.utils.data.default_collate(samples)
        return {"pixel_values": pixels, "labels": labels}

    small = ViTConfig(hidden_size=384, num_attention_heads=6, intermediate_size=1536, num_labels=6)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=batch_size,
            num_train_epochs=EPOCHS,
            bf16=DEVICE == "cuda",
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
        )
        RecordingTrainer(ViTForImageClassification(small), arguments, collate, dataset).train()
    return losses


KINDS = {
    "plain": plain,
    "compiled": compiled,
    "lightning": with_lightning,
    "transformers": with_transformers,
}

if __name__ == "__main__":
    kind, folder = sys.argv[1:3]
    batches, batch_size = map(int, sys.argv[3:])
    os.environ.update(CUBLAS_WORKSPACE_CONFIG=":4096:8", HF_HUB_DISABLE_TELEMETRY="1")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    torch.manual_seed(0)
    losses = KINDS[kind](images(folder, batches * batch_size), batch_size)
    print(json.dumps([loss.item() for loss in losses]))
