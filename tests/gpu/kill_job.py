"""One rank of a job that trains through a kill, and must end with the weights of one process.

ringmend run -n 3 --embedded --on-failure continue --respawn 1 -- python kill_job.py KIND FOLDER

KIND is `replica`, or `elastic`, which shards the model with FSDP2. FOLDER is empty at the start.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch_job import choose_device, shard, small_model

import ringmend.torch

STEPS = 60
KILL_STEP = 5
SHARES = 6  # Two ranks divide it evenly, and so do three.


def build(device):
    torch.manual_seed(0)
    return small_model().to(device, torch.float64)


def batch(step, device):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(SHARES, 4, 16, dtype=torch.float64, generator=generator).to(device)


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def train_alone(device):
    model = build(device)
    optimizer = optimizer_of(model)
    for step in range(STEPS):
        optimizer.zero_grad()
        model(batch(step, device)).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


def disturb(step, size):
    """Kills rank 1 once, and then slows the job down until its replacement has joined."""
    killed = Path(sys.argv[2]) / "killed"
    if step == KILL_STEP and os.environ["RINGMEND_RANK"] == "1" and not killed.exists():
        killed.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    if size < 3:
        time.sleep(2)


def train_replica(device):
    model = build(device)
    optimizer = optimizer_of(model)
    replica = ringmend.torch.Replica(model, optimizer)
    for step in replica.steps(STEPS):
        optimizer.zero_grad()
        disturb(step, replica.group.size)
        for share in replica.shares(SHARES):
            model(batch(step, device)[share]).square().mean().backward()
        optimizer.step()
    return list(model.parameters()), replica.group.size


@ringmend.torch.elastic
def train_elastic(job, device):
    rank, size = dist.get_rank(), dist.get_world_size()
    model = shard(build(device), device)
    optimizer = optimizer_of(model)
    for step in job.steps(STEPS, model=model, optimizer=optimizer):
        optimizer.zero_grad()
        loss = model(batch(step, device)[rank::size]).square().mean()
        disturb(step, size)
        loss.backward()
        optimizer.step()
    return [parameter.full_tensor() for parameter in model.parameters()], size


def main():
    device = choose_device()
    weights, size = {"replica": train_replica, "elastic": train_elastic}[sys.argv[1]](device)
    assert size == 3, "the replacement has not joined"
    assert (Path(sys.argv[2]) / "killed").exists()
    torch.testing.assert_close(weights, train_alone(device))
    print("passed")


if __name__ == "__main__":
    main()
