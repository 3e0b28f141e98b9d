"""c10d's two ways to change the ranks of a group: `shrink_group` and `_reconfigure`."""

import secrets
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

import ringmend
from ringmend.torch._backend.process_group import ProcessGroup
from ringmend.torch._backend.rendezvous import join_through_store
from ringmend.torch._backend.work import Work


class ShrunkBackend(c10d.Backend):
    """shrink_group puts a c10d.Backend into a group of torch's own. This one passes calls on.

    `job` is set where it takes the place of the default group, and so has to leave the job.
    """

    supports_shrinking = True

    def __init__(self, inner: ProcessGroup, job: ringmend.Group | None) -> None:
        super().__init__(inner.rank(), inner.size())
        self.inner = inner
        self._job = job

    def shrink(self, ranks_to_exclude: list[int], *_: Any, **__: Any) -> "ShrunkBackend":
        shrunk = shrink(self.inner, ranks_to_exclude)
        shrunk._job, self._job = self._job, None
        return shrunk

    def _set_group_uid(self, name: str) -> None:
        """torch calls this once it has registered the backend, as Gloo's and for the CPU alone.

        DDP would then cast it to Gloo's class, and crash. torch does not pass the new group, so
        that is read from the caller.
        """
        group = sys._getframe(1).f_locals.get("new_pg")
        if isinstance(group, dist.ProcessGroup):
            custom = dist.ProcessGroup.BackendType.CUSTOM
            for device in ("cpu", "cuda"):
                group._register_backend(torch.device(device), custom, self)
            group._set_default_backend(custom)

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


def shrink(old: ProcessGroup, excluded: list[int]) -> ShrunkBackend:
    """The result fails when it loses a member, as torch expects, whatever the job's mode is."""
    job = old.group._root
    ranks = [rank for position, rank in enumerate(old._ranks) if position not in excluded]
    group = job.subgroup(ranks, on_failure="abort")
    is_default = old.group is job
    if is_default:  # torch destroys `old` next, which must not take this rank out of the job.
        old.group = job.subgroup([job.rank], on_failure="abort")
    inner = ProcessGroup(group, ranks, old._store, old._timeout)
    return ShrunkBackend(inner, job if is_default else None)


def default_group() -> Any:
    """torch's default group or, once that has been shrunk, the ProcessGroup behind it."""
    world = dist.group.WORLD
    if type(world) is dist.ProcessGroup and world._device_types:
        backend = world._get_backend(world._device_types[0])
        if isinstance(backend, ShrunkBackend):
            return backend.inner
    return world


class ReconfigurableProcessGroup(ProcessGroup):
    """For `enable_reconfigure=True`. Each `reconfigure` starts a job of embedded workers.

    They meet through the store, so any process that shares it may be among them.
    """

    supports_reconfigure = True
    supports_shrinking = False

    def __init__(self, store: c10d.Store, rank: int, size: int, timeout: float | None) -> None:
        # Until the first reconfigure it has no peers, and so init_process_group waits for none.
        self._position = (0, 1)
        super().__init__(join_through_store(c10d.HashStore(), 0, [0], 60), [0], store, timeout)
        self._position, self._ranks = (rank, size), list(range(size))
        self._run = self._refuse
        self._handle = f"{rank:010}-{secrets.token_hex(8)}"  # Sorts in the order of the ranks.

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise ringmend.Error("this group has no peers until _reconfigure has succeeded")

    def rank(self) -> int:
        return self._position[0]

    def size(self) -> int:
        return self._position[1]

    def get_reconfigure_handle(self) -> str:
        return self._handle

    def reconfigure(self, opts: Any) -> Work:
        handles = opts.handles if isinstance(opts.handles, list) else sorted(opts.handles)
        if self._handle not in handles or len(set(handles)) < len(handles):
            raise ValueError("the handles must all differ, and include this process's own")
        self._run = self._refuse
        self.group._native.abort("its process group was reconfigured")
        self.group.close()
        rank, ranks = handles.index(self._handle), list(range(len(handles)))
        store = c10d.PrefixStore(f"reconfigure/{opts.uuid}/", self._store)
        timeout: timedelta = opts.timeout or dist.constants.default_pg_timeout
        self.group = join_through_store(store, rank, ranks, timeout.total_seconds())
        self._position, self._ranks, self._run = (rank, len(ranks)), ranks, self.group._run
        # torch translates the roots and peers of calls through this table.
        if self is dist.group.WORLD:
            dist.distributed_c10d._world.pg_group_ranks[self] = {rank: rank for rank in ranks}
        return Work()

    # The same methods, as torch's C++ side names them.
    getRank = rank
    getSize = size

    def supportsReconfigure(self) -> bool:
        return True
