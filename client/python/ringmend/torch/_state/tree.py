"""Sends nested containers as JSON followed by raw tensors, without pickle."""

import collections
import copy
import dataclasses
import json
import numbers
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import ringmend
from ringmend.torch._backend.tensors import is_sharded, local_part

_ABSENT = object()
_JSON_TYPES = {type(None), bool, int, float, str}
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
_KEY_TYPES = (str, bytes, numbers.Real, tuple, type(None))


class Encoded:
    """A tree as JSON values, in which each tensor is an index into `tensors`."""

    def __init__(self, root: Any, tensors: list[Tensor]) -> None:
        self.root = root
        self.tensors = tensors

    def decode(self, local: Any, sharded: Iterable[Any] = ()) -> Any:
        """The tree. `local` is this rank's version of it.

        That supplies the values that cannot be sent, such as functions, and the classes of dicts.
        Its tensors are filled in place where type and shape allow. A DTensor that it lacks gets the
        mesh and placements of a like one among `sharded`.
        """
        return _Decoder(self.tensors, sharded).decode(self.root, local, "")

    def header(self) -> bytes:
        """All but the tensors' contents. `allocate` reads it."""
        layouts = [[_name_of(x.dtype), list(x.shape)] for x in self.tensors]
        return json.dumps([self.root, layouts]).encode()


class _Decoder:
    def __init__(self, tensors: list[Tensor], sharded: Iterable[Any]) -> None:
        self._tensors = tensors
        self._shardings: dict[str, tuple[Any, Any]] = {}
        for x in sharded:
            replicated = [torch.distributed.tensor.Replicate()] * x.device_mesh.ndim
            for sharding in ((x.device_mesh, x.placements), (x.device_mesh, replicated)):
                self._shardings[_sharding_of(*sharding)] = sharding

    def decode(self, node: Any, local: Any, path: str) -> Any:
        if not isinstance(node, dict):
            return node
        match node:
            case {"tensor": _}:
                return self._tensor(node, local, path)
            case {"sparse": parts, "shape": shape}:
                indices, values = (self._tensor(part, _ABSENT, path) for part in parts)
                return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
            case {"array": index, "dtype": dtype, "shape": shape, "scalar": is_scalar}:
                array = np.frombuffer(self._tensors[index].numpy(), dtype).reshape(shape)
                return array[()] if is_scalar else array
            case {"bytes": index, "mutable": is_mutable}:
                return (bytearray if is_mutable else bytes)(self._tensors[index].numpy().data)
            case {"dict": pairs}:
                own = local if isinstance(local, dict) else {}
                result = copy.copy(own)  # Keeps the class: a scheduler may have a Counter.
                result.clear()
                for encoded_key, child in pairs:
                    key = self.decode(encoded_key, _ABSENT, path)
                    result[key] = self.decode(child, own.get(key, _ABSENT), f"{path}/{key}")
                return result
            case {"items": _}:
                return self._collection(node, local, path)
            case {"fields": fields} if is_record(local):
                vars(local).update(self.decode(fields, vars(local), path))
                return local
            case {"fields": fields, "unsent": "SimpleNamespace"}:
                return types.SimpleNamespace(**self.decode(fields, _ABSENT, path))
            case {"complex": parts}:
                return complex(*parts)
            case {"dtype": name}:
                return getattr(torch, name)
            case {"path": text}:
                return Path(text)
        if local is _ABSENT:
            raise ringmend.MismatchError(
                f"the job's state has a {node['unsent']} at {path}, which this replacement lacks; "
                "only tensors, arrays, numbers, text and containers of them can be sent"
            )
        return local

    def _collection(self, node: dict[str, Any], local: Any, path: str) -> Any:
        is_sequence = isinstance(local, list | tuple | collections.deque)
        own = dict(enumerate(local)) if is_sequence else {}
        items = [
            self.decode(child, own.get(i, _ABSENT), f"{path}/{i}")
            for i, child in enumerate(node["items"])
        ]
        if node["type"] == "deque":
            return collections.deque(items, node["maxlen"])
        if node["type"] == "tuple" and hasattr(local, "_make"):  # A named tuple.
            return local._make(items)
        return _COLLECTIONS[node["type"]](items)

    def _tensor(self, node: dict[str, Any], local: Any, path: str) -> Any:
        tensor = self._tensors[node["tensor"]]
        own = local_part(local) if isinstance(local, Tensor) and not local.is_sparse else None
        if own is not None and layout_of(own) == layout_of(tensor):
            own.detach().copy_(tensor)
            return local
        tensor = tensor.to(node.get("device", "cpu"))
        if "sharding" not in node:
            return tensor
        if node["sharding"] not in self._shardings:
            raise ringmend.MismatchError(
                f"the job's state has a DTensor at {path} that is placed as {node['sharding']}, "
                "unlike any parameter of this replacement"
            )
        mesh, placements = self._shardings[node["sharding"]]
        return torch.distributed.tensor.DTensor.from_local(
            tensor, mesh, placements, shape=torch.Size(node["shape"]), stride=tuple(node["stride"])
        )


