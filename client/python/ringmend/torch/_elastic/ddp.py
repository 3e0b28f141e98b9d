"""Makes a new DistributedDataParallel sum its gradients as the one before the recovery did.

DDP reduces its first gradients in one bucket, and then divides them into the buckets that it keeps.
The order in which the ranks' terms are added depends on an element's place in its bucket. So until
the new DDP has its final buckets, its one bucket is reduced as those.
"""

import gc
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from ringmend._core import Verb
from ringmend.torch._backend.work import Work
from ringmend.torch._compat.ddp import buckets_of, has_final_buckets, make_final_buckets

Buckets = list[list[list[int]]]  # For each parameter, its position in the model and its length.


class DdpModels:
    """The DDP wrappers that an attempt makes, in order, whether they are in its state or not."""

    def __init__(self) -> None:
        self.unreduced: set[int] = set()  # The ids of parameters that were frozen when wrapped.
        self._wrappers: list[weakref.ref[DistributedDataParallel]] = []
        self._buckets: dict[int, Buckets] = {}
        self._finished: set[int] = set()
        self._hook = register_module_module_registration_hook(self._note_wrapper)

    def close(self) -> None:
        self._hook.remove()

    def _note_wrapper(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(parent, DistributedDataParallel) and name == "module" and child is not None:
            self._wrappers.append(weakref.ref(parent))
            self.unreduced |= {id(x) for x in child.parameters() if not x.requires_grad}

    def live(self) -> list[DistributedDataParallel]:
        return [ddp for _, ddp in self._numbered()]

    def _numbered(self) -> list[tuple[int, DistributedDataParallel]]:
        wrappers = enumerate(reference() for reference in self._wrappers)
        return [(number, ddp) for number, ddp in wrappers if ddp is not None]

    def begin(self) -> None:
        """All ranks must have the same wrappers, also where the program has dropped one."""
        if len(self._wrappers) > 1:
            gc.collect()

    def end_step(self) -> None:
        for number, ddp in self._numbered():
            if number not in self._finished:
                make_final_buckets(ddp)
                if has_final_buckets(ddp):
                    self._buckets[number] = _describe(ddp)
                    self._finished.add(number)

    def to_json(self) -> Any:
        return [
            [number, self._buckets.get(number), ddp.require_forward_param_sync]
            for number, ddp in self._numbered()
        ]

    def restore(self, stored: Any) -> None:
        wrappers = dict(self._numbered())
        for number, buckets, syncs_buffers in stored:
            if number in wrappers:
                wrappers[number].require_forward_param_sync = syncs_buffers
                if buckets and not has_final_buckets(wrappers[number]):
                    self._buckets[number] = buckets
                    _reduce_as(wrappers[number], buckets)


def _describe(ddp: DistributedDataParallel) -> Buckets:
    positions = {id(x): position for position, x in enumerate(ddp.parameters())}
    return [[[positions[id(x)], x.numel()] for x in bucket] for bucket in buckets_of(ddp)]


def _reduce_as(ddp: DistributedDataParallel, final: Buckets) -> None:
    for first in _describe(ddp):
        positions = {position for position, _ in first}
        inside = [bucket for bucket in final if bucket[0][0] in positions]
        if sorted(x for bucket in inside for x in bucket) == sorted(first) and inside != [first]:
            group: Any = ddp.process_group
            group._start = _Regrouping(ddp, group._start, first, inside)


class _Regrouping:
    """Stands in for a process group's `_start`, and divides the all-reduce of one bucket."""

    def __init__(
        self, ddp: DistributedDataParallel, start: Any, first: list[list[int]], final: Buckets
    ) -> None:
        self._ddp, self._start, self._first, self._final = weakref.ref(ddp), start, first, final
        self._length = sum(length for _, length in first)

    def __call__(self, verb: Verb, out: Any, tensors: Any, result: Any, *options: Any) -> Any:
        is_bucket = verb is Verb.ALL_REDUCE and [x.shape for x in tensors] == [(self._length,)]
        ddp = self._ddp() if is_bucket else None
        if ddp is None or has_final_buckets(ddp):
            return self._start(verb, out, tensors, result, *options)
        positions, lengths = zip(*self._first, strict=True)
        gradients: dict[int, Tensor] = dict(zip(positions, tensors[0].split(lengths), strict=True))
        for bucket in self._final:
            parts = [gradients[position] for position, _ in bucket]
            flat = torch.cat(parts)
            self._start(verb, out, [flat], (), *options[:-1], False)
            for part, summed in zip(parts, flat.split([*map(len, parts)]), strict=True):
                part.copy_(summed)
        return Work(outputs=result or tensors)
