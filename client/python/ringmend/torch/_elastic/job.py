"""The argument of an elastic function."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch.distributed as dist

import ringmend
from ringmend.torch._elastic.sampler import Sampler

if TYPE_CHECKING:
    from ringmend.torch._elastic.checkpointer import Checkpointer


class ElasticJob:
    """One entry into an elastic function. torch.distributed gives its rank and world size.

    `group` is the whole job's group, spares included. Read it, but make no collective call on it.
    `has_state` tells that the job has trained before, so that `steps` will overwrite the weights.
    """

    __module__ = "ringmend.torch"

    def __init__(
        self, group: ringmend.Group, has_state: bool, first_size: int, checkpointer: Checkpointer
    ) -> None:
        self.group = group
        self.has_state = has_state
        self._first_size = first_size  # The world size at which the job first ran.
        self._checkpointer = checkpointer

    @property
    def step(self) -> int:
        """The number of steps that are done, which is also the number of the current one."""
        if self._checkpointer.step is None:
            raise RuntimeError("the step is not known until job.steps has been called")
        return self._checkpointer.step

    def steps(
        self,
        stop: int,
        *,
        every: int = 1,
        directory: str | os.PathLike[str] | None = None,
        save_every: int | None = None,
        **state: object,
    ) -> Iterator[int]:
        """Restores `state` from the latest recovery point, and counts from its step up to `stop`.

        `state` names modules, optimizers, tensors, and any objects with `state_dict` and
        `load_state_dict`. The random generators are always included. A recovery point is kept in
        the workers' memory after each `every` steps. With `directory`, one is written there after
        each `save_every` steps and after the last, and a new job resumes from it.
        """
        stop = operator.index(stop)
        self._restore(state, every=every, directory=directory, save_every=save_every)
        return self._count(stop)

    def sampler(
        self, examples: int, batch_size: int, *, shuffle: bool = True, seed: int = 0
    ) -> Sampler:
        """This rank's slice of global batches that are the same at any world size."""
        rank, size = dist.get_rank(), dist.get_world_size()
        return Sampler(examples, batch_size, shuffle, seed, rank, size, lambda: self.step)

    def _count(self, stop: int) -> Iterator[int]:
        self._begin()
        while self.step < stop:
            yield self.step
            self._end_step()
        self._checkpointer.finish()

    # A trainer with a loop of its own calls these three in place of `steps`, on every rank. All but
    # the first raise a BaseException when the ranks change, which must reach `elastic`.

    def _restore(
        self,
        state: Mapping[str, object],
        *,
        every: int = 1,
        directory: str | os.PathLike[str] | None = None,
        save_every: int | None = None,
    ) -> bool:
        """Registers `state` and sets `step`. Returns whether there was a point to restore."""
        for name, value in (("every", every), ("save_every", save_every)):
            if value is not None and operator.index(value) < 1:
                raise ValueError(f"{name} must be 1 or more, not {value}")
        if save_every is not None and directory is None:
            raise ValueError("save_every needs a directory")
        path = None if directory is None else Path(directory).absolute()
        self.has_state = self._checkpointer.restore(state, every, path, save_every)
        return self.has_state

    def _begin(self) -> None:
        """Call it just before the first step, once the data's iterators have been made."""
        self._checkpointer.begin()

    def _end_step(self) -> None:
        """Call it after each update, once the registered state is that of the next step."""
        self._checkpointer.end_step()
