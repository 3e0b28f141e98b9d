"""Turns the JSON and the tensors of an Encoder back into a value."""

import collections
import copy
import enum
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

import ringmend
from ringmend.torch._compat.tensors import quantized_tensor
from ringmend.torch._state import classes, generators
from ringmend.torch._state.encoder import Encoder, Json
from ringmend.torch._state.objects import CONTAINERS, fields_of, is_record, is_stateful, load_state

ABSENT: Any = object()


class Decoder:
    """`tensors` hold their stored values already. A generator that `states` lacks keeps its state.

    Decoding runs no code that the JSON chooses, other than that of classes which the program has
    imported and which the Encoder accepts.
    """

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        states: Mapping[str, Json],
        local: Encoder,
    ) -> None:
        """`local` has encoded this process's own version of the values."""
        self._tensors, self._states, self._local = tensors, states, local
        self._repeated: dict[str, Any] = {}
        self._filled: dict[int, object] = {}

    def decode(self, node: Json, own: Any = ABSENT, path: str = "", in_place: bool = False) -> Any:
        """`own` is this process's version of the value, which supplies what was borrowed.

        With `in_place` its containers are filled, since the program may hold references to them.
        """
        paths = node.get("paths", ()) if isinstance(node, dict) else ()
        if in_place and own is ABSENT:
            own = next(
                (self._local.containers[x] for x in paths if x in self._local.containers), own
            )
        if (
            in_place
            and (isinstance(own, CONTAINERS) or is_record(own))
            and not _is_repetition(node)
        ):
            # Two values that began as one object cannot both be filled into it.
            in_place = id(own) not in self._filled
            self._filled[id(own)] = own
        value = self._value(node, own, path, in_place)
        if paths:
            self._repeated[paths[0]] = value
        return value

    def _value(self, node: Json, own: Any, path: str, in_place: bool) -> Any:
        match node:
            case {"again": name}:
                if name not in self._repeated:
                    raise _lacking(f"the same object as {name.rpartition('#')[0]}", path)
                return self._repeated[name]
            case list():
                return self._collection(list, {"items": node}, own, path, in_place)
            case {"tensor": name}:
                return self._tensors[name]
            case {"dict": _}:
                kind = self._class(node["class"], dict, path) if "class" in node else dict
                return self._dict(kind, node, own, path, in_place)
            case {"state": state}:
                if not is_stateful(own):
                    raise _lacking("an object with a state_dict", path)
                load_state(own, self.decode(state, own.state_dict(), path))
                return own
            case {"generator": name} if name in self._states:
                return generators.restore(own, self._states[name])
            case {"generator": _} | {"borrowed": _}:
                if own is ABSENT:
                    raise _lacking(node.get("borrowed", "a random generator"), path)
                return own
            case {"dtype": _}:
                return self._numpy(node, own, path, in_place)
            case {"composite": parts}:
                return _composite(node, self.decode(parts, ABSENT, path))
            case {"class": name}:
                return self._instance(self._class(name, object, path), node, own, path, in_place)
        return node

    def _instance(self, kind: Any, node: Json, own: Any, path: str, in_place: bool) -> Any:
        match node:
            case {"items": _}:
                return self._collection(kind, node, own, path, in_place)
            case {"enum": value} if issubclass(kind, enum.Enum):
                return kind(self.decode(value, ABSENT, path))
            case {"parts": parts}:
                value = classes.put_together(kind, self.decode(parts, ABSENT, path))
                if in_place and isinstance(own, bytearray) and isinstance(value, bytearray):
                    own[:] = value
                    return own
                return value
            case {"record": fields}:
                # A class that is local to a function is a new one each time that the function runs.
                is_alike = type(own).__qualname__ == kind.__qualname__
                record = own if in_place and is_alike else kind.__new__(kind)
                self._set_fields(record, fields, own if is_alike else ABSENT, path, in_place)
                return record
            case {"rebuild": parts} if classes.is_allowed_by_program(kind):
                return _rebuild(kind, *self.decode(parts, ABSENT, path))
        raise _lacking(f"a {kind.__name__} that was passed to add_safe_globals", path)

    def _class(self, name: str, base: type, path: str) -> Any:
        kind = self._local.local_classes.get(name) or classes.find_class(name)
        if kind is None or not issubclass(kind, base):
            module, _, qualified_name = name.partition(":")
            raise _lacking(f"a {qualified_name} of the module {module}", path)
        return kind

    def _set_fields(self, value: Any, node: Json, own: Any, path: str, in_place: bool) -> None:
        before = {} if own is ABSENT else fields_of(own)
        fields = self._value(node, before, path, in_place)
        # The script may have given a dataclass another field since the checkpoint.
        declared = getattr(value, "__dataclass_fields__", {})
        for name in fields_of(value).keys() - fields.keys() - declared.keys():
            object.__delattr__(value, name)
        for name, field in fields.items():
            object.__setattr__(value, name, field)  # The dataclass may be frozen.

    def _dict(self, kind: Any, node: Json, own: Any, path: str, in_place: bool) -> Any:
        before = own if isinstance(own, dict) else {}
        factory = before.default_factory if isinstance(before, collections.defaultdict) else None
        items = []
        for key_node, child in node["dict"]:
            key = self.decode(key_node, ABSENT, path)
            if isinstance(child, dict | list):
                counterpart = dict.get(before, key, ABSENT)
                if counterpart is ABSENT and factory is not None:
                    counterpart = factory()
                child = self.decode(child, counterpart, f"{path}.{key}", in_place)
            items.append((key, child))
        is_alike = type(own).__qualname__ == kind.__qualname__
        result = (own if in_place else copy.copy(own)) if is_alike else kind.__new__(kind)
        if node.get("attributes") is True:
            result.__dict__ = result
        elif "attributes" in node:
            self._set_fields(result, node["attributes"], own if is_alike else ABSENT, path, False)
        if node.get("factory") is True and factory is None:
            raise _lacking("a defaultdict of a function", path)
        if isinstance(result, collections.defaultdict):
            name = node.get("factory")
            result.default_factory = (
                factory if name is True else name and self._class(name, object, path)
            )
        result.clear()
        for key, value in items:
            result[key] = value
        return result

    def _collection(self, kind: Any, node: Json, own: Any, path: str, in_place: bool) -> Any:
        before = list(own) if isinstance(own, list | tuple | collections.deque) else []
        items = [
            self.decode(x, before[i] if i < len(before) else ABSENT, f"{path}.{i}", in_place)
            if isinstance(x, dict | list)
            else x
            for i, x in enumerate(node["items"])
        ]
        is_alike = type(own).__qualname__ == kind.__qualname__
        if issubclass(kind, tuple | frozenset):
            # A named tuple takes its items one by one. torch.Size refuses tuple.__new__.
            result = kind._make(items) if hasattr(kind, "_make") else kind.__new__(kind, items)
        else:
            bases = [base for base in (list, set, collections.deque) if issubclass(kind, base)]
            if not bases:
                raise _lacking(f"a collection called {kind.__name__}", path)
            result = own if in_place and is_alike else kind.__new__(kind)
            limit = [node["maxlen"]] if bases[0] is collections.deque else []
            bases[0].__init__(result, items, *limit)
        if "attributes" in node:
            self._set_fields(result, node["attributes"], own if is_alike else ABSENT, path, False)
        return result

    def _numpy(self, node: Json, own: Any, path: str, in_place: bool) -> Any:
        dtype = np.lib.format.descr_to_dtype(self.decode(node["dtype"], ABSENT, path))
        if "scalar" in node:
            return np.ndarray((), dtype, bytes.fromhex(node["scalar"]))[()]
        if "objects" in node:
            array = np.empty(node["shape"], dtype)
            flat = array.reshape(-1)
            for position, item in enumerate(self.decode(node["objects"], ABSENT, path)):
                flat[position] = item
        elif "array" in node:
            array = np.ndarray(node["shape"], dtype, self.decode(node["array"]).numpy())
        else:
            return dtype
        is_alike = isinstance(own, np.ndarray) and (own.dtype, own.shape) == (dtype, array.shape)
        if in_place and is_alike and own.flags.writeable:
            own[...] = array
            return own
        return array


def _is_repetition(node: Json) -> bool:
    return isinstance(node, dict) and "again" in node


def _composite(node: Json, parts: list[Any]) -> Tensor:
    form = getattr(torch, node["form"])
    if form is torch.sparse_coo:
        options = {"is_coalesced": node["coalesced"], "check_invariants": True}
        return torch.sparse_coo_tensor(parts[0], parts[1], node["shape"], **options)
    if isinstance(form, torch.layout):
        return torch.sparse_compressed_tensor(
            parts[0], parts[1], parts[2], node["shape"], layout=form, check_invariants=True
        )
    return quantized_tensor(*parts)


def _rebuild(kind: Any, is_called: bool, arguments: list[Any], state: Any) -> Any:
    value = kind(*arguments) if is_called else kind.__new__(kind, *arguments)
    if state is not None and hasattr(value, "__setstate__"):
        value.__setstate__(state)
    elif state is not None:
        for fields in state if isinstance(state, tuple) else [state]:  # The second has the slots.
            for name, field in (fields or {}).items():
                object.__setattr__(value, name, field)
    return value


def _lacking(description: str, path: str) -> Exception:
    return ringmend.MismatchError(
        f"the job's state has {description} at {path}, which this process lacks"
    )
