"""The backend that c10d's `shrink_group` gets from a process group."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist

import ringmend
from ringmend.torch._compat import c10d


class _Shrinkable(Protocol):
    def rank(self) -> int: ...
    def size(self) -> int: ...
    def shrink(self, ranks_to_exclude: list[int]) -> "ShrunkBackend": ...
    def shutdown(self) -> None: ...
    def abort(self) -> None: ...


class ShrunkBackend(c10d.Backend):
    """shrink_group puts a c10d.Backend into a group of torch's own. This one passes calls on.

    `job` is set where it takes the place of the default group, and so has to leave the job.
    """

    supports_shrinking = True

    def __init__(self, inner: _Shrinkable, job: ringmend.Group | None) -> None:
        super().__init__(inner.rank(), inner.size())
        self.inner = inner
        self._job = job
        self._is_registered = False

    def shrink(self, ranks_to_exclude: list[int], *_: Any, **__: Any) -> "ShrunkBackend":
        shrunk = self.inner.shrink(ranks_to_exclude)
        shrunk._job, self._job = self._job, None
        return shrunk

    def _set_group_uid(self, name: str) -> None:
        """torch calls this once it has registered the backend, as Gloo's and for the CPU alone.

        DDP would then cast it to Gloo's class, and crash.
        """
        if not self._is_registered:
            self._is_registered = True
            group = c10d.group_being_shrunk()
            for device in ("cpu", "cuda"):
                c10d.add_backend(group, torch.device(device), "ringmend", self)
            c10d.set_default_backend(group, "ringmend")

    def getBackendName(self) -> str:
        return "ringmend"

    def shutdown(self) -> None:
        self.inner.shutdown()
        if self._job is not None:
            self._job.close()

    def abort(self) -> None:
        self.inner.abort()
        if self._job is not None:
            self._job._native.abort("its process group was aborted")
            self._job.close()


def _forwarding(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.inner, name)(*args, **kwargs)


_FORWARDED = """
    allreduce allreduce_coalesced broadcast reduce allgather allgather_coalesced all_gather_single
    all_gather_single_coalesced gather gather_single scatter reduce_scatter reduce_scatter_single
    reduce_scatter_single_coalesced alltoall all_to_all_single barrier send recv recv_anysource
    set_timeout
"""
for _name in _FORWARDED.split():
    setattr(ShrunkBackend, _name, _forwarding(_name))


def default_group() -> Any:
    """torch's default group or, once that has been shrunk, the ProcessGroup behind it."""
    world = dist.group.WORLD
    if type(world) is dist.ProcessGroup and (devices := c10d.device_types_of(world)):
        backend = c10d.backend_of(world, devices[0])
        if isinstance(backend, ShrunkBackend):
            return backend.inner
    return world
