"""The training data of a framework, which resumes in mid-epoch and makes the snapshots.

A snapshot is made when the first batch after an update is taken. So what follows an update, such
as an evaluation or a file that rank 0 writes, runs again together with it if a rank is lost there.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from ringmend.torch._elastic import ElasticJob
from ringmend.torch._trainers.slices import BatchSlices

_KEPT_ARGUMENTS = """
    num_workers collate_fn pin_memory timeout worker_init_fn multiprocessing_context generator
    prefetch_factor persistent_workers
"""


@dataclass
class _Position:
    global_batch: int = 0
    epoch: int = 0
    batch: int = 0  # The next one.
    generator: torch.Tensor | None = None  # The state from which the epoch's order was drawn.

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["global_batch"] != self.global_batch:
            raise ValueError(
                f"the global batch is {self.global_batch} now, but {state['global_batch']} in the "
                "checkpoint, whose position is counted in batches: use the earlier batch size"
            )
        vars(self).update(state)


class TrainingLoader:
    """Stands in for `loader`, whose `batches` are those of one rank before any sharding.

    With `full_batches` it pads and slices as Accelerate does, and otherwise as DistributedSampler
    does. `wrap` adds what the framework adds to a DataLoader, such as moving batches to a device.
    """

    def __init__(
        self,
        job: ElasticJob,
        loader: DataLoader[Any],
        batches: object,
        *,
        full_batches: bool = False,
        ranks_per_batch: int | None = None,
        wrap: Callable[[DataLoader[Any]], Any] = lambda loader: loader,
    ) -> None:
        if isinstance(loader.dataset, IterableDataset) or type(batches) is not BatchSampler:
            raise TypeError(
                "the training data must be a dataset with indexes, loaded with a batch_size: an "
                "IterableDataset or a batch_sampler cannot be shared anew when the ranks change"
            )
        self.weight = 1.0  # Of the latest batch. See BatchSlices.weight.
        self.sampler: Any = _unsharded(batches.sampler)
        # A trainer sets this, to say at which epoch and batch an iteration starts.
        self.locate: Callable[[], tuple[int, int]] = self._locate_in_own_loop
        self._job, self._position = job, _Position()
        self._first_batch, self._next_start = 0, (0, 0)
        self._is_training = False  # Whether the latest iteration is one that trains.
        self._is_tracking = self._has_begun = self._has_updated = False
        global_batch = batches.batch_size * (ranks_per_batch or job._first_size)
        full_unit = 1 if batches.drop_last else global_batch
        self._slices = BatchSlices(
            self._start_epoch,
            len(self.sampler),
            global_batch,
            unit=full_unit if full_batches else job._first_size,
            drop_last=batches.drop_last,
            interleaved=not full_batches,
        )
        arguments = {name: getattr(loader, name) for name in _KEPT_ARGUMENTS.split()}
        self._inner = wrap(DataLoader(loader.dataset, batch_sampler=self._slices, **arguments))
        self.dataset, self.batch_size = loader.dataset, batches.batch_size

    def __len__(self) -> int:
        return len(self._slices)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def restore(self, state: Mapping[str, Any]) -> bool:
        """Restores `state` and keeps it from now on. Returns whether the job had trained before."""
        optimizers = [each for each in state.values() if isinstance(each, torch.optim.Optimizer)]
        if not optimizers:
            raise ValueError("the state has no optimizer, so no step could be told from the next")
        for optimizer in optimizers:
            optimizer.register_step_post_hook(self._note_update)
        self._position = _Position(self._slices.global_batch)
        self._is_tracking = True
        return self._job._restore({**state, "position": self._position})

    def epochs(self, count: int, start: int, state: Mapping[str, Any]) -> Iterator[int]:
        """For a loop of the program's own. Each epoch's first iteration is the one that trains."""
        restored = self.restore(state)
        first = (self._position.epoch, self._position.batch) if restored else (start, 0)
        return self._count_epochs(first, count)

    def _count_epochs(self, first: tuple[int, int], count: int) -> Iterator[int]:
        for epoch in range(first[0], count):
            self._next_start = max(first, (epoch, 0))
            self._is_tracking = True
            yield epoch
        self._is_tracking = False
        if first[0] < count:
            self._position.epoch, self._position.batch, self._position.generator = count, 0, None
        self.finish()

    def finish(self) -> None:
        """Writes the last checkpoint, if the job has a directory."""
        if self._job._checkpointer.options.directory is not None:
            self._take_snapshot()
            self._job._finish()

    @property
    def first_batch(self) -> int:
        """In a loop of the program's own, the number of the batch at which this epoch starts."""
        return self._next_start[1]

    def skip_to(self, batch: int) -> None:
        self._next_start = self._next_start[0], max(self.first_batch, batch)

    def _locate_in_own_loop(self) -> tuple[int, int]:
        self._is_tracking = False  # Until the next epoch.
        return self._next_start

    def __iter__(self) -> Iterator[Any]:
        is_training = self._is_tracking
        self._first_batch = 0
        if is_training:
            epoch, self._first_batch = self.locate()
            if epoch != self._position.epoch:
                self._position.generator = None
            self._position.epoch = epoch
            if hasattr(self._inner, "set_epoch"):  # Accelerate passes it on to the dataset.
                self._inner.set_epoch(epoch)
        self._is_training = is_training
        for number, batch in enumerate(self._inner, self._first_batch):
            if is_training:
                self._position.batch = number
                self._take_snapshot()
                self._position.batch = number + 1  # For a checkpoint after `break`.
            self.weight = self._slices.weight(number)
            yield batch

    def _note_update(self, *_: object) -> None:
        self._has_updated = True

    def _take_snapshot(self) -> None:
        if not self._has_begun:
            self._job._begin()
        elif self._has_updated:
            self._job._end_step()
        self._has_begun, self._has_updated = True, False

    def _start_epoch(self) -> tuple[list[int], int]:
        """The order is rank 0's, and is drawn again from the same state after a recovery."""
        position = self._position if self._is_training else _Position(epoch=self._position.epoch)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(position.epoch)
        generator = getattr(self.sampler, "generator", None) or torch.default_generator
        own = generator.get_state()
        if position.generator is None:
            position.generator = own.clone()
            if self._is_training:
                dist.broadcast(position.generator, 0)
        generator.set_state(position.generator)
        order = list(self.sampler)
        if generator is torch.default_generator and not torch.equal(own, position.generator):
            generator.set_state(own)
        return order, self._first_batch


def _unsharded(sampler: Any) -> Any:
    if not isinstance(sampler, DistributedSampler):
        return sampler
    whole = copy.copy(sampler)
    whole.num_replicas, whole.rank = 1, 0
    whole.num_samples = whole.total_size = len(sampler.dataset)  # type: ignore[arg-type]
    return whole
