"""One line in train_dataloader()."""

import lightning
import torch
from dataset import make_dataset

import speedtune


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(16, 2)

    def train_dataloader(self):
        return speedtune.auto(make_dataset(), 32, shuffle=True, step=0.01, budget=5)

    def training_step(self, batch, _):
        return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


if __name__ == "__main__":
    trainer = lightning.Trainer(max_epochs=1, barebones=True)
    trainer.fit(Classifier())
    print(f"{trainer.global_step} steps")
