"""Profiler events, TORCH_DIST_NAN_CHECK and warnings for the calls of a process group."""

import warnings
from collections.abc import Callable
from typing import Any

from ringmend._core import Verb
from ringmend.torch._backend.cuda import Tensors
from ringmend.torch._backend.work import Work
from ringmend.torch._compat.autograd import ProfilerEvent


def profiled(start: Callable[..., Work]) -> Callable[..., Work]:
    """Wraps Collectives._start in an event such as "ringmend:all_reduce".

    For an asynchronous call it covers only the start. Ending it from another thread could crash the
    profiler, which may have stopped by then.
    """

    def start_in_event(verb: Verb, out: Tensors, x: Tensors, *args: Any) -> Work:
        with ProfilerEvent(f"ringmend:{verb.name.lower()}", list(x)):
            return start(verb, out, x, *args)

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
