"""What is recorded of the live objects: their rates, and a digest and samples of each tensor."""

import functools
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.optim import Optimizer

from ringmend._drill.rank.objects import is_a
from ringmend._drill.records import PARAMETERS, Summary
from ringmend.torch._compat.tensors import is_sharded, local_part
from ringmend.torch._state.objects import is_optimizer

_SAMPLES = 64


def readable_part(tensor: Tensor) -> Tensor | None:
    """This rank's elements, unless they are not stored as a plain array."""
    part = local_part(tensor)
    if type(part) not in (Tensor, nn.Parameter) or part.layout != torch.strided:
        return None
    return None if part.is_meta or part.is_nested or part.is_quantized else part.detach()


def bytes_in(part: Tensor) -> np.ndarray:
    flat = part.resolve_conj().cpu().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()


class Summaries:
    """A tensor that several objects hold is recorded once, and a registered object names it."""

    def __init__(self, registered: Mapping[str, Any], others: Mapping[str, Any]) -> None:
        self.rates: dict[str, float] = {}
        self.tensors: dict[str, dict[str, Summary]] = {}
        self._seen: dict[int, tuple[str, Tensor]] = {}  # Holding a tensor keeps its id taken.
        self._memory: set[tuple[int, torch.Size]] = set()
        self._groups: set[int] = set()
        objects = {**registered, **others}
        for name, value in objects.items():
            if is_a(value, nn.Module):
                self._add_module(name, value)
        shapes = {x.shape for _, x in self._seen.values()}
        shapes |= {local_part(x).shape for _, x in self._seen.values()}
        for name, value in objects.items():
            if is_a(value, dict, list, tuple):
                self._add_copy_of_weights(name, value, shapes)
            elif is_a(value, Optimizer) or (name in registered and is_optimizer(value)):
                self._add_optimizer(name, value)
        # When several differ in one step, one that is not registered is the likely cause.
        self.tensors = {x: self.tensors[x] for x in (*others, *registered) if x in self.tensors}

    def _add(self, owner: str, name: str, kind: str, tensor: Any) -> None:
        part = readable_part(tensor) if isinstance(tensor, Tensor) else None
        if part is None or id(tensor) in self._seen:
            return
        self._seen[id(tensor)] = name, tensor
        if part.numel() and (part.data_ptr(), part.shape) in self._memory:
            return
        self._memory.add((part.data_ptr(), part.shape))
        self.tensors.setdefault(owner, {})[name] = Summary(
            kind=kind,
            digest=xxhash.xxh3_64_hexdigest(bytes_in(part).data),
            epsilon=torch.finfo(part.dtype).eps if part.is_floating_point() else 0.0,
            samples=_samples(tensor, part),
        )

    def _add_module(self, owner: str, module: nn.Module) -> None:
        try:
            state = module.state_dict(keep_vars=True)  # This makes FSDP show its shards.
        except Exception:  # One that is not registered may be unfinished, or taken apart.
            return
        for key, parameter in module.named_parameters():
            self._add(owner, f"{owner}.{key}", PARAMETERS, parameter)
        for key, buffer in module.named_buffers():
            if key in state:  # The others are caches.
                self._add(owner, f"{owner}.{key}", "buffers", buffer)

    def _add_copy_of_weights(self, owner: str, tensors: Any, shapes: set[torch.Size]) -> None:
        """Such as a moving average. Their shapes tell its tensors from a batch, or from losses."""
        items = dict(tensors if is_a(tensors, dict) else enumerate(tensors))
        if all(x.shape in shapes for x in items.values()) and any(
            x.ndim > 1 and x.is_floating_point() for x in items.values()
        ):
            for number, (key, tensor) in enumerate(items.items()):
                name = f"{owner}[{key if is_a(key, str, int) else number!r}]"
                self._add(owner, name, PARAMETERS, tensor)

    def _add_optimizer(self, owner: str, optimizer: Any) -> None:
        for number, group in enumerate(getattr(optimizer, "param_groups", ())):
            if id(group) in self._groups:  # A wrapper shows those of the optimizer in it.
                continue
            self._groups.add(id(group))
            path = f"{owner}.param_groups[{number}]"
            for key, value in group.items():
                self._add_rate(f"{path}[{key!r}]", value)
            for i, parameter in enumerate(group["params"]):
                self._add(owner, f"{path}['params'][{i}]", PARAMETERS, parameter)
                name = self._seen.get(id(parameter), (str(i),))[0]
                for key, value in getattr(optimizer, "state", {}).get(parameter, {}).items():
                    self._add(owner, f"{owner}.state[{name}][{key!r}]", str(key), value)

    def _add_rate(self, name: str, value: Any) -> None:
        if isinstance(value, tuple):
            for i, each in enumerate(value):
                self._add_rate(f"{name}[{i}]", each)
        elif isinstance(value, numbers.Real) or (type(value) is Tensor and value.numel() == 1):
            self.rates[name] = float(value)


@functools.cache
def _places(shape: tuple[int, ...]) -> np.ndarray:
    """One row of coordinates for each sample."""
    count = int(np.prod(shape))
    flat = np.random.default_rng(0).choice(count, min(count, _SAMPLES), replace=False)
    return np.stack(np.unravel_index(flat, shape), axis=1)


def _samples(tensor: Any, part: Tensor) -> list[float | None]:
    if not tensor.numel() or any(x.is_partial() for x in getattr(tensor, "placements", ())):
        return []
    part = torch.atleast_1d(part.real if part.is_complex() else part)
    places = _places(tuple(tensor.shape) or (1,))
    if is_sharded(tensor) and tensor.ndim and part.numel():
        chunks = tensor.__create_chunk_list__()
        if len(chunks) != 1:
            return []
        places = places - np.array(chunks[0].offsets)
    samples = np.full(len(places), None, object)
    if part.numel():
        is_own = ((places >= 0) & (places < np.array(part.shape))).all(axis=1)
        samples[is_own] = part[tuple(torch.from_numpy(places[is_own].T))].cpu().double().tolist()
    return list(samples)
