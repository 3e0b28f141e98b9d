"""Runs Lightning's Trainer at another size than its first, with the same micro-batches."""

from typing import Any

from lightning.pytorch import callbacks
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from ringmend.torch._compat.data import copy_with
from ringmend.torch._trainers import TrainingLoop
from ringmend.torch._trainers.micro_batches import DealtBatches, check_divisible

_CHANGING_ACCUMULATION = (
    callbacks.GradientAccumulationScheduler,
    callbacks.StochasticWeightAveraging,
    callbacks.BatchSizeFinder,
    callbacks.LearningRateFinder,
)


class Resizing:
    """The trainer's options that count batches are converted to the present size."""

    def __init__(self, loop: TrainingLoop, trainer: Any) -> None:
        self._loop, self._trainer = loop, trainer
        self._limits = {True: trainer.limit_train_batches, False: trainer.limit_val_batches}
        self._interval = trainer.val_check_interval
        self.settings: dict[str, Any] = {}
        if loop.sizes and (reason := self._reason_for_one_size()):
            loop.refuse_other_sizes(reason)

    def _reason_for_one_size(self) -> str | None:
        trainer, module = self._trainer, self._trainer.lightning_module
        changing = [
            type(x).__name__ for x in trainer.callbacks if isinstance(x, _CHANGING_ACCUMULATION)
        ]
        adds_sampler = trainer._accelerator_connector.use_distributed_sampler
        reasons = {
            "the module optimizes manually": not module.automatic_optimization,
            "use_distributed_sampler is off": not adds_sampler,
            "overfit_batches is set": trainer.overfit_batches,
            f"{', '.join(changing)} counts batches": changing,
            "SyncBatchNorm normalizes over all ranks' batches": trainer.strategy._layer_sync
            or any(isinstance(x, nn.SyncBatchNorm) for x in module.modules()),
        }
        return next((reason for reason, applies in reasons.items() if applies), None)

    def _converted(self, what: str, batches: int) -> int:
        loop = self._loop
        check_divisible(what, batches, loop.first_size, loop.sizes)
        return batches * loop.first_size // loop.size

    def set_accumulation(self) -> None:
        steps = self.settings["accumulate_grad_batches"] = self._trainer.accumulate_grad_batches
        self._loop.require_same(**self.settings)
        self._trainer.accumulate_grad_batches = self._converted("a step", steps)

    def check_validation(self) -> None:
        """Lightning would make its loaders only when it first validates."""
        trainer = self._trainer
        if self._loop.sizes and trainer.enable_validation and trainer.val_dataloaders is None:
            trainer.validating = True
            trainer.fit_loop.epoch_loop.val_loop.setup_data()
            trainer.training = True

    def deal(self, loader: Any, number: int) -> Any:
        """`number` counts the loaders of the stage, from 1."""
        loop, trainer, is_training = self._loop, self._trainer, self._trainer.training
        if is_training and "batch_size" not in self.settings:
            size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
            # A loader that is made anew may rightly have another batch size in each epoch.
            is_fixed = loop.sizes or not trainer.reload_dataloaders_every_n_epochs
            self.settings |= loop.require_same(batch_size=size if is_fixed else None)
        if not loop.sizes:
            return loader
        if is_training and number > 1:
            loop.refuse_other_sizes("it has several training loaders")
        if not _is_sharded_by_lightning(loader, loop.size):
            loop.refuse_other_sizes(
                "Lightning does not shard an indexed dataset in batches of one size"
            )
        batches, first = loader.batch_sampler, loop.first_size
        length, limit = len(_shard(batches, first, 0)), self._limits[is_training]
        length = min(length, limit) if isinstance(limit, int) else int(length * limit)
        self._converted("an epoch" if is_training else "a validation", length)
        interval = self._interval
        if is_training and trainer.enable_validation and trainer._val_check_time_interval is None:
            interval = interval if isinstance(interval, int) else max(int(length * interval), 1)
            interval = self._converted("val_check_interval", interval)
        if loop.size == first:
            return loader
        setattr(trainer, "limit_train_batches" if is_training else "limit_val_batches", 1.0)
        if is_training:
            trainer.val_check_interval = interval
        dealt = DealtBatches(
            lambda: [_shard(batches, first, r) for r in range(first)], first, length, batches
        )
        return copy_with(loader, batch_sampler=dealt)


def _is_sharded_by_lightning(loader: Any, size: int) -> bool:
    if not isinstance(loader, DataLoader) or type(loader.batch_sampler) is not BatchSampler:
        return False
    sampler: Any = loader.batch_sampler.sampler
    return type(sampler) is DistributedSampler and sampler.num_replicas == size


def _shard(batches: Any, size: int, rank: int) -> BatchSampler:
    own = batches.sampler
    sampler = DistributedSampler[Any](own.dataset, size, rank, own.shuffle, own.seed, own.drop_last)
    sampler.set_epoch(own.epoch)
    return BatchSampler(sampler, batches.batch_size, batches.drop_last)
