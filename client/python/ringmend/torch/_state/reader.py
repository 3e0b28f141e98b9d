"""Reads tensors from a snapshot or a checkpoint into this rank's, however they were sharded."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

import ringmend
from ringmend.torch._compat.tensors import is_sharded
from ringmend.torch._state.chunks import Chunk, chunks_of, stacked
from ringmend.torch._state.decoder import Decoder
from ringmend.torch._state.encoder import Encoder, Json, sharding_of, tensor_nodes
from ringmend.torch._state.shards import layout_of, reductions_of
from ringmend.torch._state.targets import Targets

SHARED, OWN = "ringmend.shared.{}", "ringmend.own.{}"  # The keys of a rank's two documents.
_REDUCTIONS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "sum": torch.sum,
    "avg": torch.mean,
    "product": torch.prod,
    "max": torch.amax,
    "min": torch.amin,
}
# The other ops give the value back if every term is that value.
_NEUTRAL_TERMS = {"sum": 0, "product": 1}


def own_key(rank: int, name: str) -> str:
    """The key of a tensor that differs between ranks. torch's loader finds rank 0's by its name."""
    return f"ringmend.own.{rank}.{name}" if rank else name


class Source:
    """A snapshot or a checkpoint. Every rank calls `read` and `documents` at the same time."""

    step: int
    size: int  # The world size at which it was made.
    chunks: dict[str, list[Chunk]]
    label: str  # What messages call it.
    is_from_this_job: bool  # Otherwise the program may have been edited since.
    records_switches = True  # See JobState. Format 1 does not.

    def read(self, targets: Mapping[Chunk, Tensor]) -> None:
        raise NotImplementedError

    def documents(self, keys: Iterable[str]) -> dict[str, Json]:
        """The JSON in those tensors of bytes. Equal ones are the same object."""
        texts = self.read_bytes(keys)
        parsed = {text: json.loads(text) for text in set(texts.values())}
        return {key: parsed[text] for key, text in texts.items()}

    def read_bytes(self, keys: Iterable[str]) -> dict[str, bytes]:
        chunks = [self.chunks[key][0] for key in keys]
        targets = {x: torch.empty(x.shape, dtype=torch.uint8, device="cpu") for x in chunks}
        self.read(targets)
        return {chunk.key: data.numpy().tobytes() for chunk, data in targets.items()}


class Reader:
    """Collects the tensors that this rank wants, and reads them together.

    `local` has encoded this rank's objects. Of what differs between ranks, this one gets that of
    its `predecessor`.
    """

    def __init__(
        self, source: Source, group: ringmend.Group, local: Encoder, states: Mapping[str, Json]
    ) -> None:
        self.source, self.local = source, local
        self.predecessor = group.index % source.size
        self._group = group
        self._targets = Targets(local.tensors.values())
        self.decode = Decoder(self._targets.tensors, states, local).decode
        self._wanted: dict[Chunk, Tensor] = {}
        self._unreduced: list[tuple[Tensor, Tensor, str, int | None]] = []

    def stored_layout(self, node: Json) -> tuple[torch.dtype, tuple[int, ...]]:
        chunk = self._first_chunk(node)
        return chunk.torch_dtype, tuple(node.get("shape", chunk.shape))

    def want_all(self, node: Json) -> None:
        """Every tensor within `node`, in place where this rank's objects allow it."""
        for each in tensor_nodes(node):
            name = each["tensor"]
            self.want(each, self.local.tensors.get(name), name in self.local.fillable)

    def want(self, node: Json, own: Tensor | None, may_fill: bool) -> None:
        """See Targets.add."""
        if not self._targets.add(node, *self.stored_layout(node), own, may_fill):
            return
        stored, target = self._first_chunk(node), self._targets.tensors[node["tensor"]]
        before, now = reductions_of(node.get("sharding")), reductions_of(sharding_of(target))
        chunks = chunks_of(stored.key, target)
        if before == now and all(chunk.shape == stored.shape for chunk in chunks):
            self._wanted |= chunks
        elif target.numel():
            self._want_reduced(stored, target, before, now)

    def _want_reduced(self, stored: Chunk, target: Any, before: list[str], now: list[str]) -> None:
        """For Partial placements that have changed. The first term gets the whole value."""
        if any(len(set(ops)) > 1 or not set(ops) <= _REDUCTIONS.keys() for ops in (before, now)):
            raise ValueError(
                f"{stored.key} is partial with the ops {before or now}, and can be restored only "
                "on a mesh like the one on which it was stored"
            )
        neutral = None
        if (
            is_sharded(target)
            and layout_of(target.shape, target.device_mesh, target.placements).term
        ):
            neutral = _NEUTRAL_TERMS.get(now[0])
        for chunk, view in chunks_of(stored.key, target, with_terms=False).items():
            wanted = stacked(chunk, stored.shape[0], 0, stored.shape[0]) if before else chunk
            terms = self._wanted[wanted] = view.new_empty(wanted.sizes)
            self._unreduced.append(
                (view, terms if before else terms[None], [*before, "sum"][0], neutral)
            )

    def read(self) -> None:
        wanted, self._wanted = self._wanted, {}
        self.source.read(wanted)
        while self._unreduced:
            view, terms, op, neutral = self._unreduced.pop()
            view.copy_(_REDUCTIONS[op](terms, 0)) if neutral is None else view.fill_(neutral)

    def on_no_rank(self, candidates: list[str], own: Iterable[str]) -> list[str]:
        """Those of `candidates`, which are the same on all ranks, that are in no rank's `own`."""
        present = set(own)
        flags = np.array([False, *(each in present for each in candidates)])
        self._group.all_reduce(flags, "max")
        return [each for each, flag in zip(candidates, flags[1:], strict=True) if not flag]

    def _first_chunk(self, node: Json) -> Chunk:
        name, chunks = node["tensor"], self.source.chunks
        found = chunks.get(own_key(self.predecessor, name)) or chunks.get(name)
        if not found:
            raise ValueError(f"{self.source.label} has no tensor called {name}")
        return found[0]


def which_differ(group: ringmend.Group, digests: list[int | None]) -> list[bool]:
    """For each position, whether the ranks that have a digest there, of 62 bits, disagree."""
    absent = -(2**62)
    extremes = np.array([[absent] * 2 if x is None else [x, -x] for x in digests], np.int64)
    if digests:
        group.all_reduce(extremes, "max")
    return [highest > -negated for highest, negated in extremes.tolist()]
