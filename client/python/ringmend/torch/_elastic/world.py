"""Sets torch.distributed up for one attempt, and makes torch forget that attempt afterwards."""

import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import Store

import ringmend
from ringmend.torch._backend.process_group import ProcessGroup
from ringmend.torch._compat.caches import (
    clear_dtensor_caches,
    forget_dtensor_generator,
    has_compiled,
)
from ringmend.torch._compat.deepspeed import forget_deepspeed


class _NoStore(Store):
    """torch needs a store, but no process could host one that outlives a worker loss."""

    def _refuse(self, *_: object) -> Any:
        raise ringmend.Error(
            "an elastic function has no store, and so no group of another backend, which a worker "
            "loss would leave hanging: leave out `backend`"
        )

    set = get = add = check = wait = compare_set = _refuse  # type: ignore[assignment]

    def clone(self) -> Store:
        return self


_STORE = _NoStore()  # torch's C++ side does not keep the Python object alive.


def start_world(group: ringmend.Group) -> None:
    """Makes `group` the default process group."""
    hook = sys.excepthook
    dist.init_process_group(
        "ringmend", store=_STORE, rank=group.index, world_size=group.size, pg_options=group
    )
    sys.excepthook = hook  # torch wraps it again at each call.
    world = dist.group.WORLD
    assert isinstance(world, ProcessGroup)
    world._timeout = None  # The job's setting, in place of torch's default.
    # Accelerate, Lightning and many scripts read these. LOCAL_RANK names the GPU, and so it stays.
    os.environ.update(RANK=str(group.index), WORLD_SIZE=str(group.size))


def stop_world() -> None:
    forget_deepspeed()
    if dist.is_initialized():
        dist.destroy_process_group()
    clear_dtensor_caches()
    if torch.cuda.is_initialized():
        # Some caches are per thread, and backward passes on a GPU run on a thread of autograd's.
        leaf = torch.zeros((), device="cuda", requires_grad=True)
        leaf.register_hook(lambda _: clear_dtensor_caches())
        with torch.enable_grad():
            leaf.clone().backward()
    forget_dtensor_generator()
    # Compiled graphs contain ranks and group names, and torch recompiles only a few times.
    if has_compiled():
        torch.compiler.reset()
