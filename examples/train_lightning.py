"""Lightning's Trainer on `al.DataLoader`, with checkpoints in the middle of an epoch.

    python examples/train_lightning.py checkpoints/ [--devices 2]

Stop it and run it again: it goes on with the batch after the last checkpoint.
"""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy
from torchmetrics.classification import MulticlassAccuracy

import asyncloader as al

BATCH_SIZE = 64
TRAIN_SIZE = 1540


class Digits(lightning.LightningDataModule):
    """The loaders are made in these hooks, because only then does each process know its rank."""

    def setup(self, stage):
        images, labels = load_digits(return_X_y=True)
        self.samples = al.datasets.ArrayDataset((images / 16).astype("float32"), labels)

    def train_dataloader(self):
        samples, shard = self.samples[:TRAIN_SIZE], al.Shard.from_env()
        return al.DataLoader(samples, BATCH_SIZE, shuffle=True, shard=shard, backend="torch")

    def val_dataloader(self):
        samples, shard = self.samples[TRAIN_SIZE:], al.Shard.from_env("exact")
        return al.DataLoader(samples, BATCH_SIZE, shard=shard, backend="torch")


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layers = torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10)
        self.network = torch.nn.Sequential(*layers)
        # It adds up the ranks' counts. log(sync_dist=True) would round their unequal sizes.
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def on_train_start(self):
        # Lightning ignores the loader's state in a checkpoint from an epoch's end.
        self.trainer.train_dataloader.set_epoch(self.current_epoch)

    def training_step(self, batch):
        images, labels = batch
        return cross_entropy(self.network(images), labels)

    def validation_step(self, batch):
        images, labels = batch
        self.accuracy.update(self.network(images), labels)
        self.log("accuracy", self.accuracy, batch_size=len(labels), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def train(folder, *, save_every=10, callbacks=(), **settings):
    """Lightning finds the loader's `state_dict` and `load_state_dict` by itself."""
    torch.manual_seed(0)
    saver = ModelCheckpoint(
        folder, "latest", every_n_train_steps=save_every, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        accelerator="cpu", logger=False, callbacks=[saver, *callbacks], **settings
    )
    latest = Path(folder, "latest.ckpt")
    resume = latest if latest.exists() else None
    trainer.fit(Classifier(), Digits(), ckpt_path=resume, weights_only=True)
    return trainer


def main():
    parser = argparse.ArgumentParser(description="Train with Lightning, and resume.")
    parser.add_argument("folder", type=Path, help="for the checkpoint")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--devices", type=int, default=1, help="processes")
    options = parser.parse_args()
    train(options.folder, max_epochs=options.epochs, devices=options.devices)


if __name__ == "__main__":
    main()
