"""Accelerate's `Accelerator`, for a script that outlives its workers. See docs/trainers.md."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import accelerate
import torch
from accelerate.data_loader import BatchSamplerShard, prepare_data_loader
from accelerate.scheduler import AcceleratedScheduler
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import RandomSampler

from ringmend.torch import _trainers
from ringmend.torch._trainers import TrainingLoader, current_job

__all__ = ["Accelerator", "elastic"]


def elastic(function: Callable[..., Any] | None = None, **options: Any) -> Callable[..., Any]:
    """Runs `function` again whenever the ranks change. The options are those of `torch.elastic`."""
    return _trainers.elastic(function, prepare=_forget_ranks, **options)


def _forget_ranks() -> None:
    # Accelerate keeps the ranks for the life of the process, and has no public way to drop them.
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    # It asks for this whenever the world is not the whole host, although it makes no use of it.
    os.environ.setdefault("MASTER_ADDR", "localhost")


class Accelerator(accelerate.Accelerator):
    """The first DataLoader that it prepares is the training data."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._job = current_job("Accelerator")
        self._loader: TrainingLoader | None = None
        self._kept: dict[str, list[Any]] = {"model": [], "optimizer": [], "scheduler": []}
        super().__init__(*args, **kwargs)

    def epochs(self, count: int, *, start: int = 0, **state: object) -> Iterator[int]:
        """In place of `range(start, count)`. It restores all that was prepared, and `state`."""
        if self._loader is None:
            raise RuntimeError("epochs needs the training data: prepare its DataLoader first")
        kept = {f"{kind}{i}": x for kind, each in self._kept.items() for i, x in enumerate(each)}
        scaler = {"scaler": self.scaler} if self.scaler else {}
        return self._loader.epochs(count, start, {**kept, **scaler, **state})

    def prepare_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        self._keep("model", model)
        return super().prepare_model(model, *args, **kwargs)

    def prepare(self, *objects: Any, **kwargs: Any) -> Any:
        for model in objects:  # Under FSDP2, prepare_model is not called.
            if isinstance(model, torch.nn.Module):
                self._keep("model", model)
        return super().prepare(*objects, **kwargs)

    def prepare_optimizer(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = super().prepare_optimizer(optimizer, *args, **kwargs)
        self._keep("optimizer", prepared.optimizer)
        return prepared

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        self._keep("scheduler", prepared.scheduler)
        if not prepared.step_with_optimizer or prepared.split_batches:
            return prepared
        return _Scheduler(prepared, self._job._first_size)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = super().prepare_data_loader(data_loader, *args, **kwargs)
        if self._loader is not None:
            return prepared
        self._loader = _training_loader(self, prepared)
        return self._loader

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        if not isinstance(dataloader, TrainingLoader):
            return super().skip_first_batches(dataloader, num_batches)
        dataloader.skip_to(num_batches)
        return dataloader

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        super().backward(loss * self._loader.weight if self._loader else loss, **kwargs)

    def _keep(self, kind: str, value: Any) -> None:
        if value not in self._kept[kind]:
            self._kept[kind].append(value)


class _Scheduler(AcceleratedScheduler):
    """Accelerate steps a scheduler once for each rank. This does so for each that the job had."""

    def __init__(self, prepared: AcceleratedScheduler, ranks: int) -> None:
        super().__init__(prepared.scheduler, prepared.optimizers, split_batches=True)
        self._ranks = ranks

    def step(self, *args: Any, **kwargs: Any) -> None:
        for _ in range(self._ranks if self.gradient_state.sync_gradients else 1):
            # OneCycleLR raises past its last step.
            if getattr(self.scheduler, "last_epoch", 0) != getattr(
                self.scheduler, "total_steps", -1
            ):
                super().step(*args, **kwargs)


def _training_loader(accelerator: accelerate.Accelerator, prepared: Any) -> TrainingLoader:
    def wrap(loader: Any) -> Any:
        # As for one process, since the batches are this rank's already.
        device, moves = accelerator.device, prepared.device is not None
        return prepare_data_loader(
            loader, device, 1, 0, put_on_device=moves, non_blocking=accelerator.non_blocking
        )

    batches = prepared.batch_sampler
    batches = batches.batch_sampler if isinstance(batches, BatchSamplerShard) else batches
    sampler = getattr(batches, "sampler", None)
    if type(sampler) is RandomSampler and sampler.generator is None:
        # Accelerate gives it one only on several ranks, and without one it draws another order.
        sampler.generator = torch.Generator().manual_seed(int(torch.randint(2**62, ())))
    return TrainingLoader(
        current_job("Accelerator"),
        prepared,
        batches,
        full_batches=True,
        ranks_per_batch=1 if accelerator.split_batches else None,
        wrap=wrap,
    )
