"""Transformers' `Trainer`, for a script that outlives its workers. See docs/trainers.md."""

import dataclasses
import json
from typing import Any

import transformers
from transformers.trainer_callback import ExportableState

from ringmend.accelerate import _training_loader, elastic
from ringmend.torch._trainers import TrainingLoader, current_job

__all__ = ["Trainer", "elastic"]

# The fields of TrainerState that follow from the rank or the arguments, which a resume may change.
_NOT_PROGRESS = (
    *("is_local_process_zero", "is_world_process_zero"),
    *("max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps"),
)


class Trainer(transformers.Trainer):
    """For another trainer, derive from both: `class Own(Trainer, Seq2SeqTrainer)`."""

    _loader: TrainingLoader | None = None
    _is_restored = False

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if current_job("Trainer").has_state:
            resume_from_checkpoint = None  # The workers' memory has a later step.
            self.args.eval_on_start = False
        counter = _EpochCounter(self)
        self.callback_handler.callbacks.insert(0, counter)
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self.remove_callback(counter)

    def get_train_dataloader(self) -> Any:
        if self.is_in_train and self._is_restored:
            raise RuntimeError(
                "an elastic function trains once: no second train(), and no auto_find_batch_size"
            )
        self._loader = _training_loader(self.accelerator, super().get_train_dataloader())
        self._loader.locate = self._locate_start
        return self._loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader  # It starts where `_locate_start` says.

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        """The last documented method that runs before the training loop reads `state`."""
        scheduler = super().create_scheduler(*args, **kwargs)
        if self.is_in_train and not self._is_restored:
            if self._loader is None:
                raise TypeError("an override of get_train_dataloader must return that of super()")
            optimizer = getattr(self.optimizer, "optimizer", self.optimizer)
            state = {"model": self.model, "optimizer": optimizer, "trainer": _Progress(self)}
            others = {"scheduler": self.lr_scheduler, "scaler": self.accelerator.scaler}
            self._is_restored = True
            self._loader.restore(state | {name: x for name, x in others.items() if x is not None})
        return scheduler

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        # A loss that is a mean over this rank's examples is divided by this. One that is divided by
        # the tokens of all ranks is not, and needs no weight.
        steps: float = self.current_gradient_accumulation_steps
        assert self._loader is not None
        self.current_gradient_accumulation_steps: float = steps / self._loader.weight
        try:
            return super().training_step(*args, **kwargs)
        finally:
            self.current_gradient_accumulation_steps = steps

    def _locate_start(self) -> tuple[int, int]:
        """The loop takes a step before it looks at `max_steps`, so a finished job gets no batch."""
        assert self._loader is not None
        epoch, batch = self._locate()
        return epoch, batch if self.state.global_step < self.state.max_steps else len(self._loader)

    def _locate(self) -> tuple[int, int]:
        assert self._loader is not None
        batches = self.args.gradient_accumulation_steps
        epoch, update = divmod(self.state.global_step, -(-len(self._loader) // batches))
        return epoch, update * batches


class _EpochCounter(transformers.TrainerCallback):
    """The training loop counts epochs from where it was entered, so this corrects `state.epoch`."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def on_step_end(self, _args: Any, state: Any, _control: Any, **kwargs: Any) -> None:
        epoch, batch = self._trainer._locate()
        state.epoch = epoch + batch / len(kwargs["train_dataloader"])


class _Progress:
    """The trainer's `state`, and that of callbacks such as EarlyStoppingCallback."""

    def __init__(self, trainer: Trainer) -> None:
        self._state = trainer.state
        callbacks = trainer.callback_handler.callbacks
        self._callbacks = [each for each in callbacks if isinstance(each, ExportableState)]

    def state_dict(self) -> dict[str, str]:
        names = [field.name for field in dataclasses.fields(self._state)]
        own = {name: getattr(self._state, name) for name in names if name not in _NOT_PROGRESS}
        return {"json": json.dumps([own, *(x.state()["attributes"] for x in self._callbacks)])}

    def load_state_dict(self, state: dict[str, str]) -> None:
        owners = [self._state, *self._callbacks]
        for owner, attributes in zip(owners, json.loads(state["json"]), strict=True):
            vars(owner).update(attributes)
