"""The training that the tests of checkpoints share."""

import contextlib
import ctypes
import logging
import os
import subprocess
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from jobs import ROOT
from support.forked_job import ForkedJob, in_child
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ringmend.torch import elastic

STORED = ROOT / "tests" / "recovery_points"
# The first weight after so many steps. Every gradient is 1, so all sizes give the same bits.
WEIGHTS = [0, -1, -1.75, -2.1875, -2.421875, -2.54296875, -2.6044921875]


def build(shard=True):
    model = nn.Linear(2, 3, dtype=torch.float64)
    nn.init.zeros_(model.bias)
    model.weight.data = torch.arange(6.0, dtype=torch.float64).view(3, 2)
    if shard:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train_step(model, optimizer, scheduler):
    optimizer.zero_grad()
    model(torch.ones(2, dtype=torch.float64)).sum().backward()
    optimizer.step()
    scheduler.step()


class Result(NamedTuple):
    steps: list[int]
    weight: float  # Every parameter has moved by this much.
    messages: list[str]  # Warnings and log lines.


@contextlib.contextmanager
def messages():
    caught, logger, handler = [], logging.getLogger("ringmend"), logging.Handler()
    handler.emit = lambda record: caught.append(record.getMessage())
    logger.addHandler(handler)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", RuntimeWarning)
        warnings.showwarning = lambda message, *_, **__: caught.append(str(message))
        try:
            yield caught
        finally:
            logger.removeHandler(handler)


def train(directory, stop, before_step=None, ballast=0, outer=None, **options):
    """One rank's part. `ballast` is the size in bytes of a tensor that counts the steps."""

    @elastic(**outer or {})
    def function(job):
        torch.manual_seed(7)
        state, steps = build(), []
        counts = torch.zeros(ballast // 4)
        extra = {"counts": counts} if ballast else {}
        for step in job.steps(stop, directory=directory, **options, **state, **extra):
            if before_step is not None:
                before_step(job, step)
            train_step(**state)
            counts += 1
            steps.append(step)
        assert torch.equal(counts, torch.full_like(counts, job.step))
        weight, bias = (x.full_tensor() for x in state["model"].parameters())
        moved = torch.cat([(weight - build(False)["model"].weight).flatten(), bias])
        assert moved.unique().numel() == 1
        return steps, moved[0].item()

    with messages() as caught:
        result = function()
    return result and Result(*result, caught)


def run_job(main, size, may_raise=(), **settings):
    """For each rank, what `main()` returned or the last line of its traceback."""
    with ForkedJob(lambda _: main(), size, **settings) as job:
        job.fork_all()
        outcomes = job.outcomes(may_raise)
    return {k: x.strip().splitlines()[-1] if isinstance(x, str) else x for k, x in outcomes.items()}


def run(directory, stop, size, *args, **options):
    """Rank 0's Result."""
    return run_job(lambda: train(directory, stop, *args, **options), size)[0]


def errors_of(directory, stop, size, *args, **options):
    """The error of each rank, all of which must have one."""
    outcomes = run_job(lambda: train(directory, stop, *args, **options), size, range(size))
    assert all(isinstance(outcome, str) for outcome in outcomes.values()), outcomes
    return [outcomes[rank] for rank in range(size)]


def names_in(directory):
    return sorted(os.listdir(directory))


def enter_mount_namespace():
    """For a process that has one thread."""
    user, group = os.getuid(), os.getgid()
    new_user_and_mounts = 0x10000000 | 0x00020000
    assert ctypes.CDLL(None, use_errno=True).unshare(new_user_and_mounts) == 0, ctypes.get_errno()
    for name, text in (
        ("setgroups", "deny"),
        ("uid_map", f"0 {user} 1"),
        ("gid_map", f"0 {group} 1"),
    ):
        Path("/proc/self", name).write_text(text)


def on_a_small_disk(folder, options, function):
    """Calls `function` in a process for which `folder` is a tmpfs with those options."""

    def main():
        enter_mount_namespace()
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder], check=True)
        return function()

    return in_child(main)
