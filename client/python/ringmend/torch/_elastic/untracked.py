"""Raises an error for training that no snapshot holds, which a recovery would silently undo."""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ringmend.torch._backend.future import untraced
from ringmend.torch._compat.tensors import is_sharded, local_part
from ringmend.torch._elastic.ddp import DdpModels
from ringmend.torch._state.optimizers import parameters_of
from ringmend.torch._state.registry import Registry

_UPDATES = 3  # So many in a row are training.
_NO_STATE = (
    "{} keeps updating a model of which this elastic function takes no snapshots, so after a "
    "worker loss the training would start again. Make the loop `for step in job.steps(...)`, or "
    "use Ringmend's version of the framework's trainer, from ringmend.transformers, ringmend.trl, "
    "ringmend.accelerate or ringmend.ray, or RingmendStrategy or Fabric from ringmend.lightning. "
    "With Accelerate, Ray and Fabric, the loop must be over `epochs`"
)


@dataclass
class _Updates:
    is_held: bool = False
    count: int = 0
    step: int = -1  # That of the latest.
    sample: Tensor | None = None  # Of the parameters after it.


class UntrackedTraining:
    """Watches every torch optimizer in the process, from entering the function to the last step."""

    def __init__(self, ddp: DdpModels, current_step: Callable[[], int | None]) -> None:
        self._ddp, self._current_step = ddp, current_step
        self._registry: Registry | None = None
        self._modes: list[bool] = []
        self._updates = weakref.WeakKeyDictionary[Any, _Updates]()
        self._unregistered: str | None = None
        self._thread = threading.get_ident()
        self._hooks = [
            register_optimizer_step_pre_hook(self._before_update),
            register_optimizer_step_post_hook(self._after_update),
        ]
        self.is_paused = False  # A trainer may try settings out before it registers its state.

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def begin(self, registry: Registry) -> None:
        self._registry, self._unregistered, self.is_paused = registry, None, False
        self._modes = self._training_modes()
        self._updates.clear()

    def check_after_return(self) -> None:
        """Until now, this might have been a small model that is fitted before the training."""
        if self._unregistered is not None:
            raise RuntimeError(_NO_STATE.format(self._unregistered))

    def _training_modes(self) -> list[bool]:
        modules = self._registry.modules.values() if self._registry else ()
        return [stage.training for module in modules for stage in module.stages]

    @untraced
    def _before_update(self, optimizer: Any, *_: object) -> None:
        if self.is_paused or threading.get_ident() != self._thread:
            return
        updates = self._updates.setdefault(optimizer, _Updates())
        if updates.is_held:
            return
        if self._registry is None:
            self._count_before_loop(optimizer, updates)
        else:
            self._count_in_loop(optimizer, updates, self._registry)

    def _count_before_loop(self, optimizer: Any, updates: _Updates) -> None:
        updates.count += 1
        if updates.count != _UPDATES:
            return
        self._unregistered = type(optimizer).__name__
        replicated = {id(x) for ddp in self._ddp.live() for x in ddp.parameters()}
        if any(id(x) in replicated or is_sharded(x) for x in parameters_of(optimizer)):
            self.check_after_return()

    def _count_in_loop(self, optimizer: Any, updates: _Updates, registry: Registry) -> None:
        """An inner loop starts each step from other values, and a probe is fitted in evaluation."""
        step = self._current_step() or 0
        if step == updates.step:
            return
        goes_on = (
            step == updates.step + 1
            and updates.sample is not None
            and torch.equal(updates.sample, _sample(optimizer))
            and not any(a and not b for a, b in zip(self._modes, self._training_modes()))  # noqa: B905
        )
        updates.count, updates.step = updates.count + 1 if goes_on else 1, step
        if updates.count < _UPDATES:
            return
        updates.is_held = registry.holds(optimizer)
        if not updates.is_held:
            raise RuntimeError(
                f"{type(optimizer).__name__} updates the same parameters in every step, but none "
                "of them is in the state, so a worker loss would undo their training: pass their "
                "module and that optimizer to job.steps, or to `epochs`"
            )

    @untraced
    def _after_update(self, optimizer: Any, *_: object) -> None:
        updates = self._updates.get(optimizer)
        if self._registry is not None and updates is not None and not updates.is_held:
            updates.sample = _sample(optimizer)


def _sample(optimizer: Any) -> Tensor:
    """A few elements of the last parameters."""
    tensors = [local_part(x).detach() for x in parameters_of(optimizer)[-4:]]
    return torch.cat([x.flatten()[:8].real.double().cpu() for x in tensors] or [torch.empty(0)])
