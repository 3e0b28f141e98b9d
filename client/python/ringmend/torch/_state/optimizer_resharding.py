"""Restores an optimizer whose parameters other ranks may have had, or have sharded otherwise."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import Replicate

from ringmend.torch._compat.tensors import is_sharded
from ringmend.torch._state import shards
from ringmend.torch._state.encoder import Json, sharding_of, tensor_nodes
from ringmend.torch._state.optimizers import is_partitioned, load_optimizer, parameters_of
from ringmend.torch._state.reader import Reader


class _Member(NamedTuple):
    """A parameter as it was stored."""

    group_number: int
    settings: Json
    label: str | None  # Its entry in the group's `param_names`.


class StoredOptimizer:
    """Merges what the ranks have stored, with that of this rank's predecessor first.

    `full_name` turns a key of a document into the name of a parameter in the whole state.
    """

    def __init__(self, documents: list[Json], full_name: Callable[[Json, str], str]) -> None:
        self._first = documents[0]
        self.members: dict[str, _Member] = {}
        self._states: dict[str, list[Json]] = {}
        for document in documents:
            for number, group in enumerate(document["groups"]):
                labels = group["param_names"] or [None] * len(group["params"])
                for key, label in zip(group["params"], labels, strict=False):
                    member = _Member(number, group["settings"], label)
                    self.members.setdefault(full_name(document, key), member)
            for key, *state in document["by_parameter"]:
                self._states.setdefault(full_name(document, key), state)

    def plan(
        self, reader: Reader, name: str, optimizer: Any, parameters: Mapping[str, Tensor]
    ) -> Callable[[], None]:
        """Asks `reader` for the tensors, and returns a function that loads them once they are read.

        `parameters` are all of this rank's, by name.
        """
        groups = self._groups_of(optimizer, parameters)
        settings = [
            self.members[keys[0]].settings if keys else self._first["groups"][number]["settings"]
            for number, keys in enumerate(groups)
        ]
        keys = [key for group in groups for key in group]
        is_zero = is_partitioned(optimizer)
        # Which rank gets the parameters of a group that is yet to be added is not known.
        foreign = set(map(id, parameters_of(optimizer))) if is_zero else set()
        foreign -= set(map(id, parameters_of(optimizer.optim))) if is_zero else set()
        states = {
            position: self._states[key]
            for position, key in enumerate(keys)
            if key in self._states and id(parameters[key]) not in foreign
        }
        reader.want_all([self._first["rest"], settings])
        for position, (node, sharding) in states.items():
            for each in tensor_nodes(node):
                _want_state(reader, each, parameters[keys[position]], sharding)

        def load() -> None:
            state = reader.decode(self._first["rest"], path=name)
            for position, (node, _) in states.items():
                state["state"][position] = reader.decode(node, path=f"{name}.{keys[position]}")
            positions = iter(range(len(keys)))
            owns: list[Any] = [*optimizer.param_groups, *[{}] * len(groups)]
            for group, node, own in zip(groups, settings, owns, strict=False):
                entry = reader.decode(node, dict(own), f"{name}.param_groups")
                entry["params"] = [next(positions) for _ in group]
                labels = [self.members[key].label for key in group]
                if any(labels):
                    entry["param_names"] = labels
                state["param_groups"].append(entry)
            load_optimizer(optimizer, [[parameters[key] for key in x] for x in groups], state)
            for key in keys:
                parameters[
                    key
                ].grad = None  # A model made outside the function has the broken step's.

        return load

    def _groups_of(self, optimizer: Any, parameters: Mapping[str, Tensor]) -> list[list[str]]:
        """The optimizer's own groups, if they divide the parameters as the stored ones do."""
        names = {id(parameter): key for key, parameter in parameters.items()}
        own = [[names[id(x)] for x in group["params"]] for group in optimizer.param_groups]
        stored: list[list[str]] = [[] for _ in self._first["groups"]]
        for key, member in self.members.items():
            if key in parameters:
                stored += [[] for _ in range(member.group_number + 1 - len(stored))]
                stored[member.group_number].append(key)
        # The ranks of a pipeline may number their groups differently.
        wanted = {key for group in stored for key in group}
        is_same = wanted == {key for group in own for key in group}
        if is_same and (
            len(self._first["groups"]) != len(stored) or _is_uniform(own, self.members)
        ):
            return own
        return [
            own[number] if number < len(own) and set(own[number]) == set(group) else group
            for number, group in enumerate(stored)
        ]


def _is_uniform(groups: list[list[str]], members: Mapping[str, _Member]) -> bool:
    """Whether the parameters of each group were stored with the same settings."""
    return all(members[key].settings == members[x[0]].settings for x in groups for key in x)


def _want_state(reader: Reader, node: Json, parameter: Any, parameter_was: Json) -> None:
    """A tensor of a parameter's state is sharded as the parameter now is, if it was so before."""
    dtype, shape = reader.stored_layout(node)
    stored = node.get("sharding")
    like = None
    if stored == parameter_was and shape == parameter.shape and shape:
        like = parameter
    elif stored is not None and parameter_was is not None and not is_sharded(parameter):
        like = parameter.new_empty(shape)
    elif stored is not None and is_sharded(parameter):
        placements = _placements_for(shape, stored, parameter, parameter_was)
        like = shards.empty_dtensor(shape, dtype, parameter.device_mesh, placements)
    reader.want(node, like, may_fill=False)


def _placements_for(shape: tuple[int, ...], stored: Json, parameter: Any, was: Json) -> list[Any]:
    """For state such as Adafactor's, which has some of the parameter's dimensions reduced to 1."""
    is_unchanged = was is not None and was["placements"] == sharding_of(parameter)["placements"]
    if is_unchanged and stored["placements"] and len(stored["mesh"]) == parameter.device_mesh.ndim:
        return shards.placements_of(stored)
    sizes = shape if len(shape) == parameter.ndim else [None] * parameter.ndim
    return [
        x if hasattr(x, "dim") and sizes[x.dim] == parameter.shape[x.dim] else Replicate()
        for x in parameter.placements
    ]
