"""torch's Work and Future over Ringmend's calls."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

import ringmend
from ringmend.torch._completer import Completer
from ringmend.torch._cuda import CudaCall

_SIGNAL_CHECK_SECONDS = 0.1

Call = ringmend.Work | CudaCall
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def untraced(function: F) -> F:
    """For a function that torch calls. Under torch.compile, Dynamo would trace it and fail."""
    return cast(F, torch.compiler.disable(function))


class Work(dist.Work):
    """Any number of pending calls, and the tensors that they write."""

    def __init__(
        self,
        calls: Sequence[Call] = (),
        outputs: Sequence[torch.Tensor] = (),
        completer: Completer | None = None,
    ) -> None:
        super().__init__()
        self.calls = calls
        self.outputs = outputs
        self._completer = completer
        self._future: _Future | None = None

    @untraced
    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:  # torch passes zero for no limit.
            self._wait_within(timeout.total_seconds())
        for call in self.calls:
            call.wait()
        return True

    def _wait_within(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for call in self.calls:
            while not call._done_within(min(deadline - time.monotonic(), _SIGNAL_CHECK_SECONDS)):
                if time.monotonic() >= deadline:
                    raise ringmend.TimeoutError(f"the call is still pending after {seconds:g}s")

    def is_completed(self) -> bool:
        return all(call.done() for call in self.calls)

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return _error_of([call for call in self.calls if call.done()])

    def result(self) -> list[torch.Tensor]:
        return list(self.outputs)

    @untraced
    def get_future(self) -> "_Future":
        if self._future is None:
            self._future = _Future(self.calls, self._completer)
            self._complete_later(self._future)
        return self._future

    def _complete_later(self, future: "_Future") -> None:
        calls, outputs = self.calls, self.result()
        raised_by_backward = bool(calls) and in_backward()
        if raised_by_backward:
            _raise_from_backward(calls)

        streams = [call.stream for call in calls if isinstance(call, CudaCall)]

        def complete() -> None:
            # Completing a future makes the current stream wait, so that must not be the main one.
            with torch.cuda.stream(streams[-1]) if streams else contextlib.nullcontext():
                error = _error_of(calls)
                # DDP reads an exception in a future as if it were tensors, and crashes.
                if error is None or raised_by_backward:
                    future.set_result(outputs)
                else:
                    future.set_exception(error)

        if self._completer is not None:
            self._completer.submit(complete)
        elif self.is_completed():
            complete()
        else:
            own = Completer()
            own.submit(complete)
            own.stop(wait=False)


class Transfer(Work):
    """A send or a receive. It may stay pending while later calls finish, so it has no Completer."""

    def __init__(self, call: Call, tensors: Sequence[torch.Tensor], ranks: Sequence[int]) -> None:
        super().__init__([call], tensors)
        self._ranks = ranks

    def source_rank(self) -> int:
        return self._ranks.index(self.calls[0].wait().members[0])

    _source_rank = source_rank


class _Future(torch.futures.Future[Any]):
    def __init__(self, calls: Sequence[Call], completer: Completer | None) -> None:
        super().__init__(devices=devices_of(calls))
        self._calls = calls
        self._completer = completer

    @untraced
    def then(self, callback: Callable[[Any], T]) -> torch.futures.Future[T]:
        self._expect_callback()
        return super().then(callback)

    @untraced
    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        self._expect_callback()
        super().add_done_callback(callback)

    def _expect_callback(self) -> None:
        if self._completer is not None and in_backward():
            self._completer.block_later_calls()

    @untraced
    def wait(self) -> Any:
        for call in self._calls:  # Unlike torch's wait, this one notices Ctrl-C.
            call.wait()
        return super().wait()


def devices_of(calls: Sequence[Call]) -> list[Any]:
    """A future that is given these devices makes the streams of its users wait for it."""
    return list({call.device for call in calls if isinstance(call, CudaCall)})


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _error_of(calls: Sequence[Call]) -> Exception | None:
    """Waits for all of `calls`, and returns the first error."""
    first = None
    for call in calls:
        call._done_within(math.inf)
        try:
            call._check()
        except Exception as error:
            first = first or error
    return first


def _raise_from_backward(calls: Sequence[Call]) -> None:
    """Makes the running backward pass wait for `calls` at its end, and raise their error.

    DDP queues its own final callback with the engine after the last bucket has started. Our wait is
    queued before it, so Ctrl-C can still end the wait. The error is raised by a second callback,
    after DDP's, so that DDP is left ready for another iteration.
    """
    engine: Any = torch.autograd.Variable._execution_engine

    @untraced
    def wait() -> None:
        try:
            for call in calls:
                call.wait()
        except BaseException as caught:
            error = caught

            def fail() -> None:
                raise error

            engine.queue_callback(fail)

    engine.queue_callback(wait)
