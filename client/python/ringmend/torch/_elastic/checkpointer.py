"""Restores the state before an attempt's first step, and makes recovery points between steps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import ringmend
from ringmend.torch._backend.exchange import all_gather_json
from ringmend.torch._elastic.checkpoint.disk import DiskSource, Save, saved_steps
from ringmend.torch._elastic.recovery_timer import RecoveryTimer, name_ranks
from ringmend.torch._elastic.rounds import Decision, Status
from ringmend.torch._elastic.snapshot.buffers import Packer
from ringmend.torch._elastic.snapshot.store import Snapshot, SnapshotSource, SnapshotStore
from ringmend.torch._state.chunks import Chunk, ChunkInfo, assign_owners, first_aliases
from ringmend.torch._state.named import Capture, Source, State
from ringmend.torch._state.skeleton import check_loadable


@dataclass
class Attempt:
    """What the driver has prepared for one entry into the function."""

    number: int
    token: str  # Random, and the same on all workers.
    control: ringmend.Group  # Has the world's members, and carries the recovery points.
    world: ringmend.Group
    holders: list[list[int]]  # For each rank of the world, who holds its parts.
    point: Snapshot | None  # The one to restore.
    has_state: bool
    recovery: RecoveryTimer
    # Takes part in a round. It raises, to leave the function, unless the steps go on.
    report: Callable[[Status], Decision]


class Checkpointer:
    def __init__(self, attempt: Attempt, memory: SnapshotStore) -> None:
        self.step: int | None = None
        self.save: Save | None = None  # The latest.
        self._attempt, self._group, self._store = attempt, attempt.control, memory
        self._state = State({}, self._group.index)
        self._every = 1
        self._directory: Path | None = None
        self._save_every: int | None = None
        self._copied_step = self._saved_step = -1
        self._copies = 0
        self._layout: list[ChunkInfo] = []
        self._owners: dict[Chunk, int] = {}

    def restore(
        self,
        objects: Mapping[str, object],
        every: int,
        directory: Path | None,
        save_every: int | None,
    ) -> bool:
        if self.step is not None:
            raise RuntimeError("all of training must be one job.steps loop")
        self._attempt.recovery.mark("set up")
        self._state = State(objects, self._group.index)
        self._every, self._directory, self._save_every = every, directory, save_every
        if directory is not None:
            directory.mkdir(parents=True, exist_ok=True)
            self._saved_step = all_gather_json(self._group, [-1, *saved_steps(directory)][-1])[0]
        source = self._choose_source()
        if source is None:
            self.step = 0
            return False
        self._check_all_are_read(source, self._state.restore(source))
        self.step = source.step
        if isinstance(source, SnapshotSource):
            self._copied_step = source.step
        else:
            self._store.clear()
        self._attempt.has_state = True
        return True

    def _choose_source(self) -> Source | None:
        point, self._attempt.point = self._attempt.point, None
        if point is not None:
            return SnapshotSource(self._group, point)
        if self._directory is not None and self._saved_step >= 0:
            self._attempt.recovery.source = self._directory / f"step-{self._saved_step}"
            return DiskSource(self._attempt.recovery.source)
        if not self._attempt.has_state:
            return None
        lost = self._store.lost_holders
        raise ringmend.Error(
            f"every copy of a shard was lost with {name_ranks(lost) if lost else 'its workers'}, "
            + (
                f"and {self._directory} has no recovery point yet"
                if self._directory
                else "and job.steps has no `directory` to resume from"
            )
        )

    def _check_all_are_read(self, source: Source, read: list[str]) -> None:
        keys, own = list(source.chunks), set(read)
        # Bit 0: a rank has read the tensor. Bit 1: a rank has the module or optimizer that had it.
        flags = np.array([(k in own) + 2 * self._state.is_shared(k) for k in keys], np.uint8)
        self._group.all_reduce(flags, "bor")
        for position in np.flatnonzero(flags == 2)[:1]:
            raise ValueError(
                f"the recovery point has {keys[position]}, but no rank does: the function must "
                "build the model and the optimizers as they were at the step that it resumes from"
            )

    def begin(self) -> None:
        if self._attempt.has_state:
            self._state.restore_generators()  # Making a DataLoader's iterator draws from torch's.
        else:
            # Objects that were made outside the function could not go back to step 0 otherwise.
            self._store.clear()
            self._copy()
            self._store.wait()
            self._attempt.report(Status.OUTSIDE_LOOP)
            self._attempt.has_state = True
        self._attempt.recovery.finish(self._group, self._current_step())

    def end_step(self) -> None:
        step = self.step = self._current_step() + 1
        period = self._save_every
        saves = period is not None and step // period > max(self._saved_step, 0) // period
        copies = saves or step % self._every == 0
        if copies:
            self._store.wait()
        changes = self._attempt.report(Status.STEP) is Decision.COPY
        if copies or changes:
            self._copy()
        if changes:
            self._store.wait()
            self._attempt.report(Status.COPIED)
        if saves:
            self._start_save()

    def finish(self) -> None:
        step = self._current_step()
        if self._directory is not None and self._saved_step < step:
            if self._copies == 0 or self._copied_step != step:
                self._copy()
            self._start_save()
        elif self._copied_step != step and self._saved_step != step:
            self._copy()
        self._store.wait()
        if self.save is not None:
            self.save.wait()
        self._attempt.report(Status.OUTSIDE_LOOP)

    def _current_step(self) -> int:
        if self.step is None:
            raise RuntimeError("no state has been registered")
        return self.step

    def _copy(self) -> None:
        self._store.wait()
        capture = self._state.capture()
        self._update_owners(capture)
        own = {c: x for c, x in capture.chunks.items() if self._owners[c] == self._group.index}
        directory = None if self._directory is None else str(self._directory)
        point = Snapshot(
            self._attempt.number, self._current_step(), self._attempt.holders, directory
        )
        self._store.add(self._group, point, Packer(own | capture.serialized))
        self._copied_step = point.step
        self._copies += 1

    def _update_owners(self, capture: Capture) -> None:
        """Ranks compare their chunks only when one's have changed, as after the first update."""
        aliases = first_aliases(capture.chunks)
        layout = [ChunkInfo(x, first.key, x.key in capture.buffers) for x, first in aliases.items()]
        changed = np.array([self._copies < 2 or layout != self._layout])
        self._group.all_reduce(changed, "max")
        if not changed[0]:
            return
        for name, skeleton in capture.skeletons.items():
            check_loadable(name, skeleton)
        parameters = (x for x in capture.chunks if x.key in capture.parameters)
        samples = [[chunk, _sample(capture.chunks[chunk])] for chunk in parameters]
        layouts, all_samples = zip(*all_gather_json(self._group, [layout, samples]), strict=True)
        self._owners = assign_owners(
            [[ChunkInfo(Chunk.from_json(row), *rest) for row, *rest in rows] for rows in layouts]
        )
        _check_replicas(all_samples)
        self._layout = layout

    def _start_save(self) -> None:
        assert self._directory is not None
        if self.save is not None:
            self.save.wait()  # One at a time, so that a slow disk cannot make memory grow.
        world, point = self._attempt.world, self._store.points[-1]
        parts = {world.index: point.parts[world.index]}
        group = world.subgroup(world.members)
        self.save = Save(group, self._directory, point.step, parts, self._attempt.token)
        self._saved_step = point.step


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
                    "DTensors"
                )
