"""Turns the program's objects into named tensors, and restores them at any world size.

Modules, optimizers and tensors are *shared*: a name stands for one tensor in the whole job, which
ranks may shard, replicate or lack. The state of other objects, and the random generators, are each
rank's *own*. What is not a tensor is serialized into two more tensors for each rank.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed import tensor as dtensor
from torch.distributed.checkpoint.state_dict import _get_fqns
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from ringmend.torch._state import skeleton as _skeleton
from ringmend.torch._state.chunks import Chunk, LocalChunks
from ringmend.torch._state.generators import get_generators, set_generators

SHARED, OWN = "ringmend.shared.{}", "ringmend.own.{}"
_RESERVED_NAMES = ("ringmend", "step")


class Source(Protocol):
    """A recovery point that can be read. Every rank calls `read` at the same time."""

    step: int
    size: int  # The world size at which it was made.
    chunks: dict[str, list[Chunk]]

    def read(self, targets: Mapping[Chunk, Tensor]) -> None: ...


@dataclass
class Capture:
    chunks: dict[Chunk, Tensor]  # The program's own memory, not copies.
    serialized: dict[Chunk, Tensor]  # The two tensors whose lengths change from step to step.
    parameters: set[str]
    buffers: set[str]
    skeletons: dict[str, Any]


class State:
    def __init__(self, objects: Mapping[str, object], rank: int) -> None:
        self._rank = rank
        self._local = LocalChunks()
        self._modules: dict[str, list[nn.Module]] = {}
        self._optimizers: dict[str, Any] = {}
        self._tensors: dict[str, Tensor] = {}
        self._others: dict[str, Any] = {}
        self._generators: dict[str, Any] = {}
        # Without the prefixes of DDP, torch.compile and activation checkpointing.
        self._plain_name = functools.cache(lambda module, key: next(iter(_get_fqns(module, key))))
        for name, value in objects.items():
            self._register(name, value)

    def _register(self, name: str, value: Any) -> None:
        if name in _RESERVED_NAMES or "." in name:
            raise ValueError(f"{name!r} cannot be the name of a piece of state")
        modules = list(value) if isinstance(value, list | tuple) else [value]
        if modules and all(isinstance(module, nn.Module) for module in modules):
            if any(FullyShardedDataParallel.fsdp_modules(module) for module in modules):
                raise TypeError(f"{name} uses FullyShardedDataParallel: use fully_shard instead")
            self._modules[name] = modules
        elif isinstance(value, Tensor):
            self._tensors[name] = value
        elif not hasattr(value, "state_dict") or not hasattr(value, "load_state_dict"):
            raise TypeError(
                f"{name} is a {type(value).__name__}, but state must be a tensor, or have "
                "state_dict and load_state_dict"
            )
        else:
            (self._optimizers if hasattr(value, "param_groups") else self._others)[name] = value

    def _module_states(self) -> Iterator[tuple[str, nn.Module, dict[str, Any], dict[str, str]]]:
        """Each module's name, itself, its `state_dict`, and the plain name of each key in that."""
        for name, modules in self._modules.items():
            for module in modules:
                state = module.state_dict()
                yield name, module, state, {key: self._plain_name(module, key) for key in state}

    def _parameters(self) -> dict[int, tuple[str, str]]:
        """By id, the name of each parameter's owner and its name in that."""
        names = {id(tensor): (name, name) for name, tensor in self._tensors.items()}
        for name, modules in self._modules.items():
            for module in modules:
                for key, parameter in module.named_parameters():
                    names.setdefault(id(parameter), (name, self._plain_name(module, key)))
        return names

    def _names_in(self, name: str, known: dict[int, tuple[str, str]]) -> dict[str, Tensor]:
        """An optimizer's parameters, by names that do not depend on which of them a rank has."""
        parameters = [x for group in self._optimizers[name].param_groups for x in group["params"]]
        if not all(id(x) in known for x in parameters):
            raise ValueError(
                f"{name} updates a parameter that is in no module of the state: pass that module, "
                "or the parameter itself, to job.steps"
            )
        names = [known[id(x)] for x in parameters]
        several = len({owner for owner, _ in names}) > 1
        keys = [f"{owner}.{key}" if several else key for owner, key in names]
        if len(set(keys)) < len(keys):
            raise ValueError(f"{name} has two parameters of the same name")
        return dict(zip(keys, parameters, strict=True))

    def capture(self) -> Capture:
        tensors = dict(self._tensors)
        shared: dict[str, Any] = {name: {} for name in self._modules}
        for name, _, state, keys in self._module_states():
            for key, value in state.items():
                path = f"{name}.{keys[key]}"
                if not _is_same_memory(value, tensors.get(path)):  # Two stages may share a layer.
                    shared[name][keys[key]] = _skeleton.extract(value, path, tensors)
        known = self._parameters()
        parameters = {f"{owner}.{key}" for owner, key in known.values()} | set(self._tensors)
        buffers = {
            f"{name}.{self._plain_name(module, key)}"
            for name, modules in self._modules.items()
            for module in modules
            for key, _ in module.named_buffers()
        }
        for name, optimizer in self._optimizers.items():
            state = _with_names(optimizer.state_dict(), list(self._names_in(name, known)))
            shared[name] = _skeleton.extract(state, name, tensors)
        # Rank 0's tensors have the plain keys, under which torch's loader looks for them.
        prefix = OWN.format(self._rank) + "." if self._rank else ""
        others = {
            name: _skeleton.extract(other.state_dict(), name, tensors, prefix)
            for name, other in self._others.items()
        }
        own = {"objects": others, "generators": get_generators()}
        serialized = {
            key.format(self._rank): torch.frombuffer(
                bytearray(_skeleton.serialize(value)), dtype=torch.uint8
            )
            for key, value in ((SHARED, shared), (OWN, own))
        }
        chunks = self._local.of(tensors)
        return Capture(chunks, self._local.of(serialized), parameters, buffers, shared | others)

    def restore(self, source: Source) -> list[str]:
        """Returns the keys of the tensors that this rank has read."""
        reader = _Reader(source, self._local, self._rank)
        own = reader.own(self._rank % source.size)
        loads: list[Callable[[], object]] = []
        for name, tensor in self._tensors.items():
            reader.fill(name, tensor)
        for name, module, state, keys in self._module_states():
            for key, value in state.items():
                if isinstance(value, Tensor) and not key.endswith("_extra_state"):
                    reader.fill(f"{name}.{keys[key]}", value)
                else:
                    saved = reader.find(name, keys[key], lambda x, key=keys[key]: key in x)
                    state[key] = _skeleton.insert(saved[keys[key]], reader.make)
            loads.append(functools.partial(module.load_state_dict, state))
        known = self._parameters()
        for name, optimizer in self._optimizers.items():
            state = _optimizer_state(name, optimizer, self._names_in(name, known), reader)
            loads.append(functools.partial(_load_optimizer, optimizer, state))
        for name, other in self._others.items():
            if name not in own["objects"]:
                raise ValueError(f"the recovery point has no state called {name}")
            state = _skeleton.insert(own["objects"][name], _maker_for(name, other, reader))
            loads.append(functools.partial(other.load_state_dict, state))
        source.read(self._local.of(reader.targets))
        for load in loads:
            load()

        self._generators = own["generators"]
        if self._rank >= source.size:
            # A rank that is new takes only the generators that the ranks keep in step.
            first, last = (reader.own(rank)["generators"] for rank in (0, source.size - 1))
            self._generators = {k: v for k, v in first.items() if v == last.get(k)}
        self.restore_generators()
        return list(reader.targets)

    def restore_generators(self) -> None:
        set_generators(self._generators)

    def is_shared(self, key: str) -> bool:
        name = key.partition(".")[0]
        return name in self._modules or name in self._optimizers


