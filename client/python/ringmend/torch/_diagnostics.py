"""Profiler events, TORCH_DIST_NAN_CHECK and warnings for the calls of a process group."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.profiler import record_function

from ringmend._core import Verb
from ringmend.torch._cuda import Tensors
from ringmend.torch._work import Work


def profiled(start: Callable[..., Work]) -> Callable[..., Work]:
    """Wraps ProcessGroup._start in an event such as "ringmend:send", which ends with the call."""

    def start_in_event(verb: Verb, *args: Any) -> Work:
        with record_function(f"ringmend:{verb.name.lower()}") as event:
            work = start(verb, *args)
            if work.calls:
                done: torch.futures.Future[None] = torch.futures.Future()
                event._call_end_callbacks_on_future(done)
                work.when_done(lambda _error: done.set_result(None))
            return work

    return start_in_event


def check_for_nan(verb: Verb, tensors: Tensors, is_root: bool) -> None:
    """Raises if this rank would send a NaN. A tensor that is only written may hold anything."""
    if verb is Verb.RECV or (verb is Verb.BROADCAST and not is_root):
        return
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.isnan().any():
            raise RuntimeError(
                f"NaN found in the input of {verb.name.lower()} (TORCH_DIST_NAN_CHECK=1)"
            )


def warn_of_partial_sum(members: int, world_size: int) -> None:
    warnings.warn(
        f"the job has lost ranks, so this sum is over {members} of them, while get_world_size() "
        f"is still {world_size}: for a mean, reduce with ReduceOp.AVG, or sum a count as well and "
        "divide by that",
        RuntimeWarning,
        stacklevel=2,
    )
