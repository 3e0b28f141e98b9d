"""Broadcasts nested dicts, lists and tuples as JSON followed by raw tensors, without pickle."""

import copy
import json
import numbers
from typing import Any

import torch
from torch import Tensor

import ringmend

_ABSENT = object()


class Encoded:
    """A tree as JSON values, in which each tensor is an index into `tensors`."""

    def __init__(self, root: Any, tensors: list[Tensor]) -> None:
        self.root = root
        self.tensors = tensors

    def decode(self, local: Any) -> Any:
        """The tree. `local` is this rank's version of it.

        That supplies the values that cannot be sent, such as functions, and the classes of dicts.
        Its tensors are filled in place where type and shape allow.
        """
        return self._decode(self.root, local, "")

    def _decode(self, node: Any, local: Any, path: str) -> Any:
        match node:
            case {"tensor": index}:
                tensor = self.tensors[index]
                if not isinstance(local, Tensor) or layout_of(local) != layout_of(tensor):
                    return tensor
                local.detach().copy_(tensor)
                return local
            case {"dict": pairs}:
                own = local if isinstance(local, dict) else {}
                result = copy.copy(own)  # Keeps the class: a scheduler may have a Counter.
                result.clear()
                for encoded_key, child in pairs:
                    key = self._decode(encoded_key, _ABSENT, path)
                    result[key] = self._decode(child, own.get(key, _ABSENT), f"{path}/{key}")
                return result
            case {"list": children} | {"tuple": children}:
                own = dict(enumerate(local)) if isinstance(local, list | tuple) else {}
                items = [
                    self._decode(child, own.get(i, _ABSENT), f"{path}/{i}")
                    for i, child in enumerate(children)
                ]
                return items if "list" in node else tuple(items)
            case {"unsent": kind} if local is _ABSENT:
                raise ringmend.MismatchError(
                    f"the job's state has a {kind} at {path}, which this replacement lacks; only "
                    "tensors, numbers and text can be sent"
                )
            case {"unsent": _}:
                return local
            case _:
                return node


def layout_of(tensor: Tensor) -> str:
    """Such as "float32[2,3]"."""
    return f"{str(tensor.dtype).removeprefix('torch.')}[{','.join(map(str, tensor.shape))}]"


def encode(tree: Any) -> Encoded:
    tensors: list[Tensor] = []

    def visit(node: Any) -> Any:
        if isinstance(node, Tensor):
            tensors.append(node)
            return {"tensor": len(tensors) - 1}
        if node is None or type(node) in (bool, str):
            return node
        if isinstance(node, numbers.Real):
            return int(node) if isinstance(node, numbers.Integral) else float(node)
        if isinstance(node, list | tuple):
            return {"list" if isinstance(node, list) else "tuple": [visit(child) for child in node]}
        if isinstance(node, dict) and all(isinstance(k, str | numbers.Real | tuple) for k in node):
            return {"dict": [[visit(key), visit(child)] for key, child in node.items()]}
        return {"unsent": type(node).__name__}

    return Encoded(visit(tree), tensors)


def send(group: ringmend.Group, tree: Encoded) -> None:
    """Broadcasts `tree` from this rank. Every other member calls `receive`."""
    layouts = [[str(x.dtype).removeprefix("torch."), list(x.shape)] for x in tree.tensors]
    header = json.dumps([tree.root, layouts]).encode()
    group.broadcast(len(header).to_bytes(8, "little"), group.rank)
    group.broadcast(header, group.rank)
    for tensor in tree.tensors:
        group.broadcast(_bytes_of(tensor.detach().cpu().resolve_conj().resolve_neg()), group.rank)


def receive(group: ringmend.Group, root: int, keep: bool) -> Encoded:
    """Without `keep`, each tensor is dropped as it arrives, and the result is of no use."""
    size = bytearray(8)
    group.broadcast(size, root)
    header = bytearray(int.from_bytes(size, "little"))
    group.broadcast(header, root)
    tree, layouts = json.loads(header)
    tensors = []
    for dtype, shape in layouts:
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        group.broadcast(_bytes_of(tensor), root)
        if keep:
            tensors.append(tensor)
    return Encoded(tree, tensors)


def _bytes_of(tensor: Tensor) -> Tensor:
    """Shares the memory of a contiguous tensor."""
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
