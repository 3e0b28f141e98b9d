"""Tells Lightning the ranks."""

import contextlib
import datetime
import os
from typing import Any
from unittest import mock

import torch.distributed as dist
from lightning.fabric.plugins.environments import ClusterEnvironment
from lightning.fabric.utilities.distributed import _InfiniteBarrier

from ringmend.torch._elastic.rounds import NO_TIMEOUT


class Environment(ClusterEnvironment):
    """The ranks are torch's, which `elastic` has set up. Lightning then joins nothing itself."""

    creates_processes_externally = True
    main_address = "localhost"
    main_port = 0

    @staticmethod
    def detect() -> bool:
        return False

    def world_size(self) -> int:
        return dist.get_world_size()

    def global_rank(self) -> int:
        return dist.get_rank()

    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", 0))

    def node_rank(self) -> int:
        return int(os.environ.get("GROUP_RANK", 0))

    def set_world_size(self, size: int) -> None:
        """Lightning derives it from `devices`, which does not follow the job."""

    def set_global_rank(self, rank: int) -> None:
        """As `set_world_size`."""


def replace_gloo_barrier(cleanup: contextlib.ExitStack) -> None:
    """While rank 0 prepares data, Lightning has the others wait in a group of Gloo's."""

    def enter(barrier: Any) -> Any:
        barrier.group = dist.new_group(timeout=datetime.timedelta(seconds=NO_TIMEOUT))
        barrier.barrier = lambda: dist.barrier(barrier.group)
        return barrier

    cleanup.enter_context(mock.patch.object(_InfiniteBarrier, "__enter__", enter))


def fit_devices(strategy: Any) -> None:
    """Lightning takes the device at the local rank from `devices`, which is one CPU by default."""
    devices, count = strategy.parallel_devices, strategy.local_rank + 1
    if len(devices) < count and devices[0].type != "cpu":
        raise ValueError(f"devices is {len(devices)}, but this host runs at least {count} ranks")
    if len(devices) < count:
        strategy.parallel_devices = devices[:1] * count


def sampler_arguments() -> dict[str, int]:
    """For a DistributedSampler. Lightning would derive these from `devices` too."""
    return {"num_replicas": dist.get_world_size(), "rank": dist.get_rank()}
