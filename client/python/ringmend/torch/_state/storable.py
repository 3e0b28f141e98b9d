"""Values that a framework would pickle, as ones that the Encoder accepts, and back.

A framework's checkpoint may hold anything, and that must not end a job that is healthy. So what
cannot be kept is left out, and reported.
"""

import collections
import dataclasses
import enum
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ringmend.torch._state import classes, generators
from ringmend.torch._state.objects import fields_of, is_record, is_stateful
from ringmend.torch._state.packing import Packed

SCALARS = (type(None), bool, int, float, str)
LEFT_OUT: Any = object()
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque)
_FEWEST_JOINED, _MOST_DEPTH = 8, 24


@dataclasses.dataclass
class Instance:
    """An object of a class that the program has, from its attributes."""

    kind: str
    fields: dict[str, Any]


@dataclasses.dataclass
class Joined:
    """A long list of tensors, as one."""

    elements: Tensor
    shapes: list[list[int]] | list[int]  # Just one, if they are all alike.
    count: int


@dataclasses.dataclass
class Floats:
    """A long list of Python's floats, which would be slow to write as JSON."""

    elements: np.ndarray[Any, Any]


@dataclasses.dataclass
class Reference:
    """A tensor that the snapshot holds anyway, such as a parameter."""

    name: str
    shape: list[int]
    dtype: torch.dtype


class Saved:
    """State that its owner reads back itself, with `read_saved`, and that nothing restores."""

    def __init__(self, get: Callable[[], Any]) -> None:
        self.get = get
        self.is_ready = False

    def state_dict(self) -> Any:
        return self.get() if self.is_ready else None

    def load_state_dict(self, state: Any) -> None:
        raise NotImplementedError("the owner of this state reads it")


class Converter:
    """`left_out` collects what could not be kept, other than functions.

    With `opens_objects`, an object of any class is kept as its attributes. `refer` may give a
    Reference for a tensor.
    """

    def __init__(
        self,
        opens_objects: bool = False,
        refer: Callable[[Tensor], Reference | None] = lambda _: None,
        most_bytes: float = math.inf,
    ) -> None:
        self.left_out: list[str] = []
        self.is_complete = True  # Otherwise something was left out, if only a function.
        self._opens_objects, self._refer, self._room = opens_objects, refer, most_bytes

    @property
    def is_too_large(self) -> bool:
        return self._room < 0

    def convert(self, value: Any, path: str, depth: int = 0) -> Any:
        """The result shares tensors with `value`. It is LEFT_OUT if that cannot be kept."""
        self._room -= getattr(value, "nbytes", 8) if type(value) in (Tensor, np.ndarray) else 8
        if self._room < 0 or depth > _MOST_DEPTH:
            return self._leave_out(value, path)
        if type(value) in SCALARS:
            return value
        if isinstance(value, Tensor):
            if is_lazy(value) or value.is_meta or value.is_nested:
                return self._leave_out(value, path)
            return self._refer(value) or value.detach()
        if isinstance(value, dict):
            return self._dict(value, path, depth)
        if isinstance(value, _COLLECTIONS):
            return self._collection(value, path, depth)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return np.asarray(value)
        if generators.is_generator(value) or isinstance(value, np.generic | np.dtype):
            return value
        if isinstance(value, (enum.Enum, *classes.SIMPLE_TYPES)) and _is_importable(type(value)):
            return value
        return self._object(value, path, depth)

    def _object(self, value: Any, path: str, depth: int) -> Any:
        if inspect.isroutine(value) or isinstance(value, type | functools.partial):
            self.is_complete = False
            return LEFT_OUT
        is_open = self._opens_objects and _has_default_pickling(type(value))
        is_open = is_open and hasattr(value, "__dict__") and not inspect.ismodule(value)
        if is_stateful(value) or not (is_open or is_record(value)):
            return self._leave_out(value, path)
        return Instance(classes.name_of(type(value)), self._dict(fields_of(value), path, depth))

    def _leave_out(self, value: Any, path: str) -> Any:
        self.left_out.append(f"{path} (a {type(value).__name__})")
        self.is_complete = False
        return LEFT_OUT

    def _dict(self, value: Any, path: str, depth: int) -> Any:
        factory = getattr(value, "default_factory", None) if type(value) is not dict else None
        result: dict[Any, Any] = {}
        if type(value) in (collections.OrderedDict, collections.Counter):
            result = type(value)()
        elif type(value) is collections.defaultdict and factory in (list, dict, int, float, set):
            result = collections.defaultdict(factory)
        for key, child in value.items():
            if self._room < 0:
                break
            if type(key) not in SCALARS and not _is_plain_key(key):
                self._leave_out(key, f"a key of {path}")
                continue
            converted = self.convert(child, f"{path}.{key}", depth + 1)
            if converted is not LEFT_OUT:
                result[key] = converted
        return result

    def _collection(self, value: Any, path: str, depth: int) -> Any:
        self._room -= 8 * len(value)
        if self._room < 0:
            return self._leave_out(value, path)
        if type(value) is list and len(value) >= _FEWEST_JOINED and {*map(type, value)} == {float}:
            return Floats(np.array(value))
        if type(value) is list and _can_be_joined(value):
            self._room -= sum(x.nbytes for x in value)
            return _join(value) if self._room >= 0 else self._leave_out(value, path)
        items = [x if type(x) in SCALARS else self.convert(x, path, depth + 1) for x in value]
        if any(x is LEFT_OUT for x in items):
            return LEFT_OUT
        return _like(value, items)


