"""Calls on CUDA tensors, ordered on streams as those of torch's own NCCL backend are."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _to_dlpack

import ringmend

Tensors = Sequence[Tensor]
# Makes a call on `out` and `x`, which are lists of arrays. It returns a Work or an Outcome.
Start = Callable[[Any, Any], Any]


class _OnStream:
    """A tensor that is ready on `stream`. torch's own export would hold up the default stream."""

    def __init__(self, tensor: Tensor, stream: torch.cuda.Stream) -> None:
        self._tensor = tensor
        self._stream = stream

    def __dlpack__(self, **_: object) -> object:
        return _to_dlpack(self._tensor)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._stream.cuda_stream


def _plain(tensor: Tensor) -> Tensor:
    waited: Tensor = tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor
    return waited.detach()


def _dense(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().resolve_neg().contiguous()


class _Dense:
    """A call's tensors as NCCL needs them. It writes `out`, or else `x` if `in_place`."""

    def __init__(self, out: Tensors, x: Tensors, in_place: bool) -> None:
        out, x = [_plain(t) for t in out], [_plain(t) for t in x]
        self.out, self.x = [_dense(t) for t in out], [_dense(t) for t in x]
        pairs = zip(x, self.x, strict=True) if in_place else zip(out, self.out, strict=True)
        self.copies = [(given, dense) for given, dense in pairs if dense is not given]

    def start(self, start: Start, stream: torch.cuda.Stream) -> Any:
        out, x = ([_OnStream(t, stream) for t in tensors] for tensors in (self.out, self.x))
        return start(out or None, x)

    def copy_back(self) -> None:
        for given, dense in self.copies:
            given.copy_(dense)


def run_now(start: Start, out: Tensors, x: Tensors, in_place: bool) -> None:
    """Orders a blocking call on the current stream."""
    dense = _Dense(out, x, in_place)
    dense.start(start, torch.cuda.current_stream((out or x)[0].device))
    dense.copy_back()


class CudaCall:
    """A ringmend.Work on a stream beside the current one, so that it overlaps with compute.

    Each call takes another stream from torch's pool. A call is launched after this has returned,
    and on a shared stream it would by then be behind the inputs of later calls.
    """

    def __init__(self, start: Start, out: Tensors, x: Tensors, in_place: bool) -> None:
        self.device = (out or x)[0].device
        self.stream = torch.cuda.Stream(self.device, priority=-1)
        self._dense = dense = _Dense(out, x, in_place)
        self._end: torch.cuda.Event | None = None
        self._ending = threading.Lock()
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        for tensor in (*dense.out, *dense.x, *(given for given, _ in dense.copies)):
            tensor.record_stream(self.stream)
        self._call: ringmend.Work = dense.start(start, self.stream)
        self._done_within = self._call._done_within

    def wait(self) -> ringmend.Outcome:
        """Waits for the launch, and makes the current stream wait for the rest."""
        outcome = self._call.wait()
        self._check()
        return outcome

    def _check(self) -> None:
        """For a call that has been launched, or has failed."""
        self._call._check()
        torch.cuda.current_stream(self.device).wait_event(self._ended())

    def done(self) -> bool:
        if not self._call.done():
            return False
        try:
            self._call._check()
        except ringmend.Error:
            return True
        return bool(self._ended().query())

    def _ended(self) -> Any:
        with self._ending:
            if self._end is None:
                with torch.cuda.stream(self.stream):
                    self._dense.copy_back()
                self._end = self.stream.record_event()
                del self._dense
            return self._end


def devices_of(calls: Sequence[object]) -> list[Any]:
    """A future that knows these makes the streams of its users wait for it."""
    return list({call.device for call in calls if isinstance(call, CudaCall)})


def aside(calls: Sequence[object]) -> contextlib.AbstractContextManager[object]:
    """While a future is completed, the current stream must not be the one that computes."""
    streams = [call.stream for call in calls if isinstance(call, CudaCall)]
    return torch.cuda.stream(streams[-1]) if streams else contextlib.nullcontext()
