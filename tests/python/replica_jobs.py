"""The training that Replica's tests share, and the same training in one process."""

import time

import numpy as np
import torch
import torch._dynamo  # Optimizers import it: better once here than in every rank.
from jobs import PATIENCE, die
from torch import nn


def network(dropout=0.25):
    """Its layers have odd sizes, so that they do not divide evenly into shards."""
    torch.manual_seed(0)
    layers = [nn.Linear(4, 9), nn.Tanh(), nn.Dropout(dropout), nn.Linear(9, 7), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(7, 1)).double()


def batch_of(step, share):
    generator = torch.Generator().manual_seed(step * 100 + share)
    return torch.randn(3, 4, dtype=torch.float64, generator=generator)


def loss_of(model, x):
    return (model(x) - x.sin().sum(1, keepdim=True)).square().mean()


def flat(tensors):
    """It gathers sharded tensors."""
    whole = (x.full_tensor() if hasattr(x, "full_tensor") else x for x in tensors)
    return np.concatenate([x.detach().numpy().ravel() for x in whole])


def mean_gradient(step, shares, seed=None):
    """That of one process. Without a `seed` function there is no dropout."""
    model = network(0.25 if seed else 0)
    for share in shares:
        if seed:
            torch.manual_seed(seed(step, share))
        (loss_of(model, batch_of(step, share)) / len(shares)).backward()
    return flat(parameter.grad for parameter in model.parameters())


def die_once_sent(replica):
    """For a hook in backward: dies as soon as the buckets that have started have finished."""
    loop = replica._averager._shares
    deadline = time.monotonic() + PATIENCE
    while not all(call.done() for _, call, *_ in loop._reduction._pending):
        assert time.monotonic() < deadline
        time.sleep(0.001)
    die()


def before_backward_of(layer, action):
    """Calls `action` in each backward pass, once the later layers have their gradients."""

    def watch(_layer, _inputs, output):
        output.register_hook(lambda _: action())

    return layer.register_forward_hook(watch)


class ShufflingLoader:
    """Batches of `size` examples, in a new order each epoch. A loaded state acts on `iter`."""

    def __init__(self, size, seed=1):
        self._size = size
        self._generator = torch.Generator().manual_seed(seed)
        self._examples = torch.randn(size * 5, 4, dtype=torch.float64, generator=self._generator)
        self._epoch_state, self._used = self._generator.get_state(), 0

    def __iter__(self):
        self._generator.set_state(self._epoch_state)
        order = torch.randperm(len(self._examples), generator=self._generator)
        for rows in order.split(self._size)[self._used :]:
            self._used += 1
            yield self._examples[rows]
        self._epoch_state, self._used = self._generator.get_state(), 0

    def state_dict(self):
        return {"generator": self._epoch_state, "used": self._used}

    def load_state_dict(self, state):
        self._epoch_state, self._used = state["generator"], state["used"]
