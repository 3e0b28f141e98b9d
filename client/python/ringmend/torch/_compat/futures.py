"""Where torch's futures offer no hook."""

import dis
import types
from collections.abc import Callable
from typing import Any

import torch

from ringmend.torch._compat.version import TORCH_VERSION, torch_has_changed

# Before 2.16, set_exception stores the exception as the value, and DDP crashes reading that.
FUTURES_HOLD_ERRORS = TORCH_VERSION >= (2, 16)


def intercept_collect_all(replace: Callable[[list[Any], Any], Any]) -> None:
    """Has `collect_all` and `wait_all` use `replace(futures, collected)` in place of `collected`.

    Both get their future from one private function, and wait for it in C++, where Ctrl-C is
    ignored. They call no method of the given futures before that wait, so a subclass cannot help.
    """
    for public in (torch.futures.collect_all, torch.futures.wait_all):
        if "_collect_all" not in public.__code__.co_names:
            raise torch_has_changed(f"a call of _collect_all in torch.futures.{public.__name__}")
    original = torch._C._collect_all
    torch._C._collect_all = lambda futures: replace(futures, original(futures))


def ignores_its_future(callback: Callable[..., object]) -> bool:
    """Whether the bytecode of `callback` never mentions its first parameter.

    torch's hooks that fuse an optimizer into DDP chain such a callback, and `then` runs a callback
    also on a future that has failed. Nothing else tells it from one that handles the failure.
    """
    if not isinstance(callback, types.FunctionType) or callback.__code__.co_argcount == 0:
        return False
    name = callback.__code__.co_varnames[0]
    operands = (instruction.argval for instruction in dis.get_instructions(callback))
    return not any(name in (x if isinstance(x, tuple) else [x]) for x in operands)
