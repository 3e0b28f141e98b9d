"""Sets torch.distributed up for one attempt, and makes torch forget that attempt afterwards."""

import operator
import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

import ringmend
from ringmend.torch._backend.process_group import ProcessGroup

# torch looks these up by a mesh's ranks, so it would hand the next attempt the previous one's mesh,
# with its groups and with this process at its former position. Other versions lack some of them.
_CACHE_CLEARERS = [
    ("torch.distributed.tensor._api", "DTensor._op_dispatcher.sharding_propagator." + name)
    for name in ("propagate_op_sharding.cache_clear", "_propagate_tensor_meta_cached.cache_clear")
] + [
    ("torch._C", "_clear_DTensor_sharding_propagator_cache"),
    ("torch.distributed.tensor._redistribute", "_gen_transform_infos.cache_clear"),
    ("torch.distributed.tensor._redistribute", "clear_redistribute_planner_cache"),
    ("torch.distributed.tensor._collective_utils", "MeshTopoInfo.build_from_mesh.cache_clear"),
]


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
    if dist.is_initialized():
        dist.destroy_process_group()
    _clear_caches()
    if torch.cuda.is_initialized():
        # Some caches are per thread, and backward passes on a GPU run on a thread of autograd's.
        leaf = torch.zeros((), device="cuda", requires_grad=True)
        leaf.register_hook(lambda _: _clear_caches())
        with torch.enable_grad():
            leaf.clone().backward()
    if random := sys.modules.get("torch.distributed.tensor._random"):
        vars(random)["_rng_tracker"] = None  # It holds a mesh.
    # Compiled graphs contain ranks and group names, and torch recompiles only a few times.
    compiler = sys.modules.get("torch._dynamo.convert_frame")
    if compiler is not None and compiler.input_codes.seen:
        torch.compiler.reset()


def _clear_caches() -> None:
    for module, path in _CACHE_CLEARERS:
        try:
            clear = operator.attrgetter(path)(sys.modules.get(module))
        except AttributeError:
            continue
        clear()
