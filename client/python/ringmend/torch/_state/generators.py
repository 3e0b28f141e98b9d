"""Reads and sets the state of the random generators of torch, NumPy and Python."""

import base64
import contextlib
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

# The modules `random` and `np.random` stand for their global generators.
_NUMPY = (np.random.RandomState, np.random.Generator, np.random.BitGenerator)
HOST_GENERATORS = {"python": random, "numpy": np.random, "torch": torch.default_generator}


def is_generator(value: object) -> bool:
    if isinstance(value, random.SystemRandom):  # It has no state.
        return False
    kinds = (torch.Generator, random.Random, *_NUMPY)
    return value is random or value is np.random or isinstance(value, kinds)


def global_generators() -> dict[str, Any]:
    """Those that random functions draw from unless they are given another."""
    generators = dict(HOST_GENERATORS)
    if torch.cuda.is_initialized():
        generators["cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
    return generators


def seed_global_generators(seed: int) -> None:
    # torch.manual_seed would record a traceback for each kind of device that is not in use.
    for generator in global_generators().values():
        if isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return getattr(generator, "bit_generator", generator).state


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator | np.random.RandomState):
        generator.set_state(state)
    elif generator is random or isinstance(generator, random.Random):
        generator.setstate(state)
    elif generator is np.random:
        if type(np.random.get_bit_generator()).__name__ != state["bit_generator"]:
            np.random.set_bit_generator(_new_bit_generator(state))
        np.random.set_state(state)
    else:
        getattr(generator, "bit_generator", generator).state = state


def states_of(generators: Iterable[Any]) -> list[tuple[Any, Any]]:
    """Each generator with its state, for `set_states`."""
    return [(generator, get_state(generator)) for generator in generators]


def set_states(states: Iterable[tuple[Any, Any]]) -> None:
    for generator, state in states:
        set_state(generator, state)


@contextlib.contextmanager
def preserved(generators: Iterable[Any]) -> Iterator[None]:
    """After the block, they have the states that they had before it."""
    states = states_of(generators)
    try:
        yield
    finally:
        set_states(states)


def to_json(generator: Any) -> list[Any]:
    """The kind of the generator, and its state."""
    return [_kind_of(generator), state_to_json(get_state(generator))]


def state_to_json(state: Any) -> Any:
    """For a result of `get_state`."""
    if isinstance(state, torch.Tensor):
        return {"torch": _text_of(state.numpy())}
    if isinstance(state, tuple):
        version, words, gauss = state
        return {"python": [version, _text_of(np.array(words, "<u4")), gauss]}
    if isinstance(state, np.ndarray):
        return {"array": _text_of(state), "dtype": state.dtype.str}
    if isinstance(state, dict):
        return {name: state_to_json(value) for name, value in state.items()}
    return state


def restore(own: object, stored: list[Any]) -> Any:
    """Gives `own` the state from `to_json`. If `own` is of another kind, it makes a generator."""
    kind, state = stored[0], _state_from_json(stored[1])
    if not _can_take(own, kind, state):
        if isinstance(state, torch.Tensor):
            own = torch.Generator(kind)
        elif isinstance(state, tuple):
            own = random.Random()
        else:
            bits = _new_bit_generator(state)
            wrappers = {"RandomState": np.random.RandomState, "Generator": np.random.Generator}
            own = wrappers[kind](bits) if kind in wrappers else bits
    set_state(own, state)
    return own


def _kind_of(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return generator.device.type
    return next((kind.__name__ for kind in _NUMPY if isinstance(generator, kind)), "")


def _can_take(own: object, kind: str, state: Any) -> bool:
    if own is np.random:  # Its bit generator can be replaced, unlike that of an object.
        return isinstance(state, dict)
    if not is_generator(own) or kind not in ("", _kind_of(own)):  # Format 1 stores no kind.
        return False
    current = get_state(own)
    return type(current) is type(state) and (
        not isinstance(state, dict) or current["bit_generator"] == state["bit_generator"]
    )


def _state_from_json(node: Any) -> Any:
    match node:
        case {"torch": text}:
            return torch.from_numpy(_array_of(text, "u1"))
        case {"python": [version, words, gauss]}:
            return version, tuple(_array_of(words, "<u4").tolist()), gauss
        case {"array": text, "dtype": dtype}:
            return _array_of(text, dtype)
        case dict():
            return {name: _state_from_json(value) for name, value in node.items()}
    return node


def _new_bit_generator(state: dict[str, Any]) -> np.random.BitGenerator:
    kinds: Any = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
    bits: np.random.BitGenerator = kinds[state["bit_generator"]]()
    return bits


def _text_of(array: Any) -> str:
    return base64.b64encode(array.tobytes()).decode()


def _array_of(text: str, dtype: str) -> Any:
    return np.frombuffer(bytearray(base64.b64decode(text)), dtype)
