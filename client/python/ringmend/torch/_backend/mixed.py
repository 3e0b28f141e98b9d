"""A process group with another backend for some devices, as in "cpu:gloo,cuda:ringmend".

Once a backend returns a Python ProcessGroup, torch uses that for every device and creates no
further backends. So this class creates them, and passes them the calls on their devices.
"""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ringmend.torch._backend.future import untraced
from ringmend.torch._backend.process_group import ProcessGroup
from ringmend.torch._compat import c10d


def create_other_backends(options: Any, request: c10d.GroupRequest) -> Any:
    """Returns torch's own ProcessGroup, with each backend but Ringmend registered in it."""
    others = request.torch_group
    own_store = options.store
    store = own_store.underlying_store  # Without the prefix of Ringmend's device.
    for device, name in request.backends.items():
        if name != "ringmend" and torch.device(device) not in c10d.device_types_of(others):
            options.store = dist.PrefixStore(f"{device}/", store)
            c10d.add_backend(others, torch.device(device), name, c10d.create_backend(name, options))
    options.store = own_store
    # Its default is the backend of the accelerator, which may be Ringmend and so absent from it.
    c10d.set_default_backend(others, request.backends[c10d.device_types_of(others)[0].type])
    c10d.finish_group(others, options.group_id)
    return others


class MixedProcessGroup(ProcessGroup):
    """`others` serves the device types that it has a backend for, and Ringmend `own_devices`."""

    def __init__(self, base: ProcessGroup, others: Any, own_devices: list[torch.device]) -> None:
        super().__init__(base.group, base._ranks, base._store, base._timeout)
        self._name, self._description = base._name, base._description
        self._others = others
        self._other_types = {device.type for device in c10d.device_types_of(others)}
        self._own_devices = own_devices

    @property
    def _device_types(self) -> list[torch.device]:
        if not c10d.is_registered(self):
            return []
        return [*c10d.device_types_of(self._others), *self._own_devices]

    def _get_backend(self, device: torch.device) -> Any:
        if device.type in self._other_types:
            return c10d.backend_of(self._others, device)
        return super()._get_backend(device)

    def split_group(self, *args: Any, **options: Any) -> Any:
        wanted = options.pop("device_types", None) or self._device_types
        own_devices = [device for device in self._own_devices if device in wanted]
        other_devices = [device for device in wanted if device.type in self._other_types]
        own = super().split_group(*args, **options) if own_devices else None
        others = None
        if other_devices:
            others = self._others.split_group(*args, device_types=other_devices, **options)
        return MixedProcessGroup(own, others, own_devices) if own and others else own or others

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        self._others.set_timeout(timeout)

    def shutdown(self) -> None:
        super().shutdown()
        self._others.shutdown()

    def abort(self) -> None:
        self._others.abort()
        super().abort()


def _device_type_of(argument: Any) -> str | None:
    match argument:
        case torch.device():
            return argument.type
        case torch.Tensor() | dist.BarrierOptions():
            return argument.device.type
        case list() | tuple():
            return next(filter(None, map(_device_type_of, argument)), None)
        case _:
            return None


def _dispatching(name: str, name_in_torch: str) -> Callable[..., Any]:
    @untraced
    def method(self: MixedProcessGroup, *args: Any, **kwargs: Any) -> Any:
        if (_device_type_of([*args, *kwargs.values()]) or "cpu") in self._other_types:
            return getattr(self._others, name_in_torch)(*args, **kwargs)
        return getattr(ProcessGroup, name)(self, *args, **kwargs)

    return method


# The methods that depend on a device, and torch's Python name for those that its C++ side calls.
_METHODS = """
    allreduce allreduce_coalesced broadcast reduce allgather allgather_coalesced all_gather_single
    all_gather_single_coalesced gather gather_single scatter reduce_scatter reduce_scatter_single
    reduce_scatter_single_coalesced alltoall all_to_all_single barrier monitored_barrier send recv
    recv_anysource _allgather_base allgather_into_tensor_coalesced _reduce_scatter_base
    reduce_scatter_tensor_coalesced alltoall_base _start_coalescing _end_coalescing
"""
_NAMES_IN_TORCH = {name: name for name in _METHODS.split()} | {
    "recvAnysource": "recv_anysource",
    "start_coalescing": "_start_coalescing",
    "end_coalescing": "_end_coalescing",
}
for _name, _name_in_torch in _NAMES_IN_TORCH.items():
    setattr(MixedProcessGroup, _name, _dispatching(_name, _name_in_torch))
