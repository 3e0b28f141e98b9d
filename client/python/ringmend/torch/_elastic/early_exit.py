"""Tells which step the state belongs to, when the program has left its loop by `break`.

The function's return is the first sure sign of that, and the program may have changed its model by
then, as by loading its best weights. A few elements of the parameters show whether it has.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from ringmend.torch._backend.future import untraced
from ringmend.torch._compat.tensors import local_part
from ringmend.torch._state.optimizers import parameters_of
from ringmend.torch._state.packing import bytes_of
from ringmend.torch._state.registry import Registry

_MOST_TENSORS, _ELEMENTS = 16, 16


class UpdateWatcher:
    def __init__(self, registry: Registry) -> None:
        self.has_updated = False  # Whether the current step has.
        self._registry = registry
        tensors = registry.trained_tensors()
        self._watched = tensors[:: -(-len(tensors) // _MOST_TENSORS) or 1]
        self._samples = self._sample()
        self._hook = register_optimizer_step_post_hook(self._after_optimizer_step)

    def close(self) -> None:
        self._hook.remove()

    def begin_step(self) -> None:
        self.has_updated, self._samples = False, self._sample()

    def leave_loop(self) -> None:
        """Without an optimizer, any change to the tensors counts as the step's update."""
        if not self._registry.optimizers and self.has_changed():
            self.has_updated, self._samples = True, self._sample()

    def has_changed(self) -> bool:
        """Since the update, or since the start of the step if that has made none."""
        pairs = zip(self._samples, self._sample(), strict=True)
        return not all(torch.equal(bytes_of(a).cpu(), bytes_of(b).cpu()) for a, b in pairs)

    @untraced
    def _after_optimizer_step(self, optimizer: Any, *_: object) -> None:
        """torch calls this for every optimizer in the process, also for one inside a wrapper."""
        ours = {id(x) for each in self._registry.optimizers.values() for x in parameters_of(each)}
        if any(id(x) in ours for x in parameters_of(optimizer)):
            self.has_updated, self._samples = True, self._sample()

    def _sample(self) -> list[Tensor]:
        """Copies on the tensors' own devices, so that no GPU is waited for."""
        flat = (local_part(x).detach() for x in self._watched)
        rows = (x.view(-1) if x.is_contiguous() else x[(0,) * (x.ndim - 1)] for x in flat)
        return [x[:: len(x) // _ELEMENTS + 1].clone() for x in rows]
