"""Runs Transformers' `Trainer` at another size than its first, with the same micro-batches.

The loss of a micro-batch may depend on the number of ranks and of accumulation steps. So it is
computed with those of the first size, and then scaled for the ranks that average it.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from accelerate.data_loader import BatchSamplerShard, DataLoaderShard
from torch import nn
from torch.utils.data import BatchSampler, DataLoader

from ringmend.torch._trainers.micro_batches import DealtBatches, check_divisible
from ringmend.transformers._loop import TrainerLoop


class Resizing(transformers.Trainer):
    _ringmend_first_size: int | None = None  # Set while the job has another size.
    _ringmend_counts: Iterator[torch.Tensor] | None = None  # Set during an evaluation.

    def _deal_micro_batches(self, loop: TrainerLoop, loader: Any) -> None:
        steps, first = self.args.gradient_accumulation_steps, loop.first_size
        loop.settings = loop.require_same(
            per_device_train_batch_size=self._train_batch_size, gradient_accumulation_steps=steps
        )
        if not loop.sizes:
            return
        if reason := self._reason_for_one_size(loader):
            loop.refuse_other_sizes(reason)
        batches = _unsharded(loader)
        length = len(BatchSamplerShard(batches, first, 0))
        check_divisible("a step", steps, first, loop.sizes)
        check_divisible("an epoch", length, first, loop.sizes)
        if loop.size != first:
            dealt = DealtBatches(lambda: _shards(batches, first), first, length, batches)
            vars(loader.base_dataloader)["batch_sampler"] = dealt
            self.args.gradient_accumulation_steps = steps * first // loop.size
            self._ringmend_first_size = first

    def _reason_for_one_size(self, loader: Any) -> str | None:
        accelerator, parallelism = self.accelerator, self.accelerator.parallelism_config
        methods = ("get_train_dataloader", "get_batch_samples")
        owners = [x for x in type(self).__mro__ if not x.__module__.startswith("ringmend.")]
        counts_items = self.model_accepts_loss_kwargs or self.compute_loss_func is not None
        reasons = {
            "the trainer makes its own batches": any(
                name in vars(x) for x in owners if x is not transformers.Trainer for name in methods
            ),
            "the trainer does not shard an indexed dataset in batches of one size": (
                _unsharded(loader) is None
                or accelerator.split_batches
                or not accelerator.even_batches
            ),
            "each rank divides its loss by its own tokens (see average_tokens_across_devices)": (
                counts_items and not self.args.average_tokens_across_devices
            ),
            "DeepSpeed partitions its state for one size": self.is_deepspeed_enabled,
            "parallelism_config sets the number of ranks": parallelism
            and parallelism.total_size > 1,
            "SyncBatchNorm normalizes over all ranks' batches": any(
                isinstance(x, nn.SyncBatchNorm) for x in self.model.modules()
            ),
        }
        return next((reason for reason, applies in reasons.items() if applies), None)

    @contextlib.contextmanager
    def _as_at_first_size(self, first: int) -> Iterator[None]:
        with mock.patch.dict(vars(self.accelerator.state), num_processes=first):
            yield

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if (first := self._ringmend_first_size) is None:
            return super().training_step(*args, **kwargs)
        size, steps = dist.get_world_size(), self.current_gradient_accumulation_steps
        backward = self.accelerator.backward

        def scaled_backward(loss: torch.Tensor, **options: Any) -> None:
            backward(loss * (size / first), **options)

        with (
            self._as_at_first_size(first),
            mock.patch.object(self.accelerator, "backward", scaled_backward),
            mock.patch.object(self, "current_gradient_accumulation_steps", steps * size // first),
        ):
            return super().training_step(*args, **kwargs) * (size / first)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        if (first := self._ringmend_first_size) is None or self._ringmend_counts is None:
            return super().prediction_step(*args, **kwargs)
        with self._as_at_first_size(first):
            return super().prediction_step(*args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        first, batches = self._ringmend_first_size, _unsharded(dataloader)
        if first is None or batches is None:
            return super().evaluation_loop(dataloader, *args, **kwargs)
        with mock.patch.object(self, "_ringmend_counts", self._count_items(dataloader, first)):
            return super().evaluation_loop(dataloader, *args, **kwargs)

    def _count_items(self, loader: Any, first: int) -> Iterator[torch.Tensor] | None:
        """For each batch of this rank, the items of all that the first size took along with it."""
        batches, rank, size = _unsharded(loader), dist.get_rank(), dist.get_world_size()
        length = len(BatchSamplerShard(batches, first, 0))
        dealt = DealtBatches(lambda: _shards(batches, first), first, length, batches)
        own = DataLoader(loader.dataset, batch_sampler=dealt, collate_fn=loader.collate_fn)
        counts = torch.zeros(length, dtype=torch.int64, device=self.args.device)
        generator = getattr(batches.sampler, "generator", None) or torch.Generator()
        state = generator.get_state()
        with (
            mock.patch.object(self.args, "average_tokens_across_devices", False),
            torch.random.fork_rng(devices=[]),
        ):
            for number, batch in zip(itertools.count(rank, size), own):
                count = self._get_num_items_in_batch([batch], self.args.device)
                counts[number // first] += 0 if count is None else int(count)
        generator.set_state(state)  # The evaluation must draw the same order.
        dist.all_reduce(counts)
        each = (counts[min(number // first, length - 1)] for number in itertools.count(rank, size))
        return each if counts.any() else None

    def _get_num_items_in_batch(self, *args: Any, **kwargs: Any) -> Any:
        if self._ringmend_counts is not None:
            return next(self._ringmend_counts)
        return super()._get_num_items_in_batch(*args, **kwargs)


def _unsharded(loader: Any) -> Any:
    """torch's BatchSampler inside a loader that Accelerate has sharded, or None."""
    batches = loader.batch_sampler if isinstance(loader, DataLoaderShard) else None
    batches = batches.batch_sampler if isinstance(batches, BatchSamplerShard) else batches
    is_indexed = not isinstance(getattr(loader, "dataset", None), torch.utils.data.IterableDataset)
    return batches if type(batches) is BatchSampler and is_indexed else None


def _shards(batches: Any, size: int) -> list[Any]:
    """The order is drawn once, as it is on each rank."""
    order = BatchSampler([*batches.sampler], batches.batch_size, batches.drop_last)
    return [BatchSamplerShard(order, size, rank) for rank in range(size)]
