"""Tunes a Trainer, with the batch size open and the effective batch kept at 32."""

import tempfile

import torch
from dataset import make_dataset
from transformers import Trainer, TrainingArguments

from speedtune.integrations.transformers import tune_trainer


class Classifier(torch.nn.Linear):
    def forward(self, points, labels):
        return {"loss": torch.nn.functional.cross_entropy(super().forward(points), labels)}


def collate(samples):
    points, labels = torch.utils.data.default_collate(samples)
    return {"points": points, "labels": labels}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=16,
            gradient_accumulation_steps=2,
            num_train_epochs=1,
            report_to=[],
        )
        trainer = Trainer(Classifier(16, 2), arguments, collate, make_dataset())
        tune_trainer(trainer, batch_size="auto", budget=5)
        print(f"{trainer.train().global_step} steps")
