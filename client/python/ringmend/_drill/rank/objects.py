"""Finds the live modules and optimizers, and gives them names on which all processes agree."""

import collections
import gc
import itertools
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

_MOST_DEPTH, _MOST_CHILDREN, _MOST_OBJECTS = 5, 200, 50_000
_LEAVES = (type, types.ModuleType, types.FunctionType, Tensor, str, bytes, int, float, type(None))


def is_a(value: Any, *kinds: type) -> bool:
    """`isinstance` would run the code of proxies and lazy objects."""
    return issubclass(type(value), kinds)


class LiveObjects:
    def __init__(self) -> None:
        self._existing: list[weakref.ref[Any]] = []

    def note_existing(self) -> None:
        """`elastic` freezes the garbage collector, which then no longer lists these objects."""
        self._existing = [*map(weakref.ref, _collected())]

    def find(
        self, registry: Any, variables: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The registered modules, optimizers and containers of tensors, and then all others."""
        registered = {}
        for name, module in registry.modules.items():
            for i, stage in enumerate(module.stages):
                registered[f"{name}[{i}]" if len(module.stages) > 1 else name] = stage
        registered |= registry.optimizers
        registered |= {k: x for k, x in registry.others.items() if _holds_tensors(x)}
        others = dict(_reachable(variables, registered))
        return registered, others | self._unnamed([*registered.values(), *others.values()])

    def _unnamed(self, named: list[Any]) -> dict[str, Any]:
        """Of several of one class none is taken, since processes could not tell which is which."""
        gc.collect()
        existing = (each() for each in self._existing)
        live = {id(x): x for x in (*_collected(), *existing) if x is not None}
        children = (vars(x).get("_modules", {}).values() for x in live.values())
        known = {*map(id, named), *map(id, itertools.chain.from_iterable(children))}
        roots = [x for key, x in live.items() if key not in known]
        counts = collections.Counter(type(x).__name__ for x in roots)
        unique = {f"<{type(x).__name__}>": x for x in roots if counts[type(x).__name__] == 1}
        return dict(sorted(unique.items()))


def _collected() -> list[Any]:
    return [x for x in gc.get_objects() if issubclass(type(x), (nn.Module, Optimizer))]


def _reachable(variables: Mapping[str, Any], registered: Mapping[str, Any]) -> Iterator[Any]:
    """Yields names and objects. Each object gets the shortest path that leads to it."""
    pending = collections.deque((k, x, 0) for k, x in (*registered.items(), *variables.items()))
    seen: dict[int, Any] = {}
    own = set(map(id, registered.values()))
    while pending and len(seen) < _MOST_OBJECTS:
        name, value, depth = pending.popleft()
        if id(value) in seen or is_a(value, *_LEAVES):
            continue
        seen[id(value)] = value
        if id(value) not in own and (is_a(value, nn.Module, Optimizer) or _holds_tensors(value)):
            yield f"{name} (the variable)" if name in registered else name, value
        if depth < _MOST_DEPTH:
            children = itertools.islice(_children(value), _MOST_CHILDREN)
            pending += [(name + suffix, child, depth + 1) for suffix, child in children]


def _holds_tensors(value: Any) -> bool:
    if not is_a(value, dict, list, tuple) or not value:
        return False
    return all(is_a(x, Tensor) for x in (value.values() if is_a(value, dict) else value))


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    if is_a(value, dict):
        yield from ((f"[{k!r}]", x) for k, x in value.items() if is_a(k, str, int))
    elif is_a(value, list, tuple):
        yield from ((f"[{i}]", x) for i, x in enumerate(value))
    elif not str(type(value).__module__).startswith("ringmend.torch"):
        try:
            attributes = object.__getattribute__(value, "__dict__")
        except AttributeError:
            return
        for key, child in [*attributes.items()]:
            is_internal = is_a(value, nn.Module) and str(key).startswith("_")
            if is_a(child, Optimizer) or not (is_internal or is_a(value, Optimizer)):
                yield f".{key}", child
