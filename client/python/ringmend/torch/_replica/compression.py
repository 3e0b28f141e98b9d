"""Averages tensors in a compressed format, and feeds the rounding errors into the next average."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

import ringmend
from ringmend._group import Compression


class _Residual(NamedTuple):
    """What this rank has rounded away from a sum, when the loss was multiplied by `scale`."""

    values: Tensor
    scale: float


class Average(NamedTuple):
    """An all-reduce in progress. It works on `flat`, a copy of `tensors` in host memory."""

    call: ringmend.Work
    parameters: Sequence[Tensor]
    tensors: Sequence[Tensor]
    flat: Tensor
    residual: Tensor | None
    unsent: dict[Tensor, Tensor]  # The earlier residuals that `flat` does not include.


class Compressor:
    """The format, and this rank's residual for each parameter.

    Residuals are kept by parameter, because buckets change. The sum of the members' residuals is
    what the averages so far lack, so a member that joins starts with none.
    """

    def __init__(
        self,
        compress: Compression | None,
        error_feedback: bool,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        if compress not in (None, *get_args(Compression)):
            formats = ", ".join(f'"{name}"' for name in get_args(Compression))
            raise ValueError(f"compress must be {formats} or None, not {compress!r}")
        self.format = compress
        self.feeds_back = error_feedback and compress is not None
        self.scaler = scaler
        self.residuals: Any = WeakIdKeyDictionary()

    def begin(self) -> "CompressedPass":
        return CompressedPass(self)

    def residuals_of(self, parameters: Sequence[Tensor]) -> list[Tensor | None]:
        """For a checkpoint of training without a GradScaler."""
        return [self.residuals[x].values if x in self.residuals else None for x in parameters]

    def load_residuals(self, parameters: Sequence[Tensor], stored: Sequence[Tensor | None]) -> None:
        self.forget_residuals()
        for parameter, values in zip(parameters, stored, strict=True):
            if values is not None and self.feeds_back:
                self.residuals[parameter] = _Residual(values.to("cpu", copy=True), 1.0)

    def forget_residuals(self) -> None:
        self.residuals.clear()


class CompressedPass:
    """The averages of one backward pass, loop over shares or fragment.

    Their residuals replace the compressor's only at `commit`. So a pass that is abandoned, and
    whose results nobody uses, leaves no trace in the next.
    """

    def __init__(self, compressor: Compressor) -> None:
        self._compressor = compressor
        scaler = compressor.scaler if compressor.feeds_back else None
        self._scale = 1.0 if scaler is None else scaler.get_scale()
        self._residuals: dict[Tensor, _Residual] = {}
        self._unfinished: set[int] = set()
        self._is_finite = True

    def start(
        self,
        group: ringmend.Group,
        parameters: Sequence[Tensor],
        tensors: Sequence[Tensor],
        timeout: float | None = None,
    ) -> Average:
        """Starts to average `tensors`, of which there is one for each of `parameters`."""
        compressor = self._compressor
        tensors = [_real_view(x) for x in tensors]
        dtype = torch.float64 if any(x.dtype == torch.float64 for x in tensors) else torch.float32
        flat = torch.empty(sum(x.numel() for x in tensors), dtype=dtype, device="cpu")
        unsent = {}
        for parameter, tensor, part in zip(parameters, tensors, _split(flat, tensors), strict=True):
            part.copy_(tensor)
            earlier = self._residuals.get(parameter) or compressor.residuals.get(parameter)
            if earlier is None or earlier.values.shape != part.shape or not earlier.scale:
                continue
            if part.any():
                part.add_(earlier.values, alpha=self._scale / earlier.scale)
            else:  # The result for an unused parameter may be thrown away.
                unsent[parameter] = earlier.values * (self._scale / earlier.scale)
        residual = torch.empty_like(flat) if compressor.feeds_back else None
        call = group.all_reduce(
            flat,
            "avg",
            compress=compressor.format,
            residual=residual,
            timeout=timeout,
            async_op=True,
        )
        self._unfinished.add(id(flat))
        return Average(call, parameters, tensors, flat, residual, unsent)

    def finish(self, average: Average, discard: bool = False) -> None:
        """Writes the result of a call that has succeeded, or zeros, into its tensors."""
        tensors = average.tensors
        if discard:
            average.flat.zero_()
        elif average.residual is not None:
            self._is_finite &= math.isfinite(average.flat.sum())
            parts = _split(average.residual, tensors)
            for parameter, part in zip(average.parameters, parts, strict=True):
                if parameter in average.unsent:
                    part.add_(average.unsent[parameter])
                self._residuals[parameter] = _Residual(part, self._scale)
        for tensor, part in zip(tensors, _split(average.flat, tensors), strict=True):
            tensor.copy_(part)
        self._unfinished.remove(id(average.flat))

    def commit(self) -> None:
        """Does nothing after a failed call or a non-finite result, whose step is dropped."""
        if self._is_finite and not self._unfinished:
            self._compressor.residuals.update(self._residuals)
        self._residuals = {}


def _real_view(tensor: Tensor) -> Tensor:
    if tensor.is_sparse:
        raise ValueError("a sparse gradient cannot be compressed")
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()


def _split(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split([x.numel() for x in like])
    return [part.view(x.shape) for part, x in zip(parts, like, strict=True)]