def _has_default_pickling(kind: Any) -> bool:
    return kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__


def _is_plain_key(key: object) -> bool:
    if type(key) is tuple:
        return all(map(_is_plain_key, key))
    is_simple = isinstance(key, (enum.Enum, np.generic, *classes.SIMPLE_TYPES))
    return key is None or (is_simple and _is_importable(type(key)))


def _is_importable(kind: type) -> bool:
    return classes.find_class(classes.name_of(kind)) is kind


def _like(value: Any, items: list[Any]) -> Any:
    if isinstance(value, collections.deque):
        return collections.deque(items, value.maxlen)
    if hasattr(value, "_make") and _is_importable(type(value)):
        return value._make(items)
    if type(value) is torch.Size:
        return value
    return next(kind for kind in _COLLECTIONS if isinstance(value, kind))(items)


def _can_be_joined(items: list[Any]) -> bool:
    if len(items) < _FEWEST_JOINED or any(type(x) is not Tensor for x in items):
        return False
    return {(x.dtype, x.device, x.layout) for x in items} == {
        (items[0].dtype, items[0].device, torch.strided)
    }


@torch.no_grad()
def _join(items: list[Tensor]) -> Joined:
    if all(x.shape == items[0].shape for x in items):
        return Joined(torch.stack(items), [*items[0].shape], len(items))
    return Joined(torch.cat([x.flatten() for x in items]), [[*x.shape] for x in items], len(items))


def revive(value: Any, resolve: Callable[[Reference], Tensor] | None = None) -> Any:
    """The reverse of `Converter.convert`, for a value that has been stored and read."""
    if isinstance(value, Reference) and resolve is not None:
        return resolve(value)
    if isinstance(value, Floats):
        return value.elements.tolist()
    if isinstance(value, Joined):
        shapes: Any = value.shapes
        if not shapes or isinstance(shapes[0], int):
            shapes = [shapes] * value.count
        parts = value.elements.flatten().split([*map(math.prod, shapes)])
        return [part.view(shape).clone() for part, shape in zip(parts, shapes, strict=True)]
    if isinstance(value, Instance):
        kind: Any = _find_class(value.kind)
        instance = kind.__new__(kind)
        for name, field in value.fields.items():
            object.__setattr__(instance, name, revive(field, resolve))
        return instance
    if isinstance(value, dict):
        for key, child in value.items():
            value[key] = revive(child, resolve)
    elif isinstance(value, _COLLECTIONS):
        return _like(value, [x if type(x) in SCALARS else revive(x, resolve) for x in value])
    return value


def _find_class(name: str) -> type:
    """A class that is local to a function is found by its name, as it was last defined."""
    found = classes.find_class(name)
    local = (x for x in reversed(object.__subclasses__()) if name.endswith(f":{x.__qualname__}"))
    if found := found or next(local, None):
        return found
    raise ValueError(f"the job's state has a {name}, but the program has not imported that class")


def to_bytes(value: Any) -> bytes:
    """A copy of `value`, without what cannot be kept."""
    return Packed.of(Converter().convert(value, "")).to_bytes()


def from_bytes(data: bytes) -> Any:
    packed = Packed.from_bytes(data)
    return revive(packed.decoder(None).decode(packed.root))
