"""Averages gradients while the backward pass is still making them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import ringmend

_BUCKET_BYTES = 4 << 20


class Averager:
    """The buckets depend only on the parameters, so a replacement makes the same ones."""

    def __init__(self, group: ringmend.Group, parameters: Sequence[Tensor]) -> None:
        self._group = group
        self._buckets: list[list[Tensor]] = []
        filled = _BUCKET_BYTES
        for parameter in reversed(parameters):
            if filled >= _BUCKET_BYTES:
                self._buckets.append([])
                filled = 0
            filled += parameter.nbytes
            self._buckets[-1].append(parameter)
            hook = functools.partial(self._on_gradient, len(self._buckets) - 1)
            parameter.register_post_accumulate_grad_hook(hook)
        self._not_ready: list[set[int]] = []  # Ids of parameters by bucket, during backward.
        self._calls: list[ringmend.Work] = []

    def reset(self) -> None:
        """Forgets a backward pass that raised before its end."""
        self._not_ready = []
        self._calls = []

    def _on_gradient(self, bucket: int, parameter: Tensor) -> None:
        if not self._not_ready:
            self._not_ready = [set(map(id, parameters)) for parameters in self._buckets]
            engine: Any = torch.autograd.Variable._execution_engine
            engine.queue_callback(self._finish)
        if bucket < len(self._calls):
            raise RuntimeError(
                "a gradient changed while it was being averaged; if activation checkpoints share "
                "a parameter, make them with use_reentrant=False"
            )
        self._not_ready[bucket].discard(id(parameter))
        while len(self._calls) < len(self._buckets) and not self._not_ready[len(self._calls)]:
            self._start_next()

    def _start_next(self) -> None:
        gradients = []
        for parameter in self._buckets[len(self._calls)]:
            if parameter.grad is None:  # Another rank may have used it.
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad.detach())
        self._calls.append(self._group.all_reduce(gradients, "avg", async_op=True))

    def _finish(self) -> None:
        try:
            while len(self._calls) < len(self._buckets):
                self._start_next()
            for call in self._calls:
                call.wait()
        finally:
            self.reset()
