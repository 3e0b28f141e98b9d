"""Snapshots in the workers' memory. Each buffer is held by two workers."""

import contextlib
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import ringmend
from ringmend import _core
from ringmend.torch._elastic.snapshot.buffers import BufferPool, Packer, RankBuffer

# The machine, the network namespace on it, and the failure domain.
Location = Sequence[object]


def location_of(group: ringmend.Group) -> Location:
    host = _core.host_id()
    machine = host.partition("/")[0] or os.uname().nodename  # A sandbox may hide the boot id.
    return [machine, machine + host, group.rank // group.domain_size]


def choose_holders(
    holders: Sequence[Sequence[int]], candidates: Sequence[int], locations: Mapping[int, Location]
) -> list[list[int]]:
    """For each buffer, two of `candidates` to hold it: those that do, and then others.

    The second is as unlikely as can be to fail with the first, and holds as few buffers as can be.
    """
    chosen = [[rank for rank in ranks if rank in candidates][:2] for ranks in holders]
    loads = Counter(rank for ranks in chosen for rank in ranks)
    crowding = Counter(locations[rank][1] for rank in candidates)

    def cost(rank: int, others: list[int], origin: int) -> tuple[object, ...]:
        shared = [any(locations[rank][i] == locations[x][i] for x in others) for i in (2, 0, 1)]
        return *shared, loads[rank], rank < origin, rank

    # Parts on the largest host have the fewest places to go, so they choose first.
    for buffer in sorted(range(len(chosen)), key=lambda p: -crowding[locations[holders[p][0]][1]]):
        ranks = chosen[buffer]
        while len(ranks) < min(2, len(candidates)):
            free = [rank for rank in candidates if rank not in ranks]
            ranks.append(min((cost(rank, ranks, holders[buffer][0]), rank) for rank in free)[1])
            loads[ranks[-1]] += 1
    return chosen


@dataclass
class Snapshot:
    """One worker's view of a snapshot."""

    attempt: int
    step: int
    first_size: int  # The world size at which the training began, perhaps in an earlier job.
    holders: list[list[int]]  # For each buffer, the ranks that hold it or are being sent it.
    buffers: dict[int, RankBuffer] = field(
        default_factory=dict
    )  # Those that this worker has in full.
    serves_recovery: bool = True  # Otherwise it was made only to be saved.


class SnapshotStore:
    """This worker's buffers of at most two snapshots: a whole one, and the next one."""

    def __init__(self) -> None:
        self.snapshots: list[Snapshot] = []
        self.lost_holders: list[int] = []  # Set where `recover` finds no whole snapshot.
        self._pool = BufferPool()
        self._sends: list[ringmend.Work] = []
        self._receives: list[tuple[ringmend.Work, Snapshot, int, RankBuffer]] = []

    def add(self, group: ringmend.Group, snapshot: Snapshot, packer: Packer) -> None:
        """Copies this rank's buffer of `snapshot`, and starts sending it. It must follow `wait`."""
        lengths = np.zeros(group.size, np.int64)
        group.all_gather(lengths, np.array([packer.length], np.int64))
        # Every rank has got here, so each buffer of the latest snapshot exists twice.
        self._keep_only(self.snapshots[-1] if self.snapshots else None)
        incoming = [p for p, ranks in enumerate(snapshot.holders) if group.rank in ranks[1:]]
        own, *copies = self._pool.take([packer.length, *lengths[incoming].tolist()])
        packer.copy_into(own)
        snapshot.buffers[group.index] = own
        self.snapshots.append(snapshot)
        for number, buffer in zip(incoming, copies, strict=True):
            self._receive(group, snapshot, number, buffer, snapshot.holders[number][0])
        for rank in snapshot.holders[group.index][1:]:
            self._sends.append(group.send(own.data, rank, async_op=True))

    def _receive(
        self,
        group: ringmend.Group,
        snapshot: Snapshot,
        number: int,
        buffer: RankBuffer,
        sender: int,
    ) -> None:
        self._receives.append(
            (group.recv(buffer.data, sender, async_op=True), snapshot, number, buffer)
        )

    def wait(self) -> None:
        """Waits until this rank's transfers are done."""
        while self._receives:
            work, snapshot, number, buffer = self._receives.pop()
            work.wait()
            snapshot.buffers[number] = buffer
        while self._sends:
            self._sends.pop().wait()

    def drain_transfers(self) -> None:
        """After the transfers' group was aborted, keeps the buffers that had arrived in full."""
        while self._receives or self._sends:
            with contextlib.suppress(ringmend.Error):
                self.wait()

    def holders(self) -> set[int]:
        whole = [] if self.lost_holders else self.snapshots
        return {rank for snapshot in whole for ranks in snapshot.holders for rank in ranks}

    def inventory(self) -> list[Any]:
        return [
            [
                x.attempt,
                x.step,
                x.first_size,
                x.holders,
                [[n, p.length] for n, p in x.buffers.items()],
            ]
            for x in self.snapshots
            if x.serves_recovery
        ]

    def recover(
        self,
        group: ringmend.Group,
        inventories: Mapping[int, list[Any]],
        candidates: list[int],
        locations: Mapping[int, Location],
    ) -> Snapshot | None:
        """Finds the latest snapshot that is still whole, and has `candidates` hold it twice.

        Every member calls it with the same arguments, and gets the same snapshot.
        """
        snapshots: dict[tuple[int, int], Snapshot] = {}
        found: dict[tuple[int, int], dict[int, list[int]]] = {}
        lengths = {}
        for rank, inventory in inventories.items():
            for attempt, step, first_size, holders, buffers in inventory:
                snapshots.setdefault((attempt, step), Snapshot(attempt, step, first_size, holders))
                for number, length in buffers:
                    found.setdefault((attempt, step), {}).setdefault(number, []).append(rank)
                    lengths[attempt, step, number] = length
        whole = [
            key for key, buffers in found.items() if len(buffers) == len(snapshots[key].holders)
        ]
        if not whole:
            # The later of two snapshots may merely have been under way.
            oldest = min(found, default=None)
            planned = enumerate(snapshots[oldest].holders) if oldest else ()
            missing = (ranks for number, ranks in planned if oldest and number not in found[oldest])
            self.lost_holders = sorted({rank for ranks in missing for rank in ranks})
            return None

        key, self.lost_holders = max(whole), []
        snapshot = next((x for x in self.snapshots if (x.attempt, x.step) == key), snapshots[key])
        self._keep_only(snapshot)
        present = [found[key][number] for number in range(len(snapshot.holders))]
        snapshot.holders = choose_holders(present, candidates, locations) if candidates else present
        moves = [
            (number, ranks[0], rank)
            for number, ranks in enumerate(present)
            for rank in snapshot.holders[number]
            if rank not in ranks
        ]
        incoming = [(number, sender) for number, sender, rank in moves if rank == group.rank]
        buffers = self._pool.take([lengths[(*key, number)] for number, _ in incoming])
        for (number, sender), buffer in zip(incoming, buffers, strict=True):
            self._receive(group, snapshot, number, buffer, sender)
        for number, sender, rank in moves:
            if sender == group.rank:
                self._sends.append(group.send(snapshot.buffers[number].data, rank, async_op=True))
        self.wait()
        return snapshot

    def drop_unassigned(self, rank: int) -> None:
        """Call it once all workers are through `recover`."""
        for snapshot in self.snapshots:
            snapshot.buffers = {
                n: x for n, x in snapshot.buffers.items() if rank in snapshot.holders[n]
            }

    def clear(self) -> None:
        self.snapshots, self._pool = [], BufferPool()

    def _keep_only(self, kept: Snapshot | None) -> None:
        for snapshot in self.snapshots:
            if snapshot is not kept:
                for buffer in snapshot.buffers.values():
                    self._pool.release(buffer)
        self.snapshots = [] if kept is None else [kept]
