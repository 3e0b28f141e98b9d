"""Runs at another size by dealing the same micro-batches to the ranks, which accumulate them."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch.distributed as dist


class DealtBatches:
    """A `batch_sampler`. `shards` gives the batches of each rank at the job's first size.

    Each of those has `length` batches. `sampler` is the one that takes `set_epoch`.
    """

    def __init__(
        self,
        shards: Callable[[], Sequence[Iterable[list[int]]]],
        first_size: int,
        length: int,
        like: Any,
    ) -> None:
        self.sampler, self.batch_size, self.drop_last = (
            like.sampler,
            like.batch_size,
            like.drop_last,
        )
        self.num_processes = dist.get_world_size()  # Accelerate reads this.
        self._shards, self._first_size, self._length = shards, first_size, length

    def __len__(self) -> int:
        return len(range(dist.get_rank(), self._length * self._first_size, self.num_processes))

    def __iter__(self) -> Iterator[list[int]]:
        rounds = itertools.islice(zip(*self._shards(), strict=False), self._length)
        batches = itertools.chain.from_iterable(rounds)
        yield from itertools.islice(batches, dist.get_rank(), None, self.num_processes)


def check_divisible(what: str, batches: int, first_size: int, sizes: Iterable[int]) -> None:
    """Each rank of the first size has `batches` in `what`."""
    for size in sizes:
        if batches * first_size % size:
            raise ValueError(
                f"the job cannot run on {size} ranks, because {what} has {batches * first_size} "
                f"micro-batches ({batches} on each of {first_size} ranks), which they cannot share "
                f"equally: use a size that divides {batches * first_size}"
            )
