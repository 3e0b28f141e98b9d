"""Makes `enumerate(loader)` go on counting where a resumed pass goes on.

Scripts decide by that count when to update, log and stop. Python has no way to set it, so this
writes to the object, and checks before and after that it has found the right field.
"""

import ctypes
import gc
import inspect
from typing import Any

_MOST_WRAPPERS = 3


def advance_counters(iterator: object, count: int) -> None:
    """Adds `count` to each `enumerate` that is now waiting for `iterator`, as through tqdm."""
    counters: list[Any] = [x for x in gc.get_objects() if type(x) is enumerate]
    for each in counters:
        source, before = each.__reduce__()[1]
        if _is_waiting(source, iterator, 0):
            field = ctypes.c_ssize_t.from_address(id(each) + object.__basicsize__)
            if field.value == before:
                field.value += count
            if each.__reduce__()[1][1] != before + count:
                raise RuntimeError(
                    "this version of Python hides the count of enumerate: write "
                    "enumerate(loader, loader.first_batch)"
                )


def _is_waiting(source: Any, iterator: object, depth: int) -> bool:
    if source is iterator:
        return True
    if inspect.isgenerator(source):
        return source.gi_running and _is_on_stack(source.gi_frame)
    is_wrapper = type(source) in (zip, map, tuple) and depth < _MOST_WRAPPERS
    return is_wrapper and any(_is_waiting(x, iterator, depth + 1) for x in gc.get_referents(source))


def _is_on_stack(frame: Any) -> bool:
    caller = inspect.currentframe()
    while caller is not None and caller is not frame:
        caller = caller.f_back
    return caller is not None
