"""DistributedDataParallel under on-failure=continue."""

from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllreduceOptions, GradBucket
from torch.nn.parallel import DistributedDataParallel

from ringmend.torch._process_group import ProcessGroup


def survive(ddp: DistributedDataParallel) -> DistributedDataParallel:
    """Makes `ddp` average its gradients over the ranks that took part, and returns it.

    Broadcasts in its forward pass come from the lowest member once their root is lost. It takes the
    model's one communication hook.
    """
    if not isinstance(ddp, DistributedDataParallel):
        raise TypeError(f"survive takes a DistributedDataParallel, not {type(ddp).__name__}")
    if not isinstance(ddp.process_group, ProcessGroup):
        raise ValueError('survive needs a model whose process group has the backend "ringmend"')
    ddp.register_comm_hook(ddp.process_group, _average)
    ddp.register_forward_pre_hook(_begin_forward)
    ddp.register_forward_hook(_end_forward, always_call=True)
    return ddp


def _average(group: ProcessGroup, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    options = AllreduceOptions()
    options.reduceOp = dist.ReduceOp(dist.ReduceOp.AVG)
    gradients = bucket.buffer()
    # A callback chained with `then` would make the next bucket wait until this one is done.
    averaged: torch.futures.Future[torch.Tensor]
    averaged = group.allreduce([gradients], options).future_of(gradients)
    return averaged


def _begin_forward(ddp: Any, _inputs: object) -> None:
    ddp.process_group.replaces_lost_root = True


def _end_forward(ddp: Any, _inputs: object, _output: object) -> None:
    ddp.process_group.replaces_lost_root = False