def is_record(value: object) -> bool:
    """Whether `value` is an object that only holds its attributes."""
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return hasattr(value, "__dict__") and (is_dataclass or isinstance(value, types.SimpleNamespace))


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _sharding_of(mesh: Any, placements: Iterable[Any]) -> str:
    return f"{list(placements)} over {mesh.mesh.tolist()}"


def layout_of(tensor: Tensor) -> str:
    """Such as "float32[2,3]"."""
    return f"{_name_of(tensor.dtype)}[{','.join(map(str, tensor.shape))}]"


def encode(tree: Any) -> Encoded:
    """Of a DTensor it takes this rank's part."""
    tensors: list[Tensor] = []
    return Encoded(_encode(tree, tensors), tensors)


def _encode(node: Any, tensors: list[Tensor]) -> Any:
    if type(node) in _JSON_TYPES:
        return node
    if isinstance(node, Tensor):
        return _encode_tensor(node, tensors)
    if isinstance(node, dict) and all(isinstance(key, _KEY_TYPES) for key in node):
        return {"dict": [[_encode(x, tensors) for x in pair] for pair in node.items()]}
    for name, kind in _COLLECTIONS.items():
        if isinstance(node, kind):
            values: Any = node
            items = [x if type(x) in _JSON_TYPES else _encode(x, tensors) for x in values]
            return {"items": items, "type": name, "maxlen": getattr(node, "maxlen", None)}
    if isinstance(node, np.ndarray | np.generic) and node.dtype.kind in "biufcmM":
        tensors.append(_tensor_of(node.tobytes()))
        layout = {"dtype": node.dtype.str, "shape": node.shape}
        return {"array": len(tensors) - 1, **layout, "scalar": isinstance(node, np.generic)}
    if isinstance(node, bytes | bytearray):
        tensors.append(_tensor_of(node))
        return {"bytes": len(tensors) - 1, "mutable": isinstance(node, bytearray)}
    if isinstance(node, numbers.Real):
        return int(node) if isinstance(node, numbers.Integral) else float(node)
    if isinstance(node, complex):
        return {"complex": [node.real, node.imag]}
    if isinstance(node, torch.dtype):
        return {"dtype": _name_of(node)}
    if isinstance(node, Path):
        return {"path": str(node)}
    unsent = {"unsent": type(node).__name__}
    return {**unsent, "fields": _encode(vars(node), tensors)} if is_record(node) else unsent


def _encode_tensor(x: Any, tensors: list[Tensor]) -> dict[str, Any]:
    if x.is_sparse:
        parts = [_encode_tensor(part, tensors) for part in (x._indices(), x._values())]
        return {"sparse": parts, "shape": list(x.shape)}
    tensors.append(local_part(x))
    node: dict[str, Any] = {"tensor": len(tensors) - 1}
    if x.device.type != "cpu":
        node["device"] = x.device.type  # Without its index: each rank has a GPU of its own.
    if is_sharded(x):
        sharding = _sharding_of(x.device_mesh, x.placements)
        node.update(sharding=sharding, shape=list(x.shape), stride=list(x.stride()))
    return node


def _tensor_of(data: bytes | bytearray) -> Tensor:
    return torch.from_numpy(np.frombuffer(bytearray(data), np.uint8))


def allocate(header: bytes | bytearray, device: str = "cpu") -> Encoded:
    """The tree that has this header, with tensors whose contents are still to be received."""
    root, layouts = json.loads(header)
    tensors = [
        torch.empty(shape, dtype=getattr(torch, dtype), device=device) for dtype, shape in layouts
    ]
    return Encoded(root, tensors)


def bytes_of(tensor: Tensor) -> Tensor:
    """Shares the memory of a contiguous tensor."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided([tensor.numel()], [1]).view(torch.uint8)


def pack(tree: Any) -> bytes:
    """A small tree as one string of bytes. `unpack` reads it, and ignores what follows it."""
    encoded = encode(tree)
    contents = (bytes_of(x).cpu().numpy().data for x in encoded.tensors)
    return b"".join([encoded.header(), b"\n", *contents])


def unpack(packed: bytes) -> Encoded:
    header, _, contents = packed.partition(b"\n")
    encoded, offset = allocate(header), 0
    for tensor in encoded.tensors:
        bytes_of(tensor).numpy()[:] = np.frombuffer(contents, np.uint8, tensor.nbytes, offset)
        offset += tensor.nbytes
    return encoded
