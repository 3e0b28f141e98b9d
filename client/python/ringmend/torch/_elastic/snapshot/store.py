"""Recovery points in the workers' memory. Each part is held by two workers."""

import contextlib
import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

import ringmend
from ringmend import _core
from ringmend.torch._backend.exchange import all_gather_json
from ringmend.torch._backend.tensors import movable
from ringmend.torch._elastic.snapshot.buffers import BufferPool, Packer, RankBuffer
from ringmend.torch._state.chunks import Chunk, Piece, by_key, narrow, pieces_of

_PIECES_PER_CALL = 1024

# The machine, the network namespace on it, and the failure domain.
Location = Sequence[object]


def location_of(group: ringmend.Group) -> Location:
    host = _core.host_id()
    machine = host.partition("/")[0] or os.uname().nodename  # A sandbox may hide the boot id.
    return [machine, machine + host, group.rank // group.domain_size]


def choose_holders(
    holders: Sequence[Sequence[int]], candidates: Sequence[int], locations: Mapping[int, Location]
) -> list[list[int]]:
    """For each part, two of `candidates` to hold it: those that do, and then others.

    The second is as unlikely as can be to fail with the first, and holds as few parts as can be.
    """
    chosen = [[rank for rank in ranks if rank in candidates][:2] for ranks in holders]
    loads = Counter(rank for ranks in chosen for rank in ranks)
    crowding = Counter(locations[rank][1] for rank in candidates)

    def cost(rank: int, others: list[int], origin: int) -> tuple[object, ...]:
        shared = [any(locations[rank][i] == locations[x][i] for x in others) for i in (2, 0, 1)]
        return *shared, loads[rank], rank < origin, rank

    # Parts on the largest host have the fewest places to go, so they choose first.
    for part in sorted(range(len(chosen)), key=lambda p: -crowding[locations[holders[p][0]][1]]):
        ranks = chosen[part]
        while len(ranks) < min(2, len(candidates)):
            free = [rank for rank in candidates if rank not in ranks]
            ranks.append(min((cost(rank, ranks, holders[part][0]), rank) for rank in free)[1])
            loads[ranks[-1]] += 1
    return chosen


@dataclass
class Snapshot:
    """One worker's view of a recovery point."""

    attempt: int
    step: int
    holders: list[list[int]]  # For each part, the ranks that hold it or are being sent it.
    directory: str | None  # Where the job saves its recovery points.
    parts: dict[int, RankBuffer] = field(
        default_factory=dict
    )  # Those that this worker has in full.


class SnapshotStore:
    """This worker's parts of at most two points: a whole one, and the next while it is copied."""

    def __init__(self) -> None:
        self.points: list[Snapshot] = []
        self.lost_holders: list[int] = []  # Set where `recover` finds no whole point.
        self._pool = BufferPool()
        self._sends: list[ringmend.Work] = []
        self._receives: list[tuple[ringmend.Work, Snapshot, int, RankBuffer]] = []

    def add(self, group: ringmend.Group, point: Snapshot, packer: Packer) -> None:
        """Copies this rank's part of `point`, and starts sending it. It must follow `wait`."""
        lengths = np.zeros(group.size, np.int64)
        group.all_gather(lengths, np.array([packer.length], np.int64))
        # Every rank has got here, so each part of the latest point exists twice.
        self._keep_only(self.points[-1] if self.points else None)
        incoming = [p for p, ranks in enumerate(point.holders) if group.rank in ranks[1:]]
        own, *copies = self._pool.take([packer.length, *lengths[incoming].tolist()])
        packer.copy_into(own)
        point.parts[group.index] = own
        self.points.append(point)
        for number, part in zip(incoming, copies, strict=True):
            self._receive(group, point, number, part, point.holders[number][0])
        for rank in point.holders[group.index][1:]:
            self._sends.append(group.send(own.data, rank, async_op=True))

    def _receive(
        self, group: ringmend.Group, point: Snapshot, number: int, part: RankBuffer, sender: int
    ) -> None:
        self._receives.append((group.recv(part.data, sender, async_op=True), point, number, part))

    def wait(self) -> None:
        """Waits until this rank's transfers are done."""
        while self._receives:
            work, point, number, part = self._receives.pop()
            work.wait()
            point.parts[number] = part
        while self._sends:
            self._sends.pop().wait()

    def drain_transfers(self) -> None:
        """After the transfers' group was aborted, keeps the parts that had arrived in full."""
        while self._receives or self._sends:
            with contextlib.suppress(ringmend.Error):
                self.wait()

    def holders(self) -> set[int]:
        whole = [] if self.lost_holders else self.points
        return {rank for point in whole for ranks in point.holders for rank in ranks}

    def inventory(self) -> list[Any]:
        return [
            [x.attempt, x.step, x.holders, x.directory, [[n, p.length] for n, p in x.parts.items()]]
            for x in self.points
        ]

    def recover(
        self,
        group: ringmend.Group,
        inventories: Mapping[int, list[Any]],
        candidates: list[int],
        locations: Mapping[int, Location],
    ) -> Snapshot | None:
        """Finds the latest point of which every part is left, and has `candidates` hold it twice.

        Every member calls it with the same arguments, and gets the same point.
        """
        points: dict[tuple[int, int], Snapshot] = {}
        found: dict[tuple[int, int], dict[int, list[int]]] = {}
        lengths = {}
        for rank, inventory in inventories.items():
            for attempt, step, holders, directory, parts in inventory:
                points.setdefault((attempt, step), Snapshot(attempt, step, holders, directory))
                for number, length in parts:
                    found.setdefault((attempt, step), {}).setdefault(number, []).append(rank)
                    lengths[attempt, step, number] = length
        whole = [key for key, parts in found.items() if len(parts) == len(points[key].holders)]
        if not whole:
            # The later of two points may merely have been under way.
            oldest = min(found, default=None)
            planned = enumerate(points[oldest].holders) if oldest else ()
            missing = (ranks for number, ranks in planned if oldest and number not in found[oldest])
            self.lost_holders = sorted({rank for ranks in missing for rank in ranks})
            return None

        key, self.lost_holders = max(whole), []
        point = next((x for x in self.points if (x.attempt, x.step) == key), points[key])
        self._keep_only(point)
        present = [found[key][number] for number in range(len(point.holders))]
        point.holders = choose_holders(present, candidates, locations) if candidates else present
        moves = [
            (number, ranks[0], rank)
            for number, ranks in enumerate(present)
            for rank in point.holders[number]
            if rank not in ranks
        ]
        incoming = [(number, sender) for number, sender, rank in moves if rank == group.rank]
        parts = self._pool.take([lengths[(*key, number)] for number, _ in incoming])
        for (number, sender), part in zip(incoming, parts, strict=True):
            self._receive(group, point, number, part, sender)
        for number, sender, rank in moves:
            if sender == group.rank:
                self._sends.append(group.send(point.parts[number].data, rank, async_op=True))
        self.wait()
        return point

    def drop_unassigned(self, rank: int) -> None:
        """Call it once all workers are through `recover`."""
        for point in self.points:
            point.parts = {n: x for n, x in point.parts.items() if rank in point.holders[n]}

    def clear(self) -> None:
        self.points, self._pool = [], BufferPool()

    def _keep_only(self, kept: Snapshot | None) -> None:
        for point in self.points:
            if point is not kept:
                for part in point.parts.values():
                    self._pool.release(part)
        self.points = [] if kept is None else [kept]


class SnapshotSource:
    """Reads `point` from the members of `group`, among whom are all its holders."""

    def __init__(self, group: ringmend.Group, point: Snapshot) -> None:
        self.step, self.size = point.step, len(point.holders)
        self._group = group
        self._own: dict[Chunk, tuple[RankBuffer, int]] = {}
        listed = []
        for number, part in point.parts.items():
            starts = part.starts()
            self._own.update({chunk: (part, start) for chunk, start in starts.items()})
            if point.holders[number][0] == group.rank:
                listed.append([number, list(starts)])
        self._holders = {
            Chunk.from_json(row): point.holders[number]
            for parts in all_gather_json(group, listed)
            for number, rows in parts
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
        part, start = self._own[chunk]
        return narrow(part.tensor(chunk, start), offsets, sizes)


def _batches(tensors: list[Tensor]) -> Iterable[list[Tensor]]:
    return (tensors[i : i + _PIECES_PER_CALL] for i in range(0, len(tensors), _PIECES_PER_CALL))


def _on_host(target: Tensor) -> Tensor:
    """`target` itself if it can be received into, and otherwise a host tensor of its shape."""
    if target.is_cpu and type(target) is Tensor:
        return target
    return torch.empty(target.shape, dtype=target.dtype, device="cpu")