def _is_same_memory(*values: object) -> bool:
    first, second = (x._local_tensor if isinstance(x, DTensor) else x for x in values)
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return False
    return first.data_ptr() == second.data_ptr()


class _Reader:
    """Reads the skeletons of a recovery point, and collects the tensors that are to be filled."""

    def __init__(self, source: Source, local: LocalChunks, rank: int) -> None:
        self.targets: dict[str, Tensor] = {}
        self.chunks = source.chunks
        size = source.size
        # This rank's predecessor comes first, since it is the likeliest to have had the same keys.
        self._shared = [SHARED.format((rank + i) % size) for i in range(size)]
        owners = [rank] if rank < size else [rank % size, 0, size - 1]
        data = {key: self._empty(key) for key in [*self._shared, *map(OWN.format, owners)]}
        source.read(local.of(data))
        self._load = functools.cache(lambda k: _skeleton.deserialize(data[k].numpy().tobytes()))

    def own(self, rank: int) -> Any:
        return self._load(OWN.format(rank))

    def find(self, name: str, subject: str, has_subject: Callable[..., object]) -> Any:
        """The skeleton of the shared state `name`, from a rank that had `subject` in it."""
        for skeletons in map(self._load, self._shared):
            if name in skeletons and has_subject(skeletons[name]):
                return skeletons[name]
        raise ValueError(f"the recovery point has no {subject} in {name}")

    def saved(self, key: str) -> Chunk:
        if key not in self.chunks:
            raise ValueError(f"the recovery point has no tensor called {key}")
        return self.chunks[key][0]

    def fill(self, key: str, tensor: Tensor) -> Tensor:
        saved = self.saved(key)
        if (saved.torch_dtype, saved.shape) != (tensor.dtype, tuple(tensor.shape)):
            raise ValueError(
                f"{key} is {str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)} here, "
                f"but {saved.dtype}{list(saved.shape)} in the recovery point"
            )
        return self.targets.setdefault(key, tensor)

    def make(self, _kind: str, key: str) -> Tensor:
        return self.fill(key, self._empty(key))

    def _empty(self, key: str) -> Tensor:
        saved = self.saved(key)
        return torch.empty(saved.shape, dtype=saved.torch_dtype, device="cpu")


