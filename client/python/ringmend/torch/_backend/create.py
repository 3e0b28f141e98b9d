"""Finds or starts the Ringmend group behind each process group that torch asks for."""

import os
import sys
import warnings
from typing import Any

import torch
from torch._C._distributed_c10d import HashStore, Store
from torch.distributed.constants import default_pg_timeout

import ringmend
from ringmend._join import has_joined_inherited_job, inherited_job
from ringmend.torch._backend.mixed import MixedProcessGroup, create_other_backends
from ringmend.torch._backend.nccl_options import apply_nccl_options
from ringmend.torch._backend.process_group import ProcessGroup, call_timeout, on_failure_of
from ringmend.torch._backend.rendezvous import all_agree, innermost, join_through_store
from ringmend.torch._backend.resize import ReconfigurableProcessGroup, default_group
from ringmend.torch._replica.domain import Domain, DomainProcessGroup


def create_process_group(options: Any, backend_options: object) -> ProcessGroup:
    # torch does not pass the backends of the other devices, so they are read from its caller.
    config = sys._getframe(1).f_locals.get("backend_config")
    backends: dict[str, str] = config.get_device_backend_map() if config else {}

    ranks = list(options.global_ranks_in_group)  # Empty for the default group.
    world = default_group()
    store, timeout = options.store, call_timeout(options.timeout)
    if getattr(options, "enable_reconfigure", False):
        return ReconfigurableProcessGroup(store, options.group_rank, options.group_size, timeout)
    result: ProcessGroup
    if isinstance(backend_options, Domain):
        result = DomainProcessGroup(backend_options, backend_options.ranks, store, None)
    elif ranks and isinstance(world, ProcessGroup):
        if world._timeout is None and options.timeout == default_pg_timeout:
            timeout = None  # The job's setting applies, as it does to the default group.
        result = world.subgroup(ranks, store, timeout, on_failure_of(backend_options))
    elif isinstance(backend_options, ringmend.Group):  # From `elastic`.
        result = ProcessGroup(backend_options, backend_options.members, store, timeout)
    else:
        result = ProcessGroup(*_join(options, ranks), store, timeout)
    apply_nccl_options(result.group, backend_options)

    torchs_group = getattr(options, "process_group", None)  # Older versions have none.
    if any(name != "ringmend" for name in backends.values()):
        if torchs_group is None:
            warnings.warn(
                "with this version of torch, Ringmend serves every device of the group: use "
                "new_group(backend=...) for another backend",
                RuntimeWarning,
                stacklevel=2,
            )
        else:
            own = [torch.device(device) for device, name in backends.items() if name == "ringmend"]
            result = MixedProcessGroup(result, create_other_backends(options, backends), own)
    if torchs_group is not None:
        result.bound_device_id = torchs_group.bound_device_id
    return result


def _join(options: Any, ranks: list[int]) -> tuple[ringmend.Group, list[int]]:
    """Returns the job's group, and the Ringmend rank of each of torch's group ranks."""
    rank, size, seconds = options.group_rank, options.group_size, options.timeout.total_seconds()
    if not ranks and _is_inherited_job(options.store, rank, size, seconds):
        return _join_inherited_job(rank, size), list(range(size))
    ranks = ranks or list(range(size))
    group = join_through_store(options.store, rank, ranks, seconds)
    # The global ranks may have been too large to be used.
    return group, ranks if max(ranks) in group.members else list(range(size))


def _is_inherited_job(store: Store, rank: int, size: int, timeout: float) -> bool:
    """Whether torch's default group is the job that the environment describes.

    It is not if a trainer has started a job of its own, whose processes inherit its variables. One
    of those may have the trainer's rank by chance, so all ranks of the group decide together.
    """
    if not inherited_job():
        return False
    if size > 1 and isinstance(innermost(store), HashStore):
        return True  # That store cannot connect processes, so it is only a placeholder.
    peers = os.environ.get("RINGMEND_PEERS", "").strip().rstrip(",")
    job_size = peers.count(",") + 1 if peers else int(os.environ.get("ROLE_WORLD_SIZE") or size)
    job_rank = int(os.environ.get("RINGMEND_RANK") or rank)
    fits = (job_rank, job_size) == (rank, size) and not has_joined_inherited_job()
    return all_agree(store, rank, size, fits, timeout)


def _join_inherited_job(rank: int, size: int) -> ringmend.Group:
    group = ringmend.init(rank=rank)
    # Under on-failure=continue a job may have fewer members than it has ranks.
    if group.members[-1] >= size or (group.size < size and not group.continues):
        with group:
            raise ValueError(f"torch's world size is {size}, but the job has {group.size} ranks")
    return group
