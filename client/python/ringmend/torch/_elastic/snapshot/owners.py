"""Decides which rank copies which chunk, so that a snapshot has each once."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

import ringmend
from ringmend.torch._backend.exchange import all_gather_json, on_any_rank
from ringmend.torch._state.chunks import Chunk, check_tiling, chunks_of, first_aliases
from ringmend.torch._state.job_state import Capture
from ringmend.torch._state.packing import host_bytes, layout_text
from ringmend.torch._state.reader import own_key, which_differ


class ChunkInfo(NamedTuple):
    """What a rank tells the others about a chunk that it holds."""

    chunk: Chunk
    first_key: str  # Another key, where that names the same memory, as with tied weights.


class Owners:
    def __init__(self, group: ringmend.Group) -> None:
        self._group = group
        self._selections = 0
        self._layout: tuple[list[ChunkInfo], list[str]] = ([], [])
        self._owners: dict[Chunk, int] = {}
        self._holders: dict[str, list[int]] = {}  # Of each comparable tensor.

    def select(self, capture: Capture) -> dict[Chunk, Tensor]:
        """The chunks that this rank copies. Every rank calls it."""
        rank = self._group.index
        self._agree(capture)
        chunks = {chunk: x for chunk, x in capture.shared.items() if self._owners[chunk] == rank}
        keys = [key for key, holders in self._holders.items() if len(holders) > 1]
        differ = which_differ(self._group, [_digest(capture.comparable.get(key)) for key in keys])
        differing = {key for key, differs in zip(keys, differ, strict=True) if differs}
        for key, tensor in capture.comparable.items():
            if self._holders[key][0] == rank:
                chunks |= chunks_of(key, tensor)
            elif key in differing:
                chunks |= chunks_of(own_key(rank, key), tensor)
        return chunks | capture.own

    def _agree(self, capture: Capture) -> None:
        """Ranks compare their chunks only when one's have changed, as after the first update."""
        infos = [ChunkInfo(x, first.key) for x, first in first_aliases(capture.shared).items()]
        layout = (infos, list(capture.comparable))
        self._selections += 1
        if not on_any_rank(self._group, self._selections <= 2 or layout != self._layout):
            return
        samples = [
            [x, _sample(tensor)]
            for x, tensor in capture.shared.items()
            if x.key in capture.parameters
        ]
        rows, keys, all_samples = zip(
            *all_gather_json(self._group, [*layout, samples]), strict=True
        )
        self._owners = assign_owners(
            [[ChunkInfo(Chunk.from_json(x), key) for x, key in each] for each in rows]
        )
        _check_replicas(all_samples)
        self._holders = defaultdict(list)
        for rank, comparable in enumerate(keys):
            for key in comparable:
                self._holders[key].append(rank)
        self._layout = layout


def assign_owners(layouts: Sequence[Sequence[ChunkInfo]]) -> dict[Chunk, int]:
    """Gives each chunk to one of the ranks that hold it, so that all have about as many bytes."""
    holders: dict[Chunk, list[int]] = defaultdict(list)
    first_keys: dict[Chunk, str] = {}
    for rank, layout in enumerate(layouts):
        for chunk, first_key in layout:
            holders[chunk].append(rank)
            first_keys.setdefault(chunk, first_key)
    check_tiling(holders)
    owners: dict[Chunk, int] = {}
    loads = [0] * len(layouts)
    for chunk in sorted(holders, key=lambda chunk: (len(holders[chunk]), -chunk.nbytes)):
        owner = owners.get(chunk._replace(key=first_keys[chunk]))
        if owner is None or owner not in holders[chunk]:
            owner = min(holders[chunk], key=loads.__getitem__)
            loads[owner] += chunk.nbytes
        owners[chunk] = owner
    return owners


def _digest(tensor: Tensor | None) -> int | None:
    if tensor is None:
        return None
    digest = xxhash.xxh3_64(layout_text(tensor).encode())
    digest.update(host_bytes(tensor))
    return digest.intdigest() >> 2


def _sample(tensor: Tensor) -> list[float]:
    """A few elements, by which ranks can tell whether they hold the same tensor."""
    if not tensor.numel() or not tensor.is_floating_point():
        return []
    rows = {tuple(size * i // 5 for size in tensor.shape) for i in range(5)}
    return torch.stack([tensor[row] for row in sorted(rows)]).double().tolist()


def _check_replicas(samples: tuple[list[tuple[list[object], list[float]]], ...]) -> None:
    """Only one replica of a parameter is kept, so different tensors must not share a name."""
    first: dict[Chunk, tuple[int, list[float]]] = {}
    for rank, rows in enumerate(samples):
        for row, values in rows:
            chunk = Chunk.from_json(row)
            other, expected = first.setdefault(chunk, (rank, values))
            # Replicas on GPUs may drift apart a little.
            if other != rank and not np.allclose(values, expected, 1e-2, 1e-3, equal_nan=True):
                raise ValueError(
                    f"{chunk.key} has different values on ranks {other} and {rank}, but a name "
                    "must stand for one tensor in the whole job: seed the ranks alike, give "
                    "pipeline stages the names that they have in the whole model, and make shards "
                    "DTensors. If the model is meant to be replicated, check that DDP wraps it, "
                    "which Transformers' Trainer omits if evaluate() comes before train()"
                )
