"""Private names of torch.distributed, and how its versions differ for a backend in Python."""

import inspect
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist

from ringmend.torch._compat.version import (
    TORCH_VERSION,
    import_private,
    require_supported_torch,
    torch_has_changed,
)

__all__ = ["AllgatherOptions", "Backend", "WorkResult"]

# A backend receives or returns these classes, but torch.distributed does not export them.
if TYPE_CHECKING:
    from torch._C._distributed_c10d import AllgatherOptions, Backend, WorkResult
else:
    AllgatherOptions = import_private("torch._C._distributed_c10d", "AllgatherOptions")
    Backend = import_private("torch._C._distributed_c10d", "Backend")
    WorkResult = import_private("torch._C._distributed_c10d", "WorkResult")

# From this version on, Python can subclass Backend, which shrink_group needs.
# torch also creates its own backends as it does those of others, and passes each one more options.
PYTHON_BACKENDS_SINCE = (2, 14)
HAS_PYTHON_BACKENDS = TORCH_VERSION >= PYTHON_BACKENDS_SINCE

# Before this version, split_group asks a group that it has not yet registered for its devices, and
# then for a C++ backend on them. DeviceMesh splits any group that is bound to a device.
SPLITTING_SINCE = (2, 16)

# The methods of ProcessGroup that older versions lack, or know only by another name.
_METHODS_SINCE = {
    "all_gather_single": (2, 13),
    "all_gather_single_coalesced": (2, 13),
    "all_to_all_single": (2, 13),
    "reduce_scatter_single": (2, 13),
    "reduce_scatter_single_coalesced": (2, 13),
    "gather_single": (2, 14),
}


def has_method(name: str) -> bool:
    """Whether torch's own ProcessGroup has the collective `name`."""
    return _METHODS_SINCE.get(name, TORCH_VERSION) <= TORCH_VERSION


class GroupRequest(NamedTuple):
    """What torch knows about the group that it is creating, beyond its documented options."""

    backends: dict[str, str]  # The name of the backend for each type of device.
    torch_group: Any  # torch's own ProcessGroup, which it drops if a backend returns another.
    is_reconfigurable: bool


def group_request(options: Any) -> GroupRequest:
    """For the function that creates a backend, to which torch has passed `options`.

    No version passes the backends of the other devices, so they are read from torch's frame.
    """
    caller = "_new_process_group_helper"
    backends = _local_of(caller, "backend_config").get_device_backend_map()
    if HAS_PYTHON_BACKENDS:
        return GroupRequest(backends, options.process_group, options.enable_reconfigure)
    return GroupRequest(backends, _local_of(caller, "pg"), is_reconfigurable=False)


def group_being_shrunk() -> Any:
    """The group into which shrink_group is putting a backend. torch does not pass it to that."""
    return _local_of("_create_shrunk_process_group", "new_pg")


def _local_of(function: str, name: str) -> Any:
    """A variable of `function` in torch.distributed, which must be among this thread's callers."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == function and frame.f_globals is vars(dist.distributed_c10d):
            if name in frame.f_locals:
                return frame.f_locals[name]
            break
        frame = frame.f_back
    raise torch_has_changed(f"the variable {name} of torch.distributed's {function}")


def create_backend(name: str, options: Any) -> Any:
    """Creates the backend `name` as torch would, whose function for that makes a whole group."""
    basic = (options.store, options.group_rank, options.group_size, options.timeout)
    if name == "gloo" and not HAS_PYTHON_BACKENDS:
        return dist.ProcessGroupGloo(*basic)
    if name.upper() not in dist.Backend._plugins:
        require_supported_torch(f'a group with both "{name}" and "ringmend"', PYTHON_BACKENDS_SINCE)
    plugin = dist.Backend._plugins[name.upper()]
    return plugin.creator_fn(*((options, None) if plugin.extended_api else basic))


# torch's own ProcessGroup holds a backend for each type of device, and has no public way to list,
# get or add them.


def device_types_of(group: Any) -> list[torch.device]:
    return list(group._device_types)


def backend_of(group: Any, device: torch.device) -> Any:
    return group._get_backend(device)


def add_backend(group: Any, device: torch.device, name: str, backend: object) -> None:
    group._register_backend(device, dist.Backend.backend_type_map[name], backend)


def set_default_backend(group: Any, name: str) -> None:
    group._set_default_backend(dist.Backend.backend_type_map[name])


def finish_group(group: Any, name: str) -> None:
    """Does what torch does to a group that it keeps, once that has its backends."""
    group._set_group_name(name)
    # Older versions check for NaN only inside NCCL's backend.
    if HAS_PYTHON_BACKENDS and os.environ.get("TORCH_DIST_NAN_CHECK") == "1":
        import_private("torch._C._distributed_c10d", "NanCheckHook").attach(group)


def is_registered(group: dist.ProcessGroup) -> bool:
    """Whether torch has finished creating `group`. The public queries raise until then."""
    return group in dist.distributed_c10d._world.pg_map


def set_rank_table(group: dist.ProcessGroup, group_ranks: dict[int, int]) -> None:
    """Replaces the table through which torch translates the roots and peers of calls.

    It maps global ranks to those in `group`, and torch keeps the old one after a reconfigure.
    """
    dist.distributed_c10d._world.pg_group_ranks[group] = group_ranks


def premul_factor(op: dist.ReduceOp) -> Any:
    """The factor of a PREMUL_SUM, which every supported version puts into its pickled state."""
    state: Callable[[], tuple[object, Any]] = op.__getstate__  # type: ignore[assignment]
    return state()[1]
