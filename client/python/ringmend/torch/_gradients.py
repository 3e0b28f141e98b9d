"""Averages gradients while the backward pass is still making them."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

import ringmend
from ringmend.torch._tensors import broadcast_from_any

_BUCKET_BYTES = 4 << 20


class Averager:
    """Hooks into every backward pass that reaches one of `parameters()`.

    It keeps no layout from one pass to the next, so the parameters may change at any time.
    """

    def __init__(self, group: ringmend.Group, parameters: Callable[[], Iterable[Tensor]]) -> None:
        self._group = group
        self._list_parameters = parameters
        self._hooked: dict[int, Tensor] = {}  # By id.
        self._new: list[Tensor] = []  # Their initial values may still differ between ranks.
        self._running: _Reduction | None = None
        self._abandoned: _Reduction | None = None  # That of a backward pass that raised.
        self._averaged_in_this_step = False
        self._refresh()

    def before_optimizer_step(self) -> None:
        """Averages gradients that no hook saw: those of new parameters, or assigned ones."""
        if self._running is not None:  # The optimizer is stepped from inside backward.
            return
        self._fail_abandoned()
        self._refresh()
        if self._new or not self._averaged_in_this_step:
            self._begin(lambda parameter: parameter.requires_grad and parameter.grad is not None)
            self._finish()

    def end_step(self) -> None:
        """Makes the calls that are left of a step."""
        self._fail_abandoned()
        self._refresh()
        self._broadcast_new()
        self._averaged_in_this_step = False

    def mark_identical(self) -> None:
        """Notes that all parameters have the same values on every rank."""
        self._refresh()
        self._new = []

    def _refresh(self) -> list[Tensor]:
        """Hooks the parameters that are new since the last call, and returns all."""
        parameters = list(self._list_parameters())
        for parameter in parameters:
            if id(parameter) in self._hooked:
                continue
            self._new.append(parameter)
            if parameter.is_floating_point() or parameter.is_complex():
                # torch refuses to hook a frozen parameter, but keeps the hook of one that is.
                trained = parameter.requires_grad
                parameter.requires_grad_(True).register_post_accumulate_grad_hook(self._on_gradient)
                parameter.requires_grad_(trained)
        self._hooked = {id(parameter): parameter for parameter in parameters}
        return parameters

    def _broadcast_new(self) -> None:
        if self._new:
            # Writing to `data` leaves valid the graphs that have saved these parameters.
            broadcast_from_any(self._group, [parameter.data for parameter in self._new])
            self._new = []

    def _on_gradient(self, parameter: Tensor) -> None:
        if self._running is None:
            self._begin(lambda parameter: parameter.requires_grad)
            self._finish_after_backward()
        assert self._running is not None
        self._running.mark_ready(parameter)

    def _begin(self, is_trained: Callable[[Tensor], bool]) -> None:
        """Starts a reduction of the parameters that are trained on any rank."""
        self._fail_abandoned()
        parameters = self._refresh()
        trained = bytearray(map(is_trained, parameters))
        self._group.all_reduce(trained, "max")
        chosen = [parameter for parameter, flag in zip(parameters, trained, strict=True) if flag]
        self._running = _Reduction(self._group, chosen)
        self._averaged_in_this_step = True

    def _finish_after_backward(self) -> None:
        def finish() -> None:
            on_drop.detach()
            self._finish()

        # When a pass raises, the engine drops its callbacks unrun before backward() returns. That
        # is the only sign of it that torch gives.
        on_drop = weakref.finalize(finish, self._abandon)
        engine: Any = torch.autograd.Variable._execution_engine
        engine.queue_callback(finish)

    def _finish(self) -> None:
        reduction, self._running = self._running, None
        assert reduction is not None
        failed_rank = reduction.finish(failed=False)
        if failed_rank is not None:
            raise ringmend.Error(
                f"backward() raised on rank {failed_rank}, so no rank has this step's gradients"
            )
        self._broadcast_new()

    def _abandon(self) -> None:
        """Waits for the buckets in flight, so that nothing writes to a gradient later."""
        self._abandoned, self._running = self._running, None
        assert self._abandoned is not None
        with contextlib.suppress(ringmend.Error):  # backward() is already raising an error.
            self._abandoned.wait()

    def _fail_abandoned(self) -> None:
        """Makes backward() raise on the other ranks too, now that this one has gone on.

        It is not done at once, because the others can finish their step if this rank exits instead.
        """
        abandoned, self._abandoned = self._abandoned, None
        if abandoned is not None:
            abandoned.finish(failed=True)


class _Reduction:
    """The all-reduces of one backward pass: one for each bucket, started in a fixed order."""

    def __init__(self, group: ringmend.Group, parameters: Sequence[Tensor]) -> None:
        self._group = group
        self._buckets: list[list[Tensor]] = []
        self._bucket_of: dict[int, int] = {}  # By the id of a parameter.
        filled = _BUCKET_BYTES
        for parameter in reversed(parameters):
            if filled >= _BUCKET_BYTES:
                self._buckets.append([])
                filled = 0
            filled += parameter.nbytes
            self._buckets[-1].append(parameter)
            self._bucket_of[id(parameter)] = len(self._buckets) - 1
        self._not_ready = [set(map(id, bucket)) for bucket in self._buckets]
        self._started = 0
        self._pending: list[ringmend.Work] = []

    def mark_ready(self, parameter: Tensor) -> None:
        bucket = self._bucket_of.get(id(parameter))
        if bucket is None:  # It is no longer part of the model.
            return
        if bucket < self._started:
            raise RuntimeError(
                "a gradient changed while it was being averaged; if activation checkpoints share "
                "a parameter, make them with use_reentrant=False"
            )
        self._not_ready[bucket].discard(id(parameter))
        while self._started < len(self._buckets) and not self._not_ready[self._started]:
            self._start_next(_gradient_of)

    def finish(self, failed: bool) -> int | None:
        """Reduces the remaining buckets. Returns a rank whose pass has `failed`, if any has."""
        failed_rank = torch.tensor([self._group.rank if failed else -1], device="cpu")
        try:
            while self._started < len(self._buckets):
                self._start_next(torch.zeros_like if failed else _gradient_of)
            self._pending.append(self._group.all_reduce(failed_rank, "max", async_op=True))
        finally:
            self.wait()
        return int(failed_rank) if failed_rank >= 0 else None

    def wait(self) -> None:
        """Waits for every pending call, even after one has failed, and raises the first error."""
        errors = []
        while self._pending:
            try:
                self._pending.pop(0).wait()
            except BaseException as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _start_next(self, tensor_for: Callable[[Tensor], Tensor]) -> None:
        tensors = [tensor_for(parameter) for parameter in self._buckets[self._started]]
        self._pending.append(self._group.all_reduce(tensors, "avg", async_op=True))
        self._started += 1


def _gradient_of(parameter: Tensor) -> Tensor:
    if parameter.grad is None:  # Another rank may have used it.
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad.detach()
