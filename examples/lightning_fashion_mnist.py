"""Trains a classifier with Lightning. Kill any of its workers while it runs.

pip install lightning
ringmend run -n 3 --on-failure continue --respawn 3 -- python examples/lightning_fashion_mnist.py

The data is Zalando Research's Fashion-MNIST, from Debian's package dataset-fashion-mnist.
"""

# mypy: allow-subclassing-any
import argparse
import gzip
import os
from pathlib import Path

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from ringmend.lightning import RingmendStrategy, elastic


def load(folder: Path, split: str) -> TensorDataset:
    def read(name: str, header: int) -> Tensor:
        data = bytearray(gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(data, dtype=torch.uint8, offset=header)

    images = read("images-idx3", header=16).view(-1, 28 * 28)
    return TensorDataset(images, read("labels-idx1", header=8).long())


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(
            nn.Linear(28 * 28, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 10)
        )

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self.network(images / 255), labels)

    def validation_step(self, batch: list[Tensor]) -> None:
        images, labels = batch
        accuracy = (self.network(images / 255).argmax(dim=1) == labels).float().mean()
        self.log("accuracy", accuracy, sync_dist=True)

    def on_train_epoch_end(self) -> None:
        accuracy = self.trainer.callback_metrics["accuracy"]
        self.print(f"epoch {self.current_epoch + 1}  test accuracy {accuracy:.1%}")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=2e-3)


@elastic
def train(args: argparse.Namespace, training: TensorDataset, test: TensorDataset) -> None:
    lightning.seed_everything(0, verbose=False)
    trainer = lightning.Trainer(
        strategy=RingmendStrategy(),
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        max_epochs=args.epochs,
        default_root_dir=args.output,
        enable_progress_bar=False,
    )
    trainer.fit(Classifier(), DataLoader(training, 128, shuffle=True), DataLoader(test, 512))
    # Inside the function, so that it is saved even if rank 0 is lost.
    trainer.save_checkpoint(args.output / "final.ckpt")


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a classifier on Fashion-MNIST.")
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--output", type=Path, default="classifier", help="for logs and the model")
    args = parser.parse_args()
    if not args.data.is_dir():
        parser.error(f"{args.data} is missing: install dataset-fashion-mnist, or give --data")
    train(args, load(args.data, "train"), load(args.data, "t10k"))


if __name__ == "__main__":
    main()
