"""Tells which step the state belongs to, when the program has left its loop by `break`.

The function's return is the first sure sign of that, and the program may have changed its model by
then, as by loading its best weights. A few elements of some tensors show whether it has.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from ringmend.torch._backend.future import untraced
from ringmend.torch._compat.tensors import local_part
from ringmend.torch._state import generators
from ringmend.torch._state.modules import is_dense
from ringmend.torch._state.optimizers import parameters_of
from ringmend.torch._state.packing import bytes_of
from ringmend.torch._state.registry import Registry

_MOST_TENSORS, _ELEMENTS = 8, 16


class UpdateWatcher:
    def __init__(self, registry: Registry) -> None:
        self.has_updated = False  # Whether the current step has.
        self._registry = registry
        self._watched = _spread(registry.tensors_of_trained_modules())
        self._samples = self._take_samples()
        self._others: str | None = None  # The other objects at the start of the step.
        self._generators: list[tuple[Any, Any]] = []
        self._hook = register_optimizer_step_post_hook(self._after_optimizer_step)

    def close(self) -> None:
        self._hook.remove()

    def begin_step(self, has_snapshot: bool) -> None:
        """Without a snapshot of this step, a `break` before its update needs to know more."""
        self.has_updated, self._samples = False, self._take_samples()
        self._others = None if has_snapshot else self._registry.describe_others()
        self._generators = [] if has_snapshot else _generator_states()

    def leave_loop(self) -> None:
        """Without an optimizer, any change to the tensors counts as the step's update."""
        if not self._registry.optimizers and self._have_tensors_changed():
            self._note_update()
        if self.has_updated:
            self._generators = _generator_states()

    def has_changed(self) -> bool:
        """Since the update, or since the start of the step if that has made none."""
        return self._have_tensors_changed() or (
            self._others is not None and self._others != self._registry.describe_others()
        )

    @contextlib.contextmanager
    def earlier_generators(self) -> Iterator[None]:
        """Sets the global generators back to the `break`, or to the start of an unfinished step."""
        now = _generator_states()
        try:
            for generator, state in self._generators:
                generators.set_state(generator, state)
            yield
        finally:
            for generator, state in now:
                generators.set_state(generator, state)

    @untraced
    def _after_optimizer_step(self, optimizer: Any, *_: object) -> None:
        """torch calls this for every optimizer in the process, also for one inside a wrapper."""
        if not set(map(id, self._optimized())).isdisjoint(map(id, parameters_of(optimizer))):
            self._note_update()

    def _note_update(self) -> None:
        self.has_updated, self._samples = True, self._take_samples()
        self._others, self._generators = None, []

    def _optimized(self) -> list[Tensor]:
        return [x for each in self._registry.optimizers.values() for x in parameters_of(each)]

    def _take_samples(self) -> list[tuple[Tensor, Tensor]]:
        trained = _spread([x for x in self._optimized() if x.requires_grad])
        return [(x, _sample(x)) for x in (*trained, *self._watched) if is_dense(x)]

    def _have_tensors_changed(self) -> bool:
        pairs = ((_sample(tensor), before) for tensor, before in self._samples)
        return not all(torch.equal(bytes_of(a).cpu(), bytes_of(b).cpu()) for a, b in pairs)


def _spread(tensors: list[Tensor]) -> list[Tensor]:
    return tensors[:: len(tensors) // _MOST_TENSORS + 1]


def _sample(tensor: Tensor) -> Tensor:
    """A copy on the tensor's own device, so that no GPU is waited for."""
    local = local_part(tensor).detach()
    row = local.view(-1) if local.is_contiguous() else local[(0,) * (local.ndim - 1)]
    return row[:: len(row) // _ELEMENTS + 1].clone()


def _generator_states() -> list[tuple[Any, Any]]:
    return [(x, generators.get_state(x)) for x in generators.global_generators().values()]
