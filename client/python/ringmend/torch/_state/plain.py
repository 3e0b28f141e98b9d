"""What is not a tensor in a rank's documents, as torch.distributed.checkpoint would store it."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

import ringmend
from ringmend.torch._state.decoder import Decoder
from ringmend.torch._state.encoder import Encoder, Json


def plain_values(shared: Json, own: Json) -> dict[str, Any]:
    """By the keys that torch's loader asks for. What only the program can make is None."""
    plain = functools.partial(_plain, repeated={})
    state = {name: plain(node) for name, node in own["objects"]}
    for name, module in shared["modules"]:
        state[name] = plain({"dict": module["entries"]})
    for name, optimizer in shared["optimizers"]:
        state[name] = rest = plain(optimizer["rest"])
        rest["state"].update({key: plain(node) for key, node, _ in optimizer["by_parameter"]})
        for group in optimizer["groups"]:
            lists = {key: group[key] for key in ("params", "param_names") if group[key] is not None}
            rest["param_groups"].append({**plain(group["settings"]), **lists})
    return dict(pair for name, value in state.items() for pair in _flattened(name, value))


def _flattened(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if _is_one_value(value):
        yield key, value
    elif not isinstance(value, torch.Tensor):
        for name, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flattened(f"{key}.{name}", child)


def _is_one_value(value: Any) -> bool:
    """torch stores a list whole, unless it has a dict or a tensor in it."""
    if isinstance(value, list):
        return all(map(_is_one_value, value))
    return not isinstance(value, dict | torch.Tensor)


def _plain(node: Json, repeated: dict[str, Any]) -> Any:
    """An empty tensor stands for each tensor and array."""
    value: Any
    match node:
        case {"again": name}:
            return repeated.get(name)
        case list(items) | {"class": "builtins:list", "items": items}:
            value = [_plain(item, repeated) for item in items]
        case {"dict": pairs}:
            value = {_decoded(key): _plain(child, repeated) for key, child in pairs}
        case {"state": inner} | {"record": inner}:
            value = _plain(inner, repeated)
        case {"tensor": _} | {"array": _} | {"composite": _}:
            value = torch.empty(0, device="cpu")
        case _:
            value = _decoded(node)
    if isinstance(node, dict) and "paths" in node:
        repeated[node["paths"][0]] = value
    return value


def _decoded(node: Json) -> Any:
    with contextlib.suppress(ringmend.MismatchError, KeyError):  # The latter is for a tensor.
        return Decoder({}, {}, Encoder()).decode(node)
    return None
