"""What a script counts beside its loader: `enumerate` is set right, and other counts are found.

Scripts decide by such counts when to update, log and stop. Python has no way to set that of
`enumerate`, so this writes to the object, and checks that it has found the right field.
"""

import ctypes
import dis
import gc
import inspect
import itertools
from types import FrameType
from typing import Any

_MOST_WRAPPERS = 4
_WRAPPERS = (enumerate, zip, map, tuple, itertools.islice, itertools.cycle, itertools.chain)
_RANGE = type(iter(range(0)))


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


def hidden_count(iterator: object, caller: FrameType | None) -> str | None:
    """What keeps a count of its own as `caller` takes a batch, which no recovery could restore."""
    found = {
        type(each).__name__ if type(each) is not zip else "range"
        for each in gc.get_objects()
        if (type(each) in (itertools.cycle, itertools.islice) or _is_zip_with_range(each))
        and _is_waiting(each, iterator, 0)
    }
    while caller is not None:
        if "CALL" in dis.opname[caller.f_code.co_code[caller.f_lasti]]:
            found.add("next")
        is_generator = caller.f_code.co_flags & inspect.CO_GENERATOR
        caller = caller.f_back if is_generator else None
    return min(found, default=None)


def _is_zip_with_range(value: object) -> bool:
    if type(value) is not zip:
        return False
    tuples = (x for x in gc.get_referents(value) if type(x) is tuple)
    return any(type(x) in (_RANGE, itertools.count) for each in tuples for x in each)


def _is_waiting(source: Any, iterator: object, depth: int) -> bool:
    if source is iterator:
        return True
    if inspect.isgenerator(source):
        return source.gi_running and _is_on_stack(source.gi_frame)
    is_wrapper = type(source) in _WRAPPERS and depth < _MOST_WRAPPERS
    return is_wrapper and any(_is_waiting(x, iterator, depth + 1) for x in gc.get_referents(source))


def _is_on_stack(frame: Any) -> bool:
    caller = inspect.currentframe()
    while caller is not None and caller is not frame:
        caller = caller.f_back
    return caller is not None
