"""c10d's ProcessGroup over a Ringmend group.

It is written in Python because a C++ backend would be tied to one build of torch.
"""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.autograd import profiler

import ringmend
from ringmend._core import ANY_RANK, Verb
from ringmend.torch._backend.completer import Completer
from ringmend.torch._backend.cuda import Tensors, run_on_gpu
from ringmend.torch._backend.diagnostics import check_for_nan, profiled, warn_of_partial_sum
from ringmend.torch._backend.future import in_backward, untraced
from ringmend.torch._backend.nccl_options import apply_nccl_options
from ringmend.torch._backend.sparse import all_reduce_sparse
from ringmend.torch._backend.tensors import (
    broadcast_from_any,
    export,
    is_integer,
    movable,
    reduction,
    run_in_place,
)
from ringmend.torch._backend.work import Transfer, Work

_TRANSFERS = (Verb.SEND, Verb.RECV)
REDUCING = (Verb.ALL_REDUCE, Verb.REDUCE, Verb.REDUCE_SCATTER)
# What a blocking call returns. Its caller only ever waits for it.
_DONE = Work()

Method = Callable[..., Work]


def _takes(options_type: type[Any]) -> Callable[[Method], Method]:
    """Marks a method whose last argument is an `options_type`.

    torch also accepts shorter forms, such as `allreduce(tensor)` and `broadcast(tensor, root=0)`.
    Its own binding expands those, and calls the method again.
    """

    def decorate(method: Method) -> Method:
        binding = getattr(dist.ProcessGroup, method.__name__, None)

        @untraced
        @functools.wraps(method)
        def expand(self: "ProcessGroup", *args: Any, **kwargs: Any) -> Any:
            if "opts" in kwargs or (args and isinstance(args[-1], options_type)):
                return method(self, *args, **kwargs)
            if binding is None:  # This version of torch knows the method by an older name.
                return method(self, *args, opts=options_type(), **kwargs)
            return binding(self, *args, **kwargs)

        return expand

    return decorate


def _refuse_summed_gradients(tensors: Tensors) -> None:
    if any(x.is_floating_point() or x.is_complex() for x in tensors):
        raise ringmend.Error(
            "under on-failure=continue, gradients that are summed and divided by the world size "
            "would be too small after a worker loss: call ringmend.torch.survive(ddp) on a "
            "DistributedDataParallel model, or reduce with ReduceOp.AVG"
        )


def call_timeout(timeout: timedelta) -> float | None:
    """torch's timeout, unless that is only its default and the user has set Ringmend's."""
    if timeout == dist.constants.default_pg_timeout and os.environ.get("RINGMEND_TIMEOUT"):
        return None
    return timeout.total_seconds()


@dataclasses.dataclass
class Options:
    """The `pg_options` of a new group.

    In a job with on-failure=continue, a group with `on_failure="abort"` fails for good when it
    loses a member, and runs as fast as in a job with on-failure=abort.
    """

    __module__ = "ringmend.torch"

    on_failure: Literal["abort"] | None = None
    _timeout = None  # DeviceMesh reads it.

    def __post_init__(self) -> None:
        if self.on_failure not in ("abort", None):
            raise ValueError(f'on_failure must be "abort" or None, not {self.on_failure!r}')


def on_failure_of(options: object) -> Literal["abort"] | None:
    return options.on_failure if isinstance(options, Options) else None


class _SplitSource(c10d.Backend):
    """The backend of a group with a `device_id`, which new_group requires to be a c10d.Backend.

    A Ringmend subgroup is made by its members alone, so the other ranks have nothing to do.
    """

    supports_splitting = True

    def eager_connect_single_device(self, device: torch.device | None) -> None: ...
    def perform_nocolor_split(self, device: torch.device) -> None: ...