def _maker_for(name: str, other: Any, reader: _Reader) -> Callable[[str, str], Tensor]:
    """Only the object itself knows how its DTensors are sharded now, so it is asked if need be."""

    @functools.cache
    def current() -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        _skeleton.extract(other.state_dict(), name, tensors)
        return tensors

    def make(kind: str, key: str) -> Tensor:
        if kind != _skeleton.DTENSOR:
            return reader.make(kind, key)
        if key not in current():
            raise ValueError(f"{key} is a DTensor, so it must exist before it can be restored")
        return reader.fill(key, current()[key])

    return make


def _with_names(state: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """An optimizer's `state_dict` with names for positions, as get_optimizer_state_dict gives."""
    groups = [
        {k: [names[i] for i in v] if k == "params" else v for k, v in group.items()}
        for group in state["param_groups"]
    ]
    values = {names[i] if isinstance(i, int) else i: x for i, x in state["state"].items()}
    return {**state, "state": values, "param_groups": groups}


def _optimizer_state(
    name: str, optimizer: Any, parameters: dict[str, Tensor], reader: _Reader
) -> dict[str, Any]:
    """A `state_dict` for this rank's parameters, which other ranks may have had before."""

    indexes: dict[int, dict[str, Any]] = {}  # By id of a skeleton, each parameter's group in it.

    def group_of(key: str, skeleton: Any) -> Any:
        if id(skeleton) not in indexes:
            groups = skeleton["param_groups"]
            indexes[id(skeleton)] = {each: group for group in groups for each in group["params"]}
        return indexes[id(skeleton)].get(key)

    first = reader.find(name, "state", lambda _: True)
    named = {key for group in first["param_groups"] for key in group["params"]}
    state = _skeleton.insert({**first, "state": {}, "param_groups": []}, reader.make)
    for key in first["state"].keys() - named:  # State that belongs to no parameter.
        state["state"][key] = _skeleton.insert(first["state"][key], reader.make)
    rows = enumerate(parameters.items())
    for number, own_group in enumerate(optimizer.param_groups):
        saved_group = (first["param_groups"][number:] or [own_group])[0]
        positions = []
        for _ in own_group["params"]:
            position, (key, parameter) = next(rows)
            skeleton = reader.find(name, key, functools.partial(group_of, key))
            saved_group = group_of(key, skeleton)
            positions.append(position)
            if key in skeleton["state"]:
                make = functools.partial(_make_like, parameter, reader)
                state["state"][position] = _skeleton.insert(skeleton["state"][key], make)
        group = _skeleton.insert({**saved_group, "params": positions}, reader.make)
        if "param_names" in own_group:
            group["param_names"] = own_group["param_names"]
        state["param_groups"].append(group)
    return dict(state)


def _make_like(parameter: Tensor, reader: _Reader, kind: str, key: str) -> Tensor:
    """A tensor for an optimizer's state, sharded as its parameter now is."""
    saved = reader.saved(key)
    if saved.shape and saved.shape == tuple(parameter.shape) and kind != _skeleton.ARRAY:
        return reader.fill(key, torch.empty_like(parameter.detach(), dtype=saved.torch_dtype))
    if kind != _skeleton.DTENSOR or not isinstance(parameter, DTensor):
        return reader.make(kind, key)
    # Such as Adafactor's, which has some of the parameter's dimensions reduced to 1.
    sizes = dict(enumerate(saved.shape)) if len(saved.shape) == parameter.ndim else {}
    kept = [sizes.get(dim) == size for dim, size in enumerate(parameter.shape)]
    placements = [
        x if isinstance(x, dtensor.Shard) and kept[x.dim] else dtensor.Replicate()
        for x in parameter.placements
    ]
    mesh = parameter.device_mesh
    tensor = dtensor.empty(
        saved.shape, dtype=saved.torch_dtype, device_mesh=mesh, placements=placements
    )
    return reader.fill(key, tensor)


def _load_optimizer(optimizer: Any, state: dict[str, Any]) -> None:
    optimizer.load_state_dict(state)
    parameters = [x for group in optimizer.param_groups for x in group["params"]]
    for position, parameter in enumerate(parameters):
        parameter.grad = None  # A model made outside the function has the broken step's.
        # load_state_dict converts state to the type of its parameter, which may round it.
        for name, saved in state["state"].get(position, {}).items():
            loaded = optimizer.state[parameter].get(name)
            both = isinstance(saved, Tensor) and isinstance(loaded, Tensor)
            if both and loaded.dtype != saved.dtype:
                optimizer.state[parameter][name] = saved.to(loaded.device)
