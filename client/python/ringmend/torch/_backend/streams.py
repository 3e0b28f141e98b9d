"""The CUDA streams on which asynchronous calls run.

They come from the driver. torch.cuda.Stream hands out the streams of a small pool in turn, so a
call could share its stream with one of FSDP's, and wait behind that stream's copies.
"""

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Iterator
from ctypes import byref, c_int, c_void_p

import torch

import ringmend

# A call that another thread launches later would be behind the inputs of the next on its stream.
_STREAMS_PER_DEVICE = 8
_NON_BLOCKING = 1
_HIGH_PRIORITY = -1


def create_streams(device_index: int, count: int) -> list[int]:
    """Handles of new streams in the device's primary context. They are never destroyed."""
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if code := getattr(driver, name)(*arguments):
            raise ringmend.Error(f"{name} failed with CUDA error {code}")

    device, context = c_int(), c_void_p()
    streams = [c_void_p() for _ in range(count)]
    call("cuDeviceGet", byref(device), device_index)
    call("cuDevicePrimaryCtxRetain", byref(context), device)
    call("cuCtxPushCurrent_v2", context)
    try:
        for stream in streams:
            call("cuStreamCreateWithPriority", byref(stream), _NON_BLOCKING, _HIGH_PRIORITY)
    finally:
        call("cuCtxPopCurrent_v2", byref(context))
    return [stream.value or 0 for stream in streams]


@functools.cache
def _streams_of(device: torch.device) -> Iterator[torch.cuda.Stream]:
    handles = create_streams(device.index, _STREAMS_PER_DEVICE)
    return itertools.cycle([torch.cuda.ExternalStream(handle, device) for handle in handles])


def next_stream(device: torch.device) -> torch.cuda.Stream:
    return next(_streams_of(device))


@contextlib.contextmanager
def on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """torch.cuda.stream alone would make a context on the thread's device, which may be GPU 0."""
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield
