"""Lightning's checkpoint dictionary, with all hooks, and the attributes that it leaves out."""

from collections.abc import Iterator
from typing import Any

import lightning
import torch
from lightning.pytorch import callbacks
from torch import Tensor

from ringmend.torch._state.aliases import memory_of
from ringmend.torch._state.modules import is_dense
from ringmend.torch._state.optimizers import local_state_dict
from ringmend.torch._state.storable import Reference, revive
from ringmend.torch._trainers import TrainingLoop
from ringmend.torch._trainers.attributes import Attributes

_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
# A snapshot has these anyway, or they never change.
_NOT_STORED = ("optimizer_states", "loops", *_HYPERPARAMETERS)
_LARGEST_COPIED = 16  # Elements. A hook may need the value of such a buffer to build the model.
# Their attributes are readings of a clock, which mean nothing in another process.
_TIMING = (callbacks.ProgressBar, callbacks.Timer, callbacks.ThroughputMonitor)
_NOT_WATCHED = (
    *("_last_time_checked", "_restarting", "state", "should_stop"),
    *("val_check_batch", "val_check_interval", "limit_train_batches", "limit_val_batches"),
    *vars(lightning.LightningModule()),
)


class Checkpoint:
    def __init__(self, loop: TrainingLoop, trainer: Any) -> None:
        self._loop, self._trainer = loop, trainer
        self._declared = frozenset[int]()  # The containers that callbacks have put in a state.
        self.watch_attributes()

    def watch_attributes(self) -> None:
        self._loop.attributes = Attributes(self._owners, self._watches, _has_no_hooks)

    def _owners(self) -> list[Any]:
        trainer = self._trainer
        own = [x for x in trainer.callbacks if not isinstance(x, _TIMING)]
        return [trainer, trainer.lightning_module, *own]

    def _watches(self, owner: Any, name: str) -> bool:
        if isinstance(owner, callbacks.Callback) and not _has_no_hooks(owner):
            value = vars(owner)[name]
            if isinstance(value, dict | list) and id(value) in self._declared:
                return False
        return name not in _NOT_WATCHED and not (owner is self._trainer and name.startswith("_"))

    def save(self) -> dict[str, Any]:
        trainer, module = self._trainer, self._trainer.lightning_module
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        for callback in trainer.callbacks:
            if isinstance(callback, callbacks.SpikeDetection):  # Its load_state_dict always fails.
                checkpoint["callbacks"].pop(callback.state_key, None)
        states = checkpoint["callbacks"].values()
        self._declared = frozenset(
            id(x) for each in states if isinstance(each, dict) for x in each.values()
        )
        names = {memory_of(x): k for k, x in module.state_dict().items() if is_dense(x)}

        def refer(tensor: Tensor) -> Reference | None:
            is_large = is_dense(tensor) and tensor.numel() > _LARGEST_COPIED
            name = names.get(memory_of(tensor)) if is_large else None
            return None if name is None else Reference(name, [*tensor.shape], tensor.dtype)

        stored = {key: x for key, x in checkpoint.items() if key not in _NOT_STORED}
        return {
            "checkpoint": self._loop.convert(stored, "Lightning's checkpoint", refer),
            "attributes": self._loop.save_attributes(),
            "shared_with_originals": [
                memory_of(original) == memory_of(own) for original, own in self._original_weights()
            ],
        }

    def load_early(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Runs the hooks that Lightning runs before it makes the optimizers."""
        trainer, module = self._trainer, self._trainer.lightning_module
        tensors = module.state_dict()

        def resolve(reference: Reference) -> Tensor:
            own = tensors.get(reference.name)
            if is_dense(own) and [*own.shape] == reference.shape:
                return own  # type: ignore[no-any-return]
            return torch.zeros(reference.shape, dtype=reference.dtype)

        checkpoint: dict[str, Any] = revive(saved["checkpoint"], resolve)
        checkpoint["loops"] = {"fit_loop": self._loop.place["counters"]}
        checkpoint["optimizer_states"] = [*map(local_state_dict, trainer.strategy.optimizers)]
        for key, owner in zip(_HYPERPARAMETERS, (module, trainer.datamodule), strict=True):
            if owner is not None and owner.hparams:
                checkpoint[key] = dict(owner.hparams)
        for callback in trainer.checkpoint_callbacks:
            # By default the folder follows the logger's version, which is new after a recovery.
            state = checkpoint["callbacks"].get(callback.state_key, {})
            if isinstance(callback, callbacks.ModelCheckpoint) and "dirpath" in state:
                callback.dirpath = state["dirpath"]
        connector = trainer._checkpoint_connector
        connector._loaded_checkpoint = checkpoint
        try:
            module.on_load_checkpoint(checkpoint)
            connector.restore_datamodule()
            connector.restore_callbacks()
            connector.restore_precision_plugin_state()
        finally:
            connector._loaded_checkpoint = {}
        return checkpoint

    def load(self, saved: dict[str, Any]) -> None:
        states = self.load_early(saved)["lr_schedulers"]
        # StochasticWeightAveraging drops the scheduler for its last epoch.
        for config, state in zip(self._trainer.lr_scheduler_configs, states, strict=False):
            config.scheduler.load_state_dict(state)
        self._loop.load_attributes(saved["attributes"])
        pairs = zip(self._original_weights(), saved["shared_with_originals"], strict=False)
        for (original, own), is_shared in pairs:
            if is_shared:
                original.data = own.data

    def _original_weights(self) -> Iterator[tuple[Tensor, Tensor]]:
        """ModelPruning's copies for the lottery ticket hypothesis, each with its parameter.

        Resetting a parameter gives it the memory of its copy, which training then changes too.
        """
        for pruning in (
            x for x in self._trainer.callbacks if isinstance(x, callbacks.ModelPruning)
        ):
            for layer in (pruning._original_layers or {}).values():
                for number, name in layer["names"]:
                    module = pruning._parameters_to_prune[number][0]
                    own = getattr(module, f"{name}_orig", getattr(module, name))
                    yield getattr(layer["data"], name), own


def _has_no_hooks(owner: Any) -> bool:
    """Whether it is a callback of the script's own that puts nothing in a checkpoint."""
    kind, base = type(owner), callbacks.Callback
    if not isinstance(owner, base) or kind.__module__.startswith("lightning."):
        return False
    return (kind.state_dict, kind.on_save_checkpoint) == (base.state_dict, base.on_save_checkpoint)
