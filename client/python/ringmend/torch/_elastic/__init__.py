"""`elastic`: runs a training function again, in the same process, whenever the ranks change.

| File | Job |
|---|---|
| `_driver` | Enters and leaves the function. One entry is an *attempt* |
| `_rounds` | The call in which all workers report their status, and the decision that follows |
| `_groups`, `_world` | An attempt's abort subgroups, and torch.distributed on top of them |
| `_job`, `_sampler` | What the function sees |
| `_checkpointer` | What happens before the first step, and between steps |
| `_recovery` | The line that reports a recovery |
| `_state`, `_skeleton`, `_generators` | The program's objects as named tensors, and back |
| `_chunks`, `_parts` | Which rank copies which piece of a tensor, and the buffer that holds them |
| `_memory`, `_disk` | Recovery points in the workers' memory, and in a directory |
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

import ringmend
from ringmend.torch._elastic.job import ElasticJob

__all__ = ["ElasticJob", "elastic"]

P = ParamSpec("P")
T = TypeVar("T")


@overload
def elastic(
    function: Callable[Concatenate[ElasticJob, P], T],
    *,
    sizes: Iterable[int] | None = None,
    patience: float = 600,
    group: ringmend.Group | None = None,
) -> Callable[P, T | None]: ...
@overload
def elastic(
    *,
    sizes: Iterable[int] | None = None,
    patience: float = 600,
    group: ringmend.Group | None = None,
) -> Callable[[Callable[Concatenate[ElasticJob, P], T]], Callable[P, T | None]]: ...
def elastic(
    function: Callable[..., Any] | None = None,
    *,
    sizes: Iterable[int] | None = None,
    patience: float = 600,
    group: ringmend.Group | None = None,
) -> Callable[..., Any]:
    """Makes `function(job, ...)` outlive lost workers, and take on new ones.

        @ringmend.torch.elastic
        def train(job):  # torch.distributed is ready, with ranks 0..n-1.
            ...
            for step in job.steps(1000, model=model, optimizer=optimizer):
                ...

        train()

    `sizes` are the world sizes at which the function can run. Other workers wait as spares, and on
    those the call returns None. With too few workers for any size, the job waits `patience`
    seconds for more. Without `group`, the call joins the job, and leaves it at the end. A call
    that raises always leaves it.
    """
    allowed = None if sizes is None else sorted(map(operator.index, sizes))
    if allowed is not None and (not allowed or allowed[0] < 1):
        raise ValueError(f"sizes must be one or more positive numbers, not {allowed}")
    if not patience >= 0:
        raise ValueError(f"patience must be zero or more seconds, not {patience}")
    if function is None:
        return functools.partial(elastic, sizes=allowed, patience=patience, group=group)
    if not callable(function):
        raise TypeError(f"elastic takes a function, not {type(function).__name__}")

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        # Imported late, because it loads torch.distributed.checkpoint, which takes a second.
        from ringmend.torch._elastic.driver import run_elastic

        return run_elastic(lambda job: function(job, *args, **kwargs), allowed, patience, group)

    return run


elastic.__module__ = "ringmend.torch"
