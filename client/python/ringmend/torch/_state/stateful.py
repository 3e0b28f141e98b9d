"""Gives plain containers and random generators the `state_dict` interface."""

import random
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch

from ringmend.torch._state.tree import is_record


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> object: ...


class _Adapter:
    def __init__(self, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        self.state_dict = read
        self.load_state_dict = write


def as_stateful(value: Any) -> Any:
    """`value` itself if it has a state_dict, or else an adapter that reads and fills it."""
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return value
    if isinstance(value, dict | list):
        return _Adapter(lambda: value, lambda state: _fill(value, state))
    if is_record(value):
        return as_stateful(vars(value))
    if isinstance(value, torch.Generator | np.random.RandomState):
        return _Adapter(value.get_state, value.set_state)
    if isinstance(value, random.Random):
        return _Adapter(value.getstate, value.setstate)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _Adapter(lambda: bits.state, lambda state: setattr(bits, "state", state))
    remedy = "put plain values in a dict"
    if isinstance(value, torch.utils.data.DataLoader):
        remedy = "use a loader that has one, such as torchdata's StatefulDataLoader"
    raise TypeError(
        f"a replacement could not receive this {type(value).__name__}, which has no state_dict and "
        f"load_state_dict: {remedy}"
    )


def restore(part: Stateful, state: Any) -> None:
    part.load_state_dict(state)
    # StatefulDataLoader puts off restoring until it is used, and then draws from torch's global
    # generator. This makes it do so now, before that generator is restored.
    part.state_dict()


def _fill(own: Any, received: Any) -> Any:
    """Fills dicts and lists in place, because the program may hold other references to them."""
    if isinstance(own, dict) and isinstance(received, dict):
        items = {key: _fill(own.get(key), value) for key, value in received.items()}
        own.clear()
        own.update(items)
    elif isinstance(own, list) and isinstance(received, list):
        own[:] = received
    else:
        return received
    return own


def _torch_generators() -> dict[str, torch.Generator]:
    generators = {"torch": torch.default_generator}
    if torch.cuda.is_initialized():
        generators["cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
    return generators


def global_generators() -> dict[str, Stateful]:
    """Those that random functions draw from unless they are given another."""
    return {
        "python": _Adapter(random.getstate, random.setstate),
        "numpy": _Adapter(lambda: np.random.get_state(legacy=False), np.random.set_state),
        **{name: as_stateful(generator) for name, generator in _torch_generators().items()},
    }


def seed_global_generators(seed: int) -> None:
    # torch.manual_seed would record a traceback for each kind of device that is not in use.
    for generator in _torch_generators().values():
        generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
