"""Cuts an epoch into global batches, and each of those into the ranks' slices."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch.distributed as dist

from ringmend.torch._elastic.sampler import batch_slice


@dataclass
class BatchSlices:
    """A `batch_sampler`. At the job's first size it yields what the framework itself would.

    An epoch is padded, with its first examples, to a multiple of `unit`. With `interleaved` the
    ranks take a batch's examples in turn, and otherwise each takes consecutive ones.
    """

    start_epoch: Callable[[], tuple[list[int], int]]  # Returns the order, and the first batch.
    examples: int
    global_batch: int
    unit: int
    drop_last: bool
    interleaved: bool

    def __post_init__(self) -> None:
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        if self.global_batch < self._size:
            raise ValueError(
                f"a global batch of {self.global_batch} cannot be shared by {self._size} ranks: "
                "give `elastic` the `sizes` at which to run"
            )
        self._total = -(-self.examples // self.unit) * self.unit
        if self.drop_last:
            self._total -= self._total % self.global_batch

    def __len__(self) -> int:
        return -(-self._total // self.global_batch)

    def __iter__(self) -> Iterator[list[int]]:
        order, first = self.start_epoch()
        for batch in range(first, len(self)):
            start = batch * self.global_batch
            yield [order[(start + i) % len(order)] for i in self._slice(batch)]

    def weight(self, batch: int) -> float:
        """The factor for this rank's mean loss, so that unequal slices average to the true mean."""
        return len(self._slice(batch)) * self._size / self._length(batch)

    def _length(self, batch: int) -> int:
        # In a job that has grown, a last batch may need more padding to reach every rank.
        return max(min(self.global_batch, self._total - batch * self.global_batch), self._size)

    def _slice(self, batch: int) -> range:
        length, rank, size = self._length(batch), self._rank, self._size
        if self.interleaved:
            return range(rank, length, size)
        return batch_slice(length, rank, size)
