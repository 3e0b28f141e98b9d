"""An ordinary DistributedDataParallel script. Only the backend's name is particular to Ringmend.

ringmend run -n 2 -- python examples/ddp_fashion_mnist.py
torchrun --nproc-per-node 2 examples/ddp_fashion_mnist.py

The data is Zalando Research's Fashion-MNIST, from Debian's package dataset-fashion-mnist.
"""

import argparse
import gzip
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ringmend.torch  # noqa: F401


def load(folder: Path, split: str) -> TensorDataset:
    def read(name: str, header: int) -> torch.Tensor:
        data = bytearray(gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(data, dtype=torch.uint8, offset=header)

    images = read("images-idx3", header=16).view(-1, 28 * 28) / 255
    return TensorDataset(images, read("labels-idx1", header=8).long())


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a classifier on Fashion-MNIST.")
    parser.add_argument("--backend", default="ringmend")
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()
    if not args.data.is_dir():
        parser.error(f"{args.data} is missing: install dataset-fashion-mnist, or give --data")

    dist.init_process_group(args.backend)
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(28 * 28, 256), nn.ReLU(), nn.Linear(256, 10))
    model = DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    training, test = load(args.data, "train"), load(args.data, "t10k")
    sampler: DistributedSampler[object] = DistributedSampler(training)
    batches = DataLoader(training, batch_size=64, sampler=sampler)
    for epoch in range(1, args.epochs + 1):
        sampler.set_epoch(epoch)
        for images, labels in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        if dist.get_rank() == 0:
            images, labels = test.tensors
            accuracy = (network(images).argmax(dim=1) == labels).float().mean()
            print(f"epoch {epoch}  test accuracy {accuracy:.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
