"""`elastic` for a function that leaves its job to a framework."""

import functools
from collections.abc import Callable
from typing import Any

from ringmend.torch import _elastic
from ringmend.torch._elastic import ElasticJob

_jobs: list[ElasticJob] = []  # That of the function which is running, if one is.


def elastic(
    function: Callable[..., Any] | None = None,
    *,
    prepare: Callable[[], None] = lambda: None,
    **options: Any,
) -> Callable[..., Any]:
    """Like `ringmend.torch.elastic`, with the same options, but the function gets no `job`.

    `prepare` runs before each entry into it.
    """
    if function is None:
        return functools.partial(elastic, prepare=prepare, **options)

    def enter(job: ElasticJob, *args: Any, **kwargs: Any) -> Any:
        prepare()
        _jobs.append(job)
        try:
            return function(*args, **kwargs)
        finally:
            _jobs.clear()

    return functools.update_wrapper(_elastic.elastic(enter, **options), function)


def current_job(user: str) -> ElasticJob:
    if not _jobs:
        raise RuntimeError(f"{user} must be used inside a function that has its module's @elastic")
    return _jobs[-1]