class ProcessGroup(dist.ProcessGroup):
    """`ranks` holds the Ringmend rank of each of torch's group ranks."""

    # torch reads these from the object that _get_backend returns, which is this one.
    supports_coalescing = False
    supports_splitting = True

    def __init__(
        self, group: ringmend.Group, ranks: list[int], store: c10d.Store, timeout: float | None
    ) -> None:
        super().__init__(ranks.index(group.rank), len(ranks))
        self.group = group
        self.replaces_lost_root = False  # If set, broadcast() falls back on the lowest member.
        self._continues = group.continues
        self._run = group._run
        self._ranks = ranks
        self._ascending = ranks == sorted(ranks)
        self._store = store
        self._timeout = timeout
        self._completer = Completer()
        self._batch: list[Work] | None = None
        self._sequence = 0  # Counts collectives.
        self._checks_for_nan = os.environ.get("TORCH_DIST_NAN_CHECK") == "1"
        self._warned_of_partial_sum = False
        self._name = self._description = ""

    # Starting calls

    def _call(
        self,
        verb: Verb,
        out: Tensors,
        x: Tensors,
        opts: Any,
        op: str = "sum",
        root: int = 0,
        result: Tensors = (),
    ) -> Work:
        """Makes one collective call. `out` is empty for one that works in place.

        `result` is what Work.result returns, where the caller's tensors differ from `out`.
        """
        is_sum = self._continues and op == "sum" and verb in REDUCING
        if is_sum and verb is Verb.ALL_REDUCE and in_backward():
            _refuse_summed_gradients(x)
        self._completer.wait_for_callbacks()
        limit = opts.timeout.total_seconds()  # Negative unless it was set.
        timeout = limit if limit > 0 else self._timeout
        start = profiled(self._start) if profiler._is_profiler_enabled else self._start
        work = start(verb, out, x, result, op, root, 0, timeout, getattr(opts, "asyncOp", True))
        if is_sum and not in_backward():
            self._warn_if_ranks_are_lost()
            if work is not _DONE:
                work.after_wait = self._warn_if_ranks_are_lost
        return work

    def _transfer(self, verb: Verb, tensors: Tensors, peer: int, tag: int) -> Work:
        start = profiled(self._start) if profiler._is_profiler_enabled else self._start
        return start(verb, (), tensors, (), "sum", peer, tag, self._timeout, True)

    def _start(self, verb: Verb, out: Tensors, x: Tensors, result: Tensors, *options: Any) -> Work:
        """The native Group.run, on torch's tensors. `options` are its arguments after `x`."""
        _op, peer, _tag, _timeout, async_op = options
        result = result or out or x
        if self._checks_for_nan:
            check_for_nan(verb, x, is_root=peer == self.group.rank)
        if verb not in REDUCING:
            out, x = movable(out), movable(x)
        if x[0].is_cuda if x else out and out[0].is_cuda:
            call = run_on_gpu(self._run, verb, out, x, *options)
        else:
            outputs = [export(tensor) for tensor in out] if out else None
            inputs = export(x[0]) if len(x) == 1 else [export(tensor) for tensor in x]
            call = self._run(verb, outputs, inputs, *options)
        if verb in _TRANSFERS:
            work: Work = Transfer(call, result, self._ranks)
        else:
            self._sequence += 1
            if not async_op:
                return _DONE
            work = Work([call], result, self._completer, self._sequence)
        if self._batch is not None:
            self._batch.append(work)
        return work

    def _warn_if_ranks_are_lost(self) -> None:
        if not self._warned_of_partial_sum and self.group.size < len(self._ranks):
            self._warned_of_partial_sum = True
            warn_of_partial_sum(self.group.size, len(self._ranks))

    def _merge(self, works: Sequence[Work]) -> Work:
        calls = [call for work in works for call in work.calls]
        outputs = [tensor for work in works for tensor in work.outputs]
        ordered = not any(isinstance(work, Transfer) for work in works)
        merged = Work(calls, outputs, self._completer if ordered else None, self._sequence)
        merged.after_wait = next((work.after_wait for work in works if work.after_wait), None)
        return merged

    def _rank_of(self, group_rank: int) -> int:
        if not 0 <= group_rank < len(self._ranks):
            raise ValueError(f"there is no rank {group_rank} in a group of {len(self._ranks)}")
        return self._ranks[group_rank]

    def _parts(self, parts: Tensors) -> Tensors:
        """One part for each group rank, put in the order of Ringmend's ranks."""
        if len(parts) != len(self._ranks):
            raise ValueError(
                f"a group of {len(self._ranks)} needs as many tensors, but got {len(parts)}"
            )
        if self._ascending:
            return parts
        return [parts[i] for i in sorted(range(len(parts)), key=self._ranks.__getitem__)]

    def _equal_parts(self, whole: Tensor) -> Tensors:
        if self._ascending:
            return [whole]
        return self._parts(whole.view(len(self._ranks), -1).unbind())

    def _rows(self, whole: Tensor, counts: Sequence[int]) -> Tensors:
        size = len(self._ranks)
        if not counts and len(whole) % size:
            raise ValueError(f"{len(whole)} rows do not divide equally among {size} ranks")
        return self._parts(whole.detach().split(list(counts) or [len(whole) // size] * size))

    # Collectives

    @_takes(c10d.AllreduceOptions)
    def allreduce(self, tensors: Tensors, opts: Any) -> Work:
        op, tensors = reduction(opts, tensors, in_place=True)
        if len(tensors) == 1 and tensors[0].is_sparse:
            if self._continues:
                raise ValueError("on-failure=continue cannot reduce a sparse tensor")
            all_reduce_sparse(self.group, tensors[0], op, self._timeout)
            return Work(outputs=tensors)
        if op == "avg" and all(map(is_integer, tensors)):  # NCCL has it, so Lightning uses it.
            self._completer.wait_for_callbacks()
            run_in_place(self.group, Verb.ALL_REDUCE, tensors, timeout=self._timeout)
            return Work(outputs=[x.div_(self.group.size, rounding_mode="trunc") for x in tensors])
        is_checked = self._continues or self._checks_for_nan or profiler._is_profiler_enabled
        if (
            getattr(opts, "asyncOp", True)
            or is_checked
            or len(tensors) != 1
            or not tensors[0].is_cpu
        ):
            return self._call(Verb.ALL_REDUCE, (), tensors, opts, op)
        # The commonest call skips the steps of _call that would do nothing for it.
        self._completer.wait_for_callbacks()
        limit = opts.timeout.total_seconds()
        x = export(tensors[0])
        self._run(Verb.ALL_REDUCE, None, x, op, 0, 0, limit if limit > 0 else self._timeout, False)
        self._sequence += 1
        return _DONE

    @_takes(c10d.AllreduceCoalescedOptions)
    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Work:
        op, tensors = reduction(opts, tensors, in_place=True)
        return self._call(Verb.ALL_REDUCE, (), tensors, opts, op)

    @_takes(c10d.BroadcastOptions)
    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        if self.replaces_lost_root:
            broadcast_from_any(self.group, tensors, self._rank_of(opts.rootRank), self._timeout)
            return Work(outputs=tensors)
        return self._call(Verb.BROADCAST, (), tensors, opts, root=self._rank_of(opts.rootRank))

    @_takes(c10d.ReduceOptions)
    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        root = self._rank_of(opts.rootRank)
        op, tensors = reduction(opts, tensors, in_place=root == self.group.rank)
        return self._call(Verb.REDUCE, (), tensors, opts, op, root)

    @_takes(c10d.AllgatherOptions)
    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        return self._merge(
            [
                self._call(Verb.ALL_GATHER, self._parts(parts), [x], opts, result=parts)
                for parts, x in zip(outputs, inputs, strict=True)
            ]
        )

    @_takes(c10d.AllgatherOptions)
    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        # Here `outputs` has a list for each rank, where allgather has one for each input.
        return self.allgather(list(zip(*outputs, strict=True)), inputs, opts)

    @_takes(c10d.AllgatherOptions)
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self._call(
            Verb.ALL_GATHER, self._equal_parts(output), [input], opts, result=[output]
        )

    @_takes(c10d.AllgatherOptions)
    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return self._merge([self.all_gather_single(out, x, opts) for out, x in pairs])

    @_takes(c10d.GatherOptions)
    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        root = self._rank_of(opts.rootRank)
        if root != self.group.rank:
            return self._call(Verb.GATHER, (), inputs, opts, root=root)
        return self._call(
            Verb.GATHER, self._parts(outputs[0]), inputs, opts, root=root, result=outputs[0]
        )

    @_takes(c10d.GatherOptions)
    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        root = self._rank_of(opts.rootRank)
        parts = self._equal_parts(output) if root == self.group.rank else ()
        return self._call(Verb.GATHER, parts, [input], opts, root=root, result=[output])

    @_takes(c10d.ScatterOptions)
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        root = self._rank_of(opts.rootRank)
        parts = self._parts(inputs[0]) if root == self.group.rank else ()
        return self._call(Verb.SCATTER, outputs, parts, opts, root=root)

    @_takes(c10d.ReduceScatterOptions)
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return self._merge([self._reduce_scatter(out, self._parts(x), opts) for out, x in pairs])

    @_takes(c10d.ReduceScatterOptions)
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self._reduce_scatter(output, self._equal_parts(input), opts)

    @_takes(c10d.ReduceScatterOptions)
    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return self._merge([self.reduce_scatter_single(out, x, opts) for out, x in pairs])

    def _reduce_scatter(self, output: Tensor, parts: Tensors, opts: Any) -> Work:
        if self._continues:
            raise ringmend.Error(
                "under on-failure=continue torch has no reduce_scatter: FSDP shards the model, so "
                "a lost rank is lost state; shard over ringmend.torch.domain_mesh(), or make the "
                'group with pg_options=ringmend.torch.Options(on_failure="abort")'
            )
        op, parts = reduction(opts, parts, in_place=False)
        return self._call(Verb.REDUCE_SCATTER, [output], parts, opts, op)

    @_takes(c10d.AllToAllOptions)
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        out, x = self._parts(outputs), self._parts(inputs)
        return self._call(Verb.ALL_TO_ALL, out, x, opts, result=outputs)

    @_takes(c10d.AllToAllOptions)
    def all_to_all_single(
        self, output: Tensor, input: Tensor, out_rows: list[int], in_rows: list[int], opts: Any
    ) -> Work:
        out, x = self._rows(output, out_rows), self._rows(input, in_rows)
        return self._call(Verb.ALL_TO_ALL, out, x, opts, result=[output])

    @_takes(c10d.BarrierOptions)
    def barrier(self, opts: Any) -> Work:
        return self._call(Verb.BARRIER, (), (), opts)

    @untraced
    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """An ordinary barrier, since its TimeoutError already names all late ranks."""
        self.group.barrier(timeout=timeout.total_seconds() if timeout else self._timeout)

    @untraced
    def send(self, tensors: Tensors, dstRank: int, tag: int = 0) -> Work:
        return self._transfer(Verb.SEND, tensors, self._rank_of(dstRank), tag)

    @untraced
    def recv(self, tensors: Tensors, srcRank: int, tag: int = 0) -> Work:
        return self._transfer(Verb.RECV, tensors, self._rank_of(srcRank), tag)

    @untraced
    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self._transfer(Verb.RECV, tensors, ANY_RANK, tag)

    def start_coalescing(self, device: torch.device) -> None:
        self._batch = []

    @untraced
    def end_coalescing(self, device: torch.device) -> Work:
        batch, self._batch = self._batch or [], None
        return self._merge(batch)

    # The same methods, as older versions of torch or its C++ side name them.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
    recvAnysource = recv_anysource
    _start_coalescing = start_coalescing
    _end_coalescing = end_coalescing

    # What torch would otherwise ask of a C++ backend

    def getBackendName(self) -> str:
        return "ringmend"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> c10d.Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        # Empty while torch sets the group up, or it would look for a C++ backend on each device.
        return [torch.device("cpu")] if self in dist.distributed_c10d._world.pg_map else []

    def _get_backend(self, device: torch.device) -> Any:
        return self if self.bound_device_id is None else _SplitSource(self.rank(), self.size())

    def get_backend(self, device: torch.device) -> Any:
        return self._get_backend(device)

    def eager_connect_single_device(self, device: torch.device) -> None:
        """NCCL starts at the first call on a GPU tensor."""

    def _get_sequence_number_for_group(self) -> int:
        return self._sequence

    def subgroup(
        self,
        group_ranks: list[int],
        store: c10d.Store,
        timeout: float | None,
        on_failure: Literal["abort"] | None = None,
    ) -> "ProcessGroup":
        ranks = [self._rank_of(rank) for rank in group_ranks]
        return ProcessGroup(
            self.group.subgroup(ranks, on_failure=on_failure), ranks, store, timeout
        )

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> Any:
        """The group of the group ranks `ranks`, or None on a rank that is not among them."""
        if self.rank() not in ranks:
            return None
        store = c10d.PrefixStore(f"{group_name}/", self._store)
        seconds = self._timeout if timeout is None else call_timeout(timeout)
        split = self.subgroup(list(ranks), store, seconds, on_failure_of(opts))
        apply_nccl_options(split.group, opts)
        split._name = group_name or f"{self._name}:split:{list(ranks)}"
        split._description = group_desc or f"{self._description}:split"
        return split

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        self.group.close()
        self._completer.stop()

    def abort(self) -> None:
        if self.group is self.group._root:
            self.group._native.abort("its process group was aborted")
        else:
            self.group._native.abort_subgroup()
        self.shutdown()

    @property
    def supports_shrinking(self) -> bool:
        # The groups of an elastic function are of a subclass, and `elastic` resizes them itself.
        return type(self.group) is ringmend.Group

    def shrink(self, ranks_to_exclude: list[int], *_: object) -> c10d.Backend:
        from ringmend.torch._backend.resize import shrink  # That module imports this one.

        return shrink(self, ranks_to_exclude)
