"""The objects that a program can register as state. Each is restored in place."""

import argparse
import collections
import dataclasses
import types
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import ringmend
from ringmend.torch._state.generators import is_generator

CONTAINERS = (dict, list, set, collections.deque, bytearray, Tensor, np.ndarray)
_RECORDS = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)


def is_stateful(value: object) -> bool:
    # A dict that shows its keys as attributes may invent any attribute, or raise KeyError.
    owner = type(value) if isinstance(value, dict) else value
    has_methods = hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")
    return has_methods and not isinstance(value, type)


def is_optimizer(value: object) -> bool:
    """Also true of a wrapper that does not derive from torch's Optimizer."""
    return is_stateful(value) and hasattr(value, "param_groups")


def is_record(value: object) -> bool:
    """Whether `value` is an object that only holds its attributes."""
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_dataclass or isinstance(value, _RECORDS)


def fields_of(record: Any) -> dict[str, Any]:
    if hasattr(record, "__dict__"):
        return dict(vars(record))
    names = [field.name for field in dataclasses.fields(record)]  # It has slots.
    return {name: getattr(record, name) for name in names if hasattr(record, name)}


def check_restorable(name: str, value: object) -> None:
    """Refuses a value that could only be replaced, which the program's variables would not see."""
    if isinstance(value, tuple) and value:
        for position, item in enumerate(value):
            check_restorable(f"{name}[{position}]", item)
    elif not (
        is_stateful(value)
        or isinstance(value, CONTAINERS)
        or is_record(value)
        or is_generator(value)
    ):
        remedy = "put plain values in a dict"
        if isinstance(value, torch.utils.data.DataLoader):
            remedy = "use a loader that has them, such as torchdata's StatefulDataLoader"
        raise TypeError(
            f"{name} is a {type(value).__name__}, which cannot be restored in place and has no "
            f"state_dict and load_state_dict: {remedy}"
        )


def check_in_place(name: str, own: Any, restored: Any) -> None:
    """For the result of decoding a registered object. A tensor may have grown or shrunk."""
    if restored is own:
        return
    if isinstance(own, tuple) and isinstance(restored, tuple) and len(own) == len(restored):
        for position, pair in enumerate(zip(own, restored, strict=True)):
            check_in_place(f"{name}[{position}]", *pair)
        return
    is_plain = type(own) is type(restored) is Tensor and not own.requires_grad
    if not is_plain or own.dtype != restored.dtype:
        raise ringmend.MismatchError(
            f"{name} is {_describe(own)} here, but {_describe(restored)} in the job's state"
        )
    own.data = restored.to(own.device)


def _describe(value: object) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return f"a {type(value).__name__}"


def load_state(owner: Any, state: Any) -> None:
    owner.load_state_dict(state)
    # StatefulDataLoader puts off restoring until it is used, and then draws from torch's global
    # generator. This makes it do so now, before that generator is restored.
    if not isinstance(owner, nn.Module):
        owner.state_dict()
