"""Finds or starts the Ringmend group behind each process group that torch asks for."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

import ringmend
from ringmend.torch._process_group import ProcessGroup
from ringmend.torch._rendezvous import join_through_store

# With one of these, a launcher or the user has already said who is in the job.
_JOB_VARIABLES = ("RINGMEND_WORKER", "RINGMEND_PEERS", "RINGMEND_CLUSTER")

_launched_job_used = False


def create_process_group(options: Any, _backend_options: object) -> ProcessGroup:
    rank, size = options.group_rank, options.group_size
    ranks = list(options.global_ranks_in_group)  # Empty for the default group.
    world = dist.group.WORLD
    if ranks and isinstance(world, ProcessGroup):
        group = world.group.subgroup(ranks)
    else:
        launched = None if ranks else _join_launched_job(rank, size)
        seconds = options.timeout.total_seconds()
        group = launched or join_through_store(options.store, rank, size, seconds)
        ranks = list(range(size))
    return ProcessGroup(group, ranks, options.store, _call_timeout(options.timeout))


def _join_launched_job(rank: int, size: int) -> ringmend.Group | None:
    """Joins the job that the environment describes. Returns None after the first time."""
    global _launched_job_used
    if _launched_job_used or not any(os.environ.get(name) for name in _JOB_VARIABLES):
        return None
    group = ringmend.init(rank=rank)
    _launched_job_used = True
    # Under on-failure=continue a job may have fewer members than it has ranks.
    if group.members[-1] >= size or (group.size < size and not group.continues):
        with group:
            raise ValueError(f"torch's world size is {size}, but the job has {group.size} ranks")
    return group


def _call_timeout(timeout: timedelta) -> float | None:
    """torch's timeout, unless that is only its default and the user has set Ringmend's."""
    if timeout == dist.constants.default_pg_timeout and os.environ.get("RINGMEND_TIMEOUT"):
        return None
    return timeout.total_seconds()
