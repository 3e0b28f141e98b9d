"""Lightning's Trainer and Fabric, for a script that outlives its workers. See docs/trainers.md."""

import operator
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

import lightning
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import ClusterEnvironment
from lightning.fabric.strategies import DDPStrategy as FabricDDPStrategy
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy

from ringmend.torch._trainers import TrainingLoader, current_job, elastic

__all__ = ["Fabric", "RingmendStrategy", "elastic"]


class _Environment(ClusterEnvironment):
    """The ranks are torch's, which `elastic` has set up. Lightning then joins nothing itself."""

    creates_processes_externally = True
    main_address = "localhost"
    main_port = 0

    @staticmethod
    def detect() -> bool:
        return False

    def world_size(self) -> int:
        return dist.get_world_size()

    def global_rank(self) -> int:
        return dist.get_rank()

    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", 0))

    def node_rank(self) -> int:
        return int(os.environ.get("GROUP_RANK", 0))

    def set_world_size(self, size: int) -> None:
        """Lightning derives it from `devices`, which does not follow the job."""

    def set_global_rank(self, rank: int) -> None:
        """As `set_world_size`."""


class _ElasticStrategy:
    """What the two strategies have in common. It goes before DDPStrategy among their bases."""

    def __init__(self, **kwargs: Any) -> None:
        self._job = current_job(type(self).__name__)
        self._loader: TrainingLoader | None = None
        given = {"cluster_environment": _Environment(), "process_group_backend": "ringmend"}
        super().__init__(**kwargs, **given)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": dist.get_world_size(), "rank": dist.get_rank()}

    def backward(self, loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        weighted = loss * self._loader.weight if self._loader else loss
        return super().backward(weighted, *args, **kwargs)  # type: ignore[misc]


class RingmendStrategy(_ElasticStrategy, DDPStrategy):
    """For `Trainer(strategy=...)`. It takes the arguments of DDPStrategy."""

    strategy_name = "ringmend"

    def setup(self, trainer: Any) -> None:
        self._sigterm_handler = signal.getsignal(signal.SIGTERM)
        super().setup(trainer)

    def process_dataloader(self, dataloader: Any) -> Any:
        if not self.lightning_module.trainer.training:
            return dataloader
        if self._loader is not None:
            raise TypeError("RingmendStrategy takes one training DataLoader, and cannot reload it")
        self._loader = _training_loader(self, dataloader)
        return self._loader

    def on_train_start(self) -> None:
        """It runs after any checkpoint has been loaded, and before the first epoch."""
        super().on_train_start()
        # Lightning's handler would end every rank, where `elastic` hands over this one's state.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._sigterm_handler)
        trainer = self.lightning_module.trainer
        counters = _Counters(trainer)
        state = {f"optimizer{i}": each for i, each in enumerate(self.optimizers)}
        state |= {f"scheduler{i}": x.scheduler for i, x in enumerate(self.lr_scheduler_configs)}
        state |= {f"callback{i}": _Callback(each) for i, each in enumerate(trainer.callbacks)}
        state |= {"model": self.lightning_module, "precision": self.precision_plugin}
        if trainer.datamodule is not None:
            state["datamodule"] = trainer.datamodule
        assert self._loader is not None
        self._loader.locate = counters.locate
        self._loader.restore({**state, "counters": counters})

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        # In a resumed epoch, Lightning has fetched fewer batches than it has counted.
        trainer = self.lightning_module.trainer
        if batch_idx + 1 == trainer.num_training_batches:
            trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True
        super().on_train_batch_start(batch, batch_idx)


class _Counters:
    """The training loop's counts of epochs, batches and steps.

    Lightning's own way to resume skips an epoch's first hooks and its ReduceLROnPlateau. So the
    epoch is entered as a new one, which resets some counters, and they are then set once more.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop
        self._restored: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        # The loop's own entry would hold the state of the data loader.
        return {key: x for key, x in self._loop.state_dict().items() if key != "state_dict"}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._restored = state
        self._apply()

    def locate(self) -> tuple[int, int]:
        # The last checkpoint of a job is from after an epoch, and the next one starts at batch 0.
        epochs = self._restored.get("epoch_progress", {}).get("total", {})
        if epochs.get("ready") != epochs.get("processed"):
            self._apply()
        self._restored = {}
        return self._trainer.current_epoch, self._loop.epoch_loop.batch_progress.current.ready

    def _apply(self) -> None:
        for path, value in self._restored.items():
            if path == "epoch_loop.state_dict":
                self._loop.epoch_loop.on_load_checkpoint(value)
            elif path.endswith("progress"):
                operator.attrgetter(path)(self._loop).load_state_dict(value)


class _Callback:
    def __init__(self, callback: Any) -> None:
        self._callback, self.state_dict = callback, callback.state_dict

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # By default the folder follows the logger's version. In a new one it would forget its best.
        if isinstance(self._callback, ModelCheckpoint):
            self._callback.dirpath = state["dirpath"]
        if state:
            self._callback.load_state_dict(state)


class _FabricStrategy(_ElasticStrategy, FabricDDPStrategy):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kept: dict[str, Any] = {}

    def process_dataloader(self, dataloader: Any) -> Any:
        if self._loader is not None:
            return dataloader
        self._loader = _training_loader(self, dataloader)
        return self._loader

    def setup_module(self, module: Any) -> Any:
        self.kept[f"model{len(self.kept)}"] = module
        return super().setup_module(module)

    def setup_optimizer(self, optimizer: Any) -> Any:
        self.kept[f"optimizer{len(self.kept)}"] = optimizer
        return super().setup_optimizer(optimizer)


class Fabric(lightning.Fabric):
    """The first DataLoader that it sets up is the training data. `ddp` goes to DDPStrategy."""

    def __init__(self, *, strategy: str = "ddp", ddp: dict[str, Any] | None = None, **kwargs: Any):
        if strategy not in ("auto", "ddp"):
            raise ValueError(f'the strategy must be "ddp", with its arguments in `ddp`: {strategy}')
        super().__init__(strategy=_FabricStrategy(**ddp or {}), **kwargs)

    def epochs(self, count: int, *, start: int = 0, **state: object) -> Iterator[int]:
        """In place of `range(start, count)`. It restores modules, optimizers and `state`."""
        loader: TrainingLoader | None = self.strategy._loader
        if loader is None:
            raise RuntimeError("epochs needs the training data: call setup_dataloaders first")
        precision = {"precision": self.strategy.precision}
        return loader.epochs(count, start, {**self.strategy.kept, **precision, **state})


def _training_loader(strategy: _ElasticStrategy, loader: Any) -> TrainingLoader:
    if not isinstance(loader, torch.utils.data.DataLoader):
        raise TypeError(f"the training data must be a DataLoader, not {type(loader).__name__}")
    return TrainingLoader(strategy._job, loader, loader.batch_sampler)
