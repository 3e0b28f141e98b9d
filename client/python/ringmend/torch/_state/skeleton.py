"""A skeleton is a `state_dict` in which each tensor is replaced by a text that has its key."""

import collections
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

TENSOR, DTENSOR, ARRAY = "ringmend.tensor:", "ringmend.dtensor:", "ringmend.array:"
# `weights_only` loads these subclasses of dict, and the owner of one may rely on its class.
_MAPPINGS = (collections.OrderedDict, collections.Counter)


def extract(node: Any, path: str, tensors: dict[str, Tensor], prefix: str = "") -> Any:
    """Returns the skeleton of `node`, and adds its tensors to `tensors`.

    Keys are paths with dots, as in torch.distributed.checkpoint. Those of all but DTensors start
    with `prefix`.
    """
    if isinstance(node, Tensor | np.ndarray):
        kind = DTENSOR if isinstance(node, DTensor) else TENSOR
        if isinstance(node, np.ndarray):
            kind, node = ARRAY, _tensor_of(node, path)
        key = path if kind == DTENSOR else prefix + path
        if tensors.setdefault(key, node) is not node:
            raise ValueError(f"two tensors of the state are both called {key}")
        return kind + key
    if isinstance(node, np.generic):
        return node.item()
    return _map(node, lambda name, child: extract(child, f"{path}.{name}", tensors, prefix))


def insert(node: Any, make: Callable[[str, str], Tensor]) -> Any:
    """The reverse of `extract`. `make(kind, key)` gives each tensor, which may be filled later."""
    if isinstance(node, str) and node.startswith((TENSOR, DTENSOR, ARRAY)):
        kind, _, key = node.partition(":")
        tensor = make(kind + ":", key)
        return tensor.numpy() if node.startswith(ARRAY) else tensor
    return _map(node, lambda _, child: insert(child, make))


def _map(node: Any, visit: Callable[[object, Any], Any]) -> Any:
    if isinstance(node, Mapping):
        items = {name: visit(name, child) for name, child in node.items()}
        return type(node)(items) if type(node) in _MAPPINGS else items  # type: ignore[call-arg]
    if type(node) in (list, tuple):
        return type(node)(visit(i, child) for i, child in enumerate(node))
    return node


def _tensor_of(array: Any, path: str) -> Tensor:
    try:
        return torch.from_numpy(np.require(array, requirements=["C", "W"]))
    except TypeError:
        raise TypeError(f"{path} is an array of {array.dtype}, which torch cannot hold") from None


def serialize(value: Any) -> bytes:
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()


def deserialize(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def check_loadable(name: str, skeleton: Any) -> None:
    """Raises now, and not at the first recovery, if `skeleton` could not be restored."""
    try:
        deserialize(serialize(skeleton))
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise TypeError(
            f"the state of {name!r} holds something that torch.load(weights_only=True) cannot "
            "read: use tensors, numbers, text, lists and dicts, or "
            "torch.serialization.add_safe_globals"
        ) from error
