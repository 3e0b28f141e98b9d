"""Finds or starts the Ringmend group behind each process group that torch asks for."""

import os
import warnings
from typing import Any

import torch
from torch.distributed import HashStore, Store
from torch.distributed.constants import default_pg_timeout

import ringmend
from ringmend._join import has_joined_inherited_job, inherited_job
from ringmend.torch._backend.future import make_wait_all_interruptible
from ringmend.torch._backend.mixed import MixedProcessGroup, create_other_backends
from ringmend.torch._backend.options import apply_nccl_options, call_timeout, on_failure_of
from ringmend.torch._backend.process_group import ProcessGroup, ProcessGroupSource
from ringmend.torch._backend.reconfigure import ReconfigurableProcessGroup
from ringmend.torch._backend.rendezvous import all_agree, innermost, join_through_store
from ringmend.torch._backend.shrunk import default_group
from ringmend.torch._compat import TORCH_VERSION, c10d, require_supported_torch
from ringmend.torch._compat.version import version_text


def create_process_group(options: Any, backend_options: object) -> ProcessGroup:
    require_supported_torch('the backend "ringmend" of torch.distributed')
    make_wait_all_interruptible()
    request = c10d.group_request(options)
    ranks = list(options.global_ranks_in_group)  # Empty for the default group.
    world = default_group()
    store, timeout = options.store, call_timeout(options.timeout)
    if request.is_reconfigurable:
        return ReconfigurableProcessGroup(store, options.group_rank, options.group_size, timeout)
    others = None
    if any(name != "ringmend" for name in request.backends.values()):
        # First, so that a backend that is refused leaves no worker behind.
        others = create_other_backends(options, request)
    result: ProcessGroup
    if isinstance(backend_options, ProcessGroupSource):
        result = backend_options.make_process_group(store)
    elif ranks and isinstance(world, ProcessGroup):
        if world._timeout is None and options.timeout == default_pg_timeout:
            timeout = None  # The job's setting applies, as it does to the default group.
        result = world.subgroup(ranks, store, timeout, on_failure_of(backend_options))
    elif isinstance(backend_options, ringmend.Group):  # From `elastic`.
        result = ProcessGroup(backend_options, backend_options.members, store, timeout)
    else:
        result = ProcessGroup(*_join(options, ranks), store, timeout)
    apply_nccl_options(result.group, backend_options)

    if others is not None:
        own = [torch.device(x) for x, name in request.backends.items() if name == "ringmend"]
        result = MixedProcessGroup(result, others, own)
    _bind_device(result, request.torch_group.bound_device_id)
    return result


def _bind_device(group: ProcessGroup, device: torch.device | None) -> None:
    """An older torch gets only a warning, since frameworks pass a device as a hint."""
    if TORCH_VERSION >= c10d.SPLITTING_SINCE:
        group.bound_device_id = device
    elif device is not None:
        warnings.warn(
            f"binding a device_id needs torch {version_text(c10d.SPLITTING_SINCE)} or later, "
            f"but torch {torch.__version__} is installed: the group cannot use split_group",
            RuntimeWarning,
            stacklevel=2,
        )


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
