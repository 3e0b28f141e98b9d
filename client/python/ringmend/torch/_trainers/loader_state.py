"""What decides a loader's next batches: generators, and attributes such as a sampler's epoch."""

import collections
import copy
import functools
import inspect
import json
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ringmend.torch._state import generators
from ringmend.torch._state.generators import HOST_GENERATORS
from ringmend.torch._state.storable import SCALARS, Converter, from_bytes, to_bytes
from ringmend.torch._trainers.attributes import Signature, assign, by_class

Json = Any
_CONTAINERS = (list, dict, set, collections.deque, np.ndarray, Tensor)
_MOST_PARTS, _MOST_DEPTH, _LONGEST_LIST_OF_PARTS = 128, 8, 32
_THIS_PROCESS = "<the id of this process>"  # A collator may keep it, to notice a fork.
_LONGEST_COPIED, _MOST_BYTES = 1 << 16, 64 << 20


@dataclass
class Reading:
    """The part of the state that is cheap enough to read for every batch."""

    generators: dict[str, Json]
    scalars: dict[str, Any]
    # Only at the start of a pass: the containers, and those that are already encoded.
    copies: dict[str, Any] = field(default_factory=dict)
    encoded: dict[str, Tensor | None] = field(default_factory=dict)


class LoaderState:
    """The state of `roots`, and of the samplers, datasets and collators that they hold.

    An attribute counts from when it first changes, so a checkpoint undoes no edit of a script.
    """

    def __init__(self, *roots: Any) -> None:
        self.changed: set[str] = set()
        self._parts = by_class(_parts_of(roots))
        self._first = {key: Signature(value) for key, value in self._items()}
        self.complex: set[str] = set()  # Those of `changed` that are no scalars or generators.

    def _items(self) -> Iterator[tuple[str, Any]]:
        for label, part in self._parts.items():
            for name, value in vars(part).items():
                if not name.startswith("__pl_"):  # Lightning records how a loader was made.
                    yield f"{label}.{name}", value

    def read(self) -> Reading:
        reading = Reading({k: generators.to_json(x) for k, x in HOST_GENERATORS.items()}, {})
        process = os.getpid()
        for key, value in self._items():
            if type(value) in SCALARS:
                is_own_id = type(value) is int and value == process and "pid" in key
                reading.scalars[key] = _THIS_PROCESS if is_own_id else value
                first = self._first.get(key)
                if first is None or not (
                    type(value) is type(first.leaves[0]) and value == first.leaves[0]
                ):
                    self.changed.add(key)
            elif generators.is_generator(value):
                reading.generators[key] = generators.to_json(value)
                if key not in self._first or self._first[key].leaves[0] is not value:
                    self.changed.add(key)
        return reading

    def read_all(self) -> Reading:
        """With the containers. A short one is copied, in case that the coming pass changes it."""
        reading = self.read()
        self.find_changes()
        for key, value in self._items():
            if isinstance(value, _CONTAINERS) and key in self.changed:
                reading.encoded[key] = _encode(value)
            elif isinstance(value, _CONTAINERS) and _length(value) <= _LONGEST_COPIED:
                reading.copies[key] = (
                    value.detach().clone() if isinstance(value, Tensor) else copy.copy(value)
                )
        return reading

    def find_changes(self) -> None:
        """Among the attributes that `read` does not look at."""
        for key, value in self._items():
            if type(value) in SCALARS or key in self.complex or generators.is_generator(value):
                continue
            if self._first.get(key) != Signature(value):
                self.changed.add(key)
                self.complex.add(key)

    def to_json(self, reading: Reading, used: Collection[str]) -> str:
        """A short form of `save`, with only the generators that are `used`."""
        return json.dumps(
            {
                "generators": {k: x for k, x in reading.generators.items() if k in used},
                "scalars": {k: x for k, x in reading.scalars.items() if k in self.changed},
                "complex": sorted(self.complex),
            }
        )

    def save(self, reading: Reading) -> dict[str, Any]:
        """What `load` needs to bring back the state at `reading`."""
        for key in self.changed & reading.copies.keys():
            reading.encoded[key] = _encode(reading.copies.pop(key))
        scalars = reading.scalars.items()
        return {
            "generators": reading.generators,
            "scalars": {key: x for key, x in scalars if key in self.changed},
            # A script that is not seeded draws these anew in each process.
            "seeds": {key: x for key, x in scalars if "seed" in key and type(x) is int},
            "containers": {key: x for key, x in reading.encoded.items() if x is not None},
            "complex": sorted(self.complex),
        }

    def load(self, saved: dict[str, Any], with_seeds: bool = False) -> None:
        containers = saved.get("containers", {}).items()
        values = {key: from_bytes(x.numpy().tobytes()) for key, x in containers} | saved["scalars"]
        self.changed |= values.keys()
        self.complex.update(saved["complex"])
        # A scalar may describe something that is missing, such as a cached shard or an open file.
        incomplete = {
            key.partition(".")[0]
            for key in saved["complex"]
            if key not in saved.get("containers", ()) and key not in saved["scalars"]
        }
        for key, value in ((saved["seeds"] if with_seeds else {}) | values).items():
            label, _, name = key.partition(".")
            part = self._parts.get(label)
            is_safe = label not in incomplete or "epoch" in name or "seed" in name
            if part is not None and (is_safe or isinstance(part, DataLoader)):
                is_own_id = isinstance(value, str) and value == _THIS_PROCESS
                assign(part, name, os.getpid() if is_own_id else value)
        for key, state in saved["generators"].items():
            label, _, name = key.partition(".")
            if key in HOST_GENERATORS:
                generators.restore(HOST_GENERATORS[key], state)
            elif label in self._parts:
                attributes = vars(self._parts[label])
                attributes[name] = generators.restore(attributes.get(name), state)


def _length(value: Any) -> int:
    if isinstance(value, Tensor):
        return value.numel()
    return value.size if isinstance(value, np.ndarray) else len(value)


def _encode(value: Any) -> Tensor | None:
    """None for one that is large, such as a cache of examples, or that is not plain."""
    converter = Converter(most_bytes=_MOST_BYTES)
    converter.convert(value, "")
    if not converter.is_complete:
        return None
    return torch.frombuffer(bytearray(to_bytes(value)), dtype=torch.uint8)


def _parts_of(roots: tuple[Any, ...]) -> list[Any]:
    parts: dict[int, Any] = {}

    def visit(value: Any, depth: int) -> None:
        children: Any = ()
        if isinstance(value, functools.partial):
            children = [value.func, *value.args, *value.keywords.values()]
        elif type(value) in (list, tuple):
            children = value if len(value) <= _LONGEST_LIST_OF_PARTS else ()
        elif _is_part(value) and id(value) not in parts and len(parts) < _MOST_PARTS:
            parts[id(value)] = value
            children = vars(value).values()
        for child in children if depth < _MOST_DEPTH else ():
            visit(child, depth + 1)

    visit(roots, 0)
    return [*parts.values()]


def _is_part(value: Any) -> bool:
    """A loader, a sampler, a dataset, a collator or a transform."""
    kind = type(value)
    if inspect.isroutine(value) or issubclass(kind, (type, nn.Module, *_CONTAINERS)):
        return False
    is_data = issubclass(kind, Dataset) or hasattr(kind, "__iter__") or hasattr(kind, "__getitem__")
    is_iterator = hasattr(kind, "__next__") and not issubclass(kind, Dataset)
    return (is_data or callable(value)) and not is_iterator and hasattr(value, "__dict__")
