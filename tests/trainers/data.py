"""Datasets and loaders of the kinds that scripts use, with examples of 4 numbers."""

import random

import datasets
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

EXAMPLES, BATCH = 22, 2  # On 3 ranks an epoch has 4 batches, of which the last is padded.


def examples(count=EXAMPLES, seed=1):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))


def network(width=8, dropout=0.2, has_batch_norm=False):
    norm = [nn.BatchNorm1d(width)] if has_batch_norm else []
    layers = [nn.Linear(4, width), *norm, nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, width)]
    return nn.Sequential(*layers, nn.Tanh(), nn.Linear(width, 1))


def loss_of(model, batch):
    return (model(batch) - batch.sum(1, keepdim=True).sin()).float().square().mean()


class Augmented(Dataset):
    """Draws from all three global generators, and from one of its own."""

    def __init__(self, count=EXAMPLES):
        self.rows, self.generator = examples(count), np.random.default_rng(3)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + self.generator.random()
        return self.rows[index] + 0.1 * (torch.rand(4) + noise)


class Shuffled(IterableDataset):
    """Each rank's own stream, with a shuffle buffer that draws from the generator of dropout."""

    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        worker = torch.utils.data.get_worker_info()
        seed = 100 * self.passes + 10 * dist.get_rank() + (worker.id if worker else 0)
        buffer = []
        for row in examples(4 if worker else 8, seed):
            buffer.append(row)
            if len(buffer) == 3:
                yield buffer.pop(int(torch.randint(3, ())))
        yield from buffer


class InPlaceBatches:
    """A batch sampler that shuffles its own list again in each epoch, with Python's generator."""

    def __init__(self, rank=0, size=1):
        self.indexes, self.rank, self.size = list(range(24)), rank, size

    def __len__(self):
        return 24 // BATCH // self.size

    def __iter__(self):
        random.shuffle(self.indexes)
        batches = [self.indexes[i : i + BATCH] for i in range(0, 24, BATCH)]
        yield from batches[self.rank :: self.size]


def stream():
    rows = datasets.Dataset.from_dict({"x": examples(24).tolist()}).to_iterable_dataset(6)
    return rows.shuffle(seed=1, buffer_size=5)


def stack(rows):
    return torch.tensor([row["x"] for row in rows])


LOADERS = {
    "plain": lambda: DataLoader(examples(), BATCH, shuffle=True),
    "drop_last": lambda: DataLoader(examples(26), BATCH, shuffle=True, drop_last=True),
    "generator": lambda: DataLoader(
        examples(), BATCH, shuffle=True, generator=torch.Generator().manual_seed(7)
    ),
    "weighted": lambda: DataLoader(
        examples(), BATCH, sampler=WeightedRandomSampler(range(1, EXAMPLES + 1), 24)
    ),
    "augmented": lambda: DataLoader(Augmented(), BATCH, shuffle=True),
    "workers": lambda: DataLoader(Augmented(), BATCH, shuffle=True, num_workers=2),
    "persistent_workers": lambda: DataLoader(
        Augmented(), BATCH, shuffle=True, num_workers=2, persistent_workers=True
    ),
    "iterable": lambda: DataLoader(Shuffled(), BATCH),
    "stateful": lambda: StatefulDataLoader(examples(), BATCH, shuffle=True),
    "stream": lambda: DataLoader(stream(), BATCH, collate_fn=stack),
}
