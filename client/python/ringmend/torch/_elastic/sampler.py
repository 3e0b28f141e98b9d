"""Shards the data so that the global batches do not depend on the number of ranks."""

import copy
import itertools
import operator
from collections.abc import Callable, Iterator

import torch


def batch_slice(length: int, rank: int, size: int) -> range:
    """The positions, in a global batch of `length` examples, that one of `size` ranks takes."""
    return range(rank * length // size, (rank + 1) * length // size)


class Sampler:
    """`sampler[step]` is this rank's slice of that step's global batch, as indexes of examples.

    The global batches are consecutive runs of `batch_size` in an endless sequence of epochs. As the
    `batch_sampler` of a DataLoader, it starts at the step that the job has reached.
    """

    def __init__(
        self,
        examples: int,
        batch_size: int,
        shuffle: bool,
        seed: int,
        rank: int,
        size: int,
        current_step: Callable[[], int],
    ) -> None:
        if operator.index(examples) < 1:
            raise ValueError(f"there must be at least one example, not {examples}")
        self._examples, self._batch_size = examples, operator.index(batch_size)
        self._shuffle, self._seed = shuffle, operator.index(seed)
        self._current_step = current_step
        self._epoch, self._order = -1, torch.empty(0, device="cpu")
        self._set_slice(rank, size)

    def _set_slice(self, rank: int, size: int) -> None:
        if not 0 <= rank < size:
            raise ValueError(f"there is no rank {rank} among {size}")
        if self._batch_size < size:
            raise ValueError(f"a batch of {self._batch_size} cannot be shared by {size} ranks")
        self._slice = batch_slice(self._batch_size, rank, size)
        self._size = size

    def for_rank(self, rank: int, size: int) -> "Sampler":
        """The same batches, shared by `size` data-parallel ranks where those are not the world."""
        other = copy.copy(self)
        other._set_slice(rank, size)
        return other

    @property
    def weight(self) -> float:
        """Multiply this rank's mean loss by it, so that unequal slices average to the true mean."""
        return len(self._slice) * self._size / self._batch_size

    def __getitem__(self, step: int) -> list[int]:
        return [self._example_at(step * self._batch_size + i) for i in self._slice]

    def __iter__(self) -> Iterator[list[int]]:
        return map(self.__getitem__, itertools.count(self._current_step()))

    def _example_at(self, position: int) -> int:
        epoch, index = divmod(position, self._examples)
        if not self._shuffle:
            return index
        if epoch != self._epoch:
            # Only the low 32 bits of a seed count. The odd factor keeps neighbouring seeds apart.
            generator = torch.Generator().manual_seed((self._seed * 0x9E3779B1 + epoch) % 2**32)
            self._order = torch.randperm(self._examples, generator=generator, device="cpu")
            self._epoch = epoch
        return int(self._order[index])

    # StatefulDataLoader skips ahead in a sampler that lacks these two, but this one already has.

    def state_dict(self) -> dict[str, object]:
        return {}

    def load_state_dict(self, state: dict[str, object]) -> None:
        pass
