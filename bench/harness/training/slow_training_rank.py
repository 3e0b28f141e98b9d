"""One rank of check_accuracy. Every method has the same model, optimizer, schedule and batches."""

import functools
import gzip
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # Optimizers import it: better once here than in every rank.
import torch.distributed as dist
from support.hosts import HOSTS
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import ringmend.torch

DATA = Path("/usr/share/datasets/fashion-mnist")
SHARE = 128  # Examples for each rank and step.


@functools.cache
def load(split: str) -> tuple[Tensor, Tensor]:
    def read(name: str, header: int) -> Tensor:
        data = bytearray(gzip.decompress((DATA / f"{split}-{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(data, dtype=torch.uint8, offset=header)

    return read("images-idx3", 16).view(-1, 28 * 28), read("labels-idx1", 8).long()


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(28 * 28, 128), nn.ReLU(), nn.Linear(128, 10))


@dataclass(frozen=True)
class Progress:
    steps: int  # How many are done.
    members: int
    is_lowest: bool


class Trainer:
    """Each method trains `model`, and yields before each step and after the last."""

    def __init__(self, data: tuple[Tensor, Tensor], rank: int, steps: int, folder: Path) -> None:
        self.model = network()
        self._images, self._labels = data
        self._rank, self._steps, self._folder = rank, steps, folder
        self._optimizer = torch.optim.Adam(self.model.parameters(), lr=0.004, fused=True)
        self._schedule = torch.optim.lr_scheduler.LinearLR(self._optimizer, 1.0, 0.0, steps)

    def _backward(self, model: nn.Module, step: int, share: int) -> None:
        generator = torch.Generator().manual_seed(step * HOSTS + share)
        rows = torch.randint(len(self._labels), [SHARE], generator=generator)
        images = self._images.index_select(0, rows) / 255
        loss: Any = nn.functional.cross_entropy(model(images), self._labels[rows])
        loss.backward()

    def _update(self) -> None:
        self._optimizer.step()
        self._schedule.step()
        self._optimizer.zero_grad()

    def replica(self, **options: Any) -> Iterator[Progress]:
        replica = ringmend.torch.Replica(self.model, self._optimizer, self._schedule, **options)
        with replica.group as group:
            for step in replica.steps(self._steps):
                yield Progress(step, group.size, replica.should_save)
                for share in replica.shares(HOSTS):
                    self._backward(self.model, step, share)
                self._update()
            yield Progress(self._steps, group.size, replica.should_save)

    def diloco(self, **options: Any) -> Iterator[Progress]:
        diloco = ringmend.torch.DiLoCo(self.model, self._optimizer, self._schedule, **options)
        with diloco.group as group:
            for step in diloco.steps(self._steps):
                yield Progress(step, group.size, diloco.should_save)
                self._backward(self.model, step, self._rank)
                self._update()
            yield Progress(self._steps, group.size, diloco.should_save)

    def ddp(self, backend: str, hook: str | None = None) -> Iterator[Progress]:
        os.environ.update(GLOO_SOCKET_IFNAME="eth0", RINGMEND_ON_FAILURE="abort")
        store = f"file://{self._folder / 'store'}"
        dist.init_process_group(backend, store, rank=self._rank, world_size=HOSTS)
        ddp = DistributedDataParallel(self.model)
        if hook == "fp16":
            ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
        elif hook == "PowerSGD":
            # By default it would send the first 1,000 steps uncompressed.
            state = powerSGD_hook.PowerSGDState(
                None, matrix_approximation_rank=4, start_powerSGD_iter=10
            )
            ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        for step in range(self._steps):
            yield Progress(step, HOSTS, self._rank == 0)
            self._backward(ddp, step, self._rank)
            self._update()
        yield Progress(self._steps, HOSTS, self._rank == 0)
        dist.barrier()
        dist.destroy_process_group()


@dataclass(frozen=True)
class Method:
    train: Callable[[Trainer], Iterator[Progress]]
    with_kills: bool = False


METHODS = {
    "Replica": Method(Trainer.replica),
    "Replica, int8": Method(lambda x: x.replica(compress="int8", error_feedback=False), True),
    "Replica, int4 and error feedback": Method(lambda x: x.replica(compress="int4"), True),
    "DiLoCo": Method(lambda x: x.diloco(sync_every=20, fragments=2, delay=5), True),
    "DDP over Gloo": Method(lambda x: x.ddp("gloo")),
    "DDP over Gloo, fp16": Method(lambda x: x.ddp("gloo", "fp16")),
    "DDP over Gloo, PowerSGD": Method(lambda x: x.ddp("gloo", "PowerSGD")),
    "DDP over Ringmend, PowerSGD": Method(lambda x: x.ddp("ringmend", "PowerSGD")),
}
