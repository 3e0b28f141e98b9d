"""Reads a snapshot from the workers that hold it."""

import json
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

import ringmend
from ringmend.torch._backend.exchange import all_gather_json
from ringmend.torch._backend.tensors import movable
from ringmend.torch._elastic.snapshot.buffers import RankBuffer
from ringmend.torch._elastic.snapshot.store import Snapshot
from ringmend.torch._state.chunks import Chunk, Piece, by_key, narrow, pieces_of
from ringmend.torch._state.reader import Source

_PIECES_PER_CALL = 1024


class SnapshotSource(Source):
    """Reads `snapshot` from the members of `group`, among whom are all its holders."""

    label = "the snapshot"
    is_from_this_job = True

    def __init__(self, group: ringmend.Group, snapshot: Snapshot) -> None:
        self.step, self.size = snapshot.step, len(snapshot.holders)
        self._group = group
        self._own: dict[Chunk, tuple[RankBuffer, int]] = {}
        listed = []
        for number, buffer in snapshot.buffers.items():
            starts = buffer.starts()
            self._own.update({chunk: (buffer, start) for chunk, start in starts.items()})
            if snapshot.holders[number][0] == group.rank:
                listed.append([number, list(starts)])
        self._holders = {
            Chunk.from_json(row): snapshot.holders[number]
            for buffers in all_gather_json(group, listed)
            for number, rows in buffers
            for row in rows
        }
        self.chunks = by_key(self._holders)

    def read(self, targets: Mapping[Chunk, Tensor]) -> None:
        group, members = self._group, self._group.members
        wanted: dict[int, list[Piece]] = {rank: [] for rank in members}
        for piece in pieces_of(self.chunks, targets):
            if piece.chunk in self._own:
                piece.target.copy_(self._box(piece.chunk, piece.offsets, piece.target.shape))
            else:
                holders = self._holders[piece.chunk]
                wanted[holders[group.index % len(holders)]].append(piece)
        requests = [[[x.chunk, x.offsets, x.target.shape] for x in wanted[r]] for r in members]
        # As text, so that each rank parses only what it is asked for.
        gathered = all_gather_json(group, [*map(json.dumps, requests)])
        asked = [json.loads(texts[group.index]) for texts in gathered]
        # One pair of peers at a time, so that threads and staging memory do not grow with the job.
        for distance in range(1, len(members)):
            to, source = (group.index + distance) % len(members), members[group.index - distance]
            boxes = [self._box(Chunk.from_json(row), *box) for row, *box in asked[to]]
            sends = [group.send(movable(x), members[to], async_op=True) for x in _batches(boxes)]
            for batch in _batches([piece.target for piece in wanted[source]]):
                staged = [_on_host(target) for target in batch]
                group.recv(movable(staged), source)
                for target, received in zip(batch, staged, strict=True):
                    if received is not target:
                        target.copy_(received)
            for send in sends:
                send.wait()

    def _box(self, chunk: Chunk, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
        buffer, start = self._own[chunk]
        return narrow(buffer.tensor(chunk, start), offsets, sizes)


def _batches(tensors: list[Tensor]) -> Iterable[list[Tensor]]:
    return (tensors[i : i + _PIECES_PER_CALL] for i in range(0, len(tensors), _PIECES_PER_CALL))


def _on_host(target: Tensor) -> Tensor:
    """`target` itself if it can be received into, and otherwise a host tensor of its shape."""
    if target.is_cpu and type(target) is Tensor:
        return target
    return torch.empty(target.shape, dtype=target.dtype, device="cpu")
