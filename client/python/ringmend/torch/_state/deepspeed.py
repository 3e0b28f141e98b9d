"""The state of a DeepSpeed engine: what `save_checkpoint` would write, without the files.

What all ranks have alike is registered as an ordinary module or optimizer, so that a snapshot holds
it once. The partitions are each rank's own, and are right at one world size only.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ringmend.torch._compat.deepspeed import inner_optimizer, live_engines
from ringmend.torch._state.deepspeed_limits import check_engine

# `save_checkpoint` writes only the first three.
_PROGRESS = (
    *("global_steps", "global_samples", "skipped_steps"),
    *("micro_steps", "_step_applied", "_global_grad_norm"),
)
# These entries of an optimizer's state_dict serve only the conversion of checkpoints.
_NOT_LOADED = ("param_slice_mappings", "universal_checkpoint_info")


class Engines:
    """Finds the engines among registered objects. Any part of an engine stands for all of it."""

    def __init__(self) -> None:
        self._parts: dict[int, tuple[Any, int]] = {}  # The engine, and the part's place in it.
        self._names: dict[Any, tuple[int, str]] = {}
        for engine in live_engines():
            optimizers = [engine.optimizer, inner_optimizer(engine.optimizer)]
            for place, part in enumerate([*engine.modules(), *optimizers, engine.lr_scheduler]):
                if part is not None:
                    self._parts.setdefault(id(part), (engine, place))

    def is_part(self, value: object) -> bool:
        return id(value) in self._parts

    def claim(self, name: str, value: object) -> bool:
        """Returns whether `value` is a part. An engine takes the name of its outermost one."""
        if not self.is_part(value):
            return False
        engine, place = self._parts[id(value)]
        self._names[engine] = min(self._names.get(engine, (place, name)), (place, name))
        return True

    def ids(self) -> set[int]:
        return set(self._parts)

    def states(self) -> Iterator[tuple[str, "EngineState"]]:
        """The program may register an engine again, and it then keeps its EngineState."""
        for engine, (_, name) in self._names.items():
            if "_ringmend_state" not in vars(engine):
                check_engine(name, engine)
                engine._ringmend_state = EngineState(engine)
            yield name, engine._ringmend_state


class EngineState:
    """`module` and `optimizer` are those that all ranks have alike, and are not in `state_dict`."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._inner = inner_optimizer(engine.optimizer)
        self._is_wrapped = self._inner is not engine.optimizer
        self.module = None if engine.zero_optimization_partition_weights() else engine.module
        self.optimizer = self._inner if self._is_plain() else None
        self.has_lost_gradients = False  # Whether the restored state was accumulating.
        self._first_batch_size = engine.train_batch_size()
        self._backward_step: int | None = None  # `global_steps` at the latest backward pass.
        self._open_pass: object = None
        self._watch_backward_passes()

    def _is_plain(self) -> bool:
        return not self._is_wrapped and isinstance(self._inner, torch.optim.Optimizer)

    def _watch_backward_passes(self) -> None:
        """The engine's counters do not show gradients where a framework sets the boundary."""
        engine, epilogue = self._engine, self._engine._backward_epilogue

        def after_backward() -> None:
            self._backward_step = engine.global_steps
            epilogue()

        def after_update(*_: object) -> None:
            self._backward_step = None

        engine._backward_epilogue = after_backward
        if isinstance(self._inner, torch.optim.Optimizer):
            self._inner.register_step_post_hook(after_update)

    @property
    def is_accumulating(self) -> bool:
        """Whether the engine has gradients for its next update, which are in no `state_dict`."""
        return bool(self._backward_step == self._engine.global_steps)

    def check_loader(self) -> None:
        """Raises if one pass over the engine's own loader is under way at two calls in a row."""
        batches = getattr(self._engine.training_dataloader, "data", None)
        is_open = batches and inspect.getgeneratorstate(batches) == inspect.GEN_SUSPENDED
        if is_open and batches is self._open_pass:
            raise RuntimeError(
                "the loader that deepspeed.initialize makes of `training_data` has no position to "
                "restore, so after a worker loss it would repeat examples: use a DataLoader with "
                "batch_sampler=job.sampler(...), or torchdata's StatefulDataLoader"
            )
        self._open_pass = batches

    def partitions(self) -> list[Tensor]:
        """This rank's parts of the weights, if it has no whole ones."""
        return [*map(_local, self._engine.module.parameters())] if self.module is None else []

    def _layout(self) -> str:
        engine = self._engine
        return f"ZeRO stage {engine.zero_optimization_stage():d} in {engine.get_data_types()[0]}"

    def state_dict(self) -> dict[str, Any]:
        engine = self._engine
        scheduler, scaler = engine.lr_scheduler, engine.torch_autocast_z0_gradscaler
        batch_size = engine.train_batch_size()
        return {
            "layout": self._layout(),
            "progress": {name: getattr(engine, name, None) for name in _PROGRESS},
            "is_accumulating": self.is_accumulating,
            "batch_size": None if batch_size == self._first_batch_size else batch_size,
            "module": _save_partitioned(engine.module) if self.module is None else None,
            "optimizer": _save_wrapper(engine.optimizer) if self._is_wrapped else None,
            "scheduler": None if scheduler is None else scheduler.state_dict(),
            "rates": getattr(scheduler, "_last_lr", None),
            "scaler": None if scaler is None else scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        engine = self._engine
        if state["layout"] != self._layout():
            raise ValueError(
                f"the DeepSpeed engine has {self._layout()} here, but {state['layout']} in the "
                "job's state: resume with the same config"
            )
        has_events = hasattr(engine.optimizer, "checkpoint_event_prologue")
        if has_events:
            engine.optimizer.checkpoint_event_prologue()
        if state["module"] is not None:
            _load_partitioned(engine.module, state["module"])
        if state["optimizer"] is not None:
            _load_wrapper(engine, state["optimizer"])
        if has_events:
            engine.optimizer.checkpoint_event_epilogue()
        if engine.lr_scheduler is not None and state["scheduler"] is not None:
            engine.lr_scheduler.load_state_dict(state["scheduler"])
            if state["rates"] is not None:
                engine.lr_scheduler._last_lr = state["rates"]
        if state["scaler"] is not None:
            engine.torch_autocast_z0_gradscaler.load_state_dict(state["scaler"])
        if state["batch_size"] is not None:
            engine.set_train_batch_size(state["batch_size"])
        vars(engine).update(state["progress"])
        self.has_lost_gradients = state["is_accumulating"]


def _local(parameter: Any) -> Tensor:
    local: Tensor = getattr(parameter, "ds_tensor", parameter)
    return local.detach()


def _save_partitioned(module: nn.Module) -> dict[str, Any]:
    """A parameter's own data is empty or whole, by where ZeRO-3 is in its prefetching."""
    entries = module.state_dict(keep_vars=True).items()
    named = dict(module.named_parameters())
    return {
        "parameters": {name: _local(x) for name, x in named.items()},
        "others": {key: x for key, x in entries if not isinstance(x, nn.Parameter)},
        "frozen": [name for name, x in named.items() if not x.requires_grad],
        "evaluating": [name for name, x in module.named_modules() if not x.training],
    }


def _load_partitioned(module: nn.Module, state: dict[str, Any]) -> None:
    named, stored = dict(module.named_parameters()), state["parameters"]
    for name in sorted(named.keys() | stored.keys()):
        if (
            name not in named
            or name not in stored
            or _local(named[name]).shape != stored[name].shape
        ):
            raise ValueError(f"the model's {name} is not the one in the job's state")
    frozen, evaluating = set(state["frozen"]), set(state["evaluating"])
    for name, parameter in named.items():
        _local(parameter).copy_(stored[name])
        parameter.requires_grad = name not in frozen
    module.load_state_dict(state["others"], strict=False)
    for name, each in module.named_modules():
        each.training = name not in evaluating


def _save_wrapper(optimizer: Any) -> dict[str, Any]:
    with _rigid(optimizer):
        state = {key: x for key, x in optimizer.state_dict().items() if key not in _NOT_LOADED}
    if "loss_scaler" in state:
        state["loss_scaler"] = dict(vars(state["loss_scaler"]))
    return state


def _load_wrapper(engine: Any, state: dict[str, Any]) -> None:
    optimizer = engine.optimizer
    if "loss_scaler" in state:
        vars(optimizer.loss_scaler).update(state["loss_scaler"])
        state = state | {"loss_scaler": optimizer.loss_scaler}
    if not engine.zero_optimization():
        optimizer.load_state_dict(state)
        return
    with _rigid(optimizer):
        # It takes a state for each rank, and reads only its own.
        optimizer.load_state_dict([state] * dist.get_world_size(), load_from_fp32_weights=True)


@contextlib.contextmanager
def _rigid(optimizer: Any) -> Iterator[None]:
    """With `elastic_checkpoint`, a state could be loaded only together with every other rank's."""
    is_elastic = getattr(optimizer, "elastic_checkpoint", False)
    optimizer.elastic_checkpoint = False
    try:
        yield
    finally:
        optimizer.elastic_checkpoint = is_elastic
