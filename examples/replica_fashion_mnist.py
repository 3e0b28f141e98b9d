r"""A plain PyTorch loop that outlives its workers. Kill any of them while it runs.

ringmend run -n 4 --on-failure continue --on-timeout evict --respawn 10 -- \
  python examples/replica_fashion_mnist.py

The data is Zalando Research's Fashion-MNIST, from Debian's package dataset-fashion-mnist.
"""

import argparse
import hashlib
import os
from pathlib import Path

import torch
from ddp_fashion_mnist import load
from torch import nn

import ringmend.torch

BATCH = 120  # Over all ranks, however many are left.
SHARES = 4
STEPS_PER_REPORT = 50


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a classifier on Fashion-MNIST.")
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--steps", type=int, default=5000)
    args = parser.parse_args()
    images, labels = load(args.data, "train").tensors

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(28 * 28, 256), nn.ReLU(), nn.Linear(256, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.002)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, args.steps)

    replica = ringmend.torch.Replica(model, optimizer, schedule)
    group = replica.group
    print(f"process {os.getpid()} has joined")
    for step in replica.steps(args.steps):
        batch = torch.randint(len(images), [BATCH], generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        for share in replica.shares(SHARES):
            rows = batch[share::SHARES]
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
        schedule.step()
        if step % STEPS_PER_REPORT == 0 and replica.should_save:
            loss = nn.functional.cross_entropy(model(images[:2000]), labels[:2000]).item()
            print(f"step {step}  loss {loss:.4f}  ranks {group.size}")

    images, labels = load(args.data, "t10k").tensors
    accuracy = (model(images).argmax(dim=1) == labels).float().mean()
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    digest = hashlib.sha256(weights.tobytes()).hexdigest()
    print(f"test accuracy {accuracy:.2%}  weights {digest[:16]}")


if __name__ == "__main__":
    main()
