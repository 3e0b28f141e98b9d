"""Tells Lightning the ranks."""

import os

import torch.distributed as dist
from lightning.fabric.plugins.environments import ClusterEnvironment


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


def sampler_arguments() -> dict[str, int]:
    """For a DistributedSampler. Lightning would derive these from `devices` too."""
    return {"num_replicas": dist.get_world_size(), "rank": dist.get_rank()}
