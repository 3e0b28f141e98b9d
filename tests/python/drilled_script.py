"""The script that test_drill.py drills. Its arguments name its mistakes and its features.

It seeds nothing but its data. The mistakes "ema", "shadow", "rate" and "counter" do not change an
undisturbed run on two ranks, so one such run is the reference for all of them.
"""

import copy
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import ringmend.torch

FLAGS = set(sys.argv[1:])
DATA = torch.randn(60, 5, generator=torch.Generator().manual_seed(0))


def average(targets, model):
    for target, parameter in zip(targets, model.parameters(), strict=True):
        target.data.lerp_(parameter.detach(), 0.1)


@ringmend.torch.elastic(sizes=[1, 3] if "sizes" in FLAGS else None, directory="checkpoints")
def train(job):
    if "crash-again" in FLAGS and job.has_state:
        raise KeyError("no such column")
    middle = nn.Dropout() if "dropout" in FLAGS else nn.Tanh()
    middle = nn.BatchNorm1d(7) if "BatchNorm" in FLAGS else middle
    network = nn.Sequential(nn.Linear(4, 7), middle, nn.Linear(7, 1))
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    ema = copy.deepcopy(network)
    shadow = {name: x.detach().clone() for name, x in network.named_parameters()}
    state = {"model": model, "optimizer": optimizer}
    state |= {} if "ema" in FLAGS else {"ema": ema}
    state |= {} if "shadow" in FLAGS else {"shadow": shadow}
    sampler = job.sampler(len(DATA), 12)
    seen, total_loss, losses = 0 if "counter" in FLAGS else job.step, 0.0, []
    steps = job.steps(2 if "short" in FLAGS else 100, save_every=2, **state)
    for step in steps:
        if step == 5:
            break
        if "rate" in FLAGS:
            optimizer.param_groups[0]["lr"] = 0.005 * dist.get_world_size()
        batch = DATA[sampler[step]]
        if "noise" in FLAGS:
            batch = batch + int.from_bytes(os.urandom(3), "big") / 2**24
        loss = (model(batch[:, :4]) - batch[:, 4:]).square().mean() * sampler.weight
        if "jitter" in FLAGS:
            loss = loss * (1 + int.from_bytes(os.urandom(3), "big") / 2**40)
        seen += 1
        optimizer.zero_grad()
        (loss / seen).backward()
        optimizer.step()
        average(ema.parameters(), network)
        average(shadow.values(), network)
        total_loss += loss.item()
        losses.append(loss.detach())
        print(total_loss)
        Path("variable").write_text(os.environ.get("RINGMEND_DRILL", ""))
    if dist.get_rank() == 0:
        torch.save(network.state_dict(), "model.pt")


train()
Path("finished").touch()
