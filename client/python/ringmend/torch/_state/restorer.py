"""Restores a job's objects from a snapshot or a checkpoint, at any world size."""

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

import ringmend
from ringmend.torch._state.encoder import Encoder, Json
from ringmend.torch._state.objects import check_in_place
from ringmend.torch._state.optimizer_resharding import StoredOptimizer
from ringmend.torch._state.optimizers import kind_of
from ringmend.torch._state.reader import OWN, SHARED, Reader, Source, which_differ
from ringmend.torch._state.registry import Registry
from ringmend.torch._state.storable import Saved


class Restorer:
    """Every rank calls `restore`, after which the attributes hold what else was stored."""

    def __init__(self, registry: Registry, group: ringmend.Group) -> None:
        self.notes: Json = None
        self.everyones_notes: list[Json] = []
        self.generators: dict[str, Json] = {}
        self.changed_switches: set[str] = set()
        self._registry, self._group = registry, group

    def restore(self, source: Source, local: Encoder) -> None:
        """`local` has encoded this rank's objects."""
        rank, size = self._group.index, source.size
        owners = [rank] if rank < size else [rank % size, 0, size - 1]
        documents = source.documents([*map(SHARED.format, range(size)), *map(OWN.format, owners)])
        # The same list on every rank, and one with this rank's predecessor first.
        everyone = [
            *{id(x): x for x in (documents[SHARED.format(r)] for r in range(size))}.values()
        ]
        predecessor = documents[SHARED.format(rank % size)]
        shared = [predecessor, *(each for each in everyone if each is not predecessor)]
        own = documents[OWN.format(rank % size)]
        self.generators = self._generators_to_restore(
            source, [documents[OWN.format(r)] for r in owners]
        )
        reader = Reader(source, self._group, local, self.generators)
        self._check_names(reader, everyone)
        self.changed_switches = {switch for each in shared for switch in each["changed"]}
        self._restore_modules(reader, everyone, shared)
        self._restore_switches(source, shared if size != self._group.size else [predecessor])
        self._restore_the_rest(reader, shared, dict(own["objects"]))
        self.notes, self.everyones_notes = predecessor["notes"], [x["notes"] for x in everyone]

    def _generators_to_restore(self, source: Source, owners: list[Json]) -> dict[str, Json]:
        """A new rank copies only the generators that have the same state on all ranks."""
        states: dict[str, Json] = owners[0]["generators"]
        if source.size == 1:  # It had no other rank to differ from, so the ranks' seeds tell.
            differ = which_differ(
                self._group, [self._registry.first_seeds.get(name) for name in states]
            )
            distinct = {name for name, differs in zip(states, differ, strict=True) if differs}
        else:
            distinct = {
                k for k in states if any(x["generators"].get(k) != states[k] for x in owners)
            }
        if self._group.index < source.size:
            return states
        return {
            k: x
            for k, x in states.items()
            if k not in distinct or k not in self._registry.first_seeds
        }

    def _check_names(self, reader: Reader, everyone: list[Json]) -> None:
        kinds = ("modules", "optimizers", "tensors")
        stored = [name for each in everyone for kind in kinds for name, _ in each[kind]]
        stored += [name for each in everyone for name in each["names"]]
        roots = [*dict.fromkeys(name.partition(".")[0] for name in stored)]
        for name in reader.on_no_rank(roots, self._registry.names)[:1]:
            raise ValueError(
                f"{reader.source.label} has state called {name}, but job.steps was not given it: "
                f"pass it, or pass {name}=None to go on without that state"
            )
        registry = self._registry
        for name in (*registry.modules, *registry.optimizers, *registry.tensors, *registry.others):
            if name not in stored:
                raise ValueError(f"{reader.source.label} has no state called {name}")

    def _restore_modules(self, reader: Reader, everyone: list[Json], shared: list[Json]) -> None:
        def keys(documents: list[Json], kind: str) -> dict[str, dict[str, Json]]:
            merged: dict[str, dict[str, Json]] = {}
            for name, module in (pair for each in reversed(documents) for pair in each["modules"]):
                entries = module[kind] if kind == "entries" else ((x, None) for x in module[kind])
                merged.setdefault(name, {}).update(entries)
            return merged

        stored, buffers = keys(shared, "entries"), keys(shared, "buffers")
        for name, module in self._registry.modules.items():
            module.prune_as(stored[name])
        candidates = [f"{name}.{key}" for name, x in keys(everyone, "entries").items() for key in x]
        present = [
            f"{name}.{key}" for name, x in self._registry.modules.items() for key in x.state_keys()
        ]
        present += [key for key in candidates if key.partition(".")[0] in self._registry.left_out]
        orphans = set(reader.on_no_rank(candidates, present))
        plans = {}
        for name, module in self._registry.modules.items():
            new = [key for key in stored[name] if f"{name}.{key}" in orphans]
            new_buffers = [key for key in new if key in buffers[name]]
            unplaced = [key for key in new if key not in buffers[name]]
            plans[name] = module.plan(reader, stored[name], new_buffers, unplaced), new_buffers
        tensors = {name: node for each in reversed(shared) for name, node in each["tensors"]}
        for name in self._registry.tensors:
            reader.want_all(tensors[name])
        reader.read()
        for name, tensor in self._registry.tensors.items():
            check_in_place(name, tensor, reader.decode(tensors[name], tensor, name))
        taken = [
            f"{k}.{key}"
            for k, x in self._registry.modules.items()
            for key in x.load(reader, *plans[k])
        ]
        for key in reader.on_no_rank(sorted(orphans), taken)[:1]:
            raise _unbuilt(key, reader.source)

    def _restore_switches(self, source: Source, documents: list[Json]) -> None:
        on = {switch for each in documents for switch in each["switches"]}

        def applies(switch: str) -> bool:
            return source.is_from_this_job or switch in self.changed_switches

        for name, parameter in self._registry.parameters().items():
            if applies(switch := f"frozen {name}") and parameter.requires_grad == (switch in on):
                parameter.requires_grad = switch not in on
        for name, module in self._registry.submodules():
            if applies(switch := f"eval {name}"):
                module.training = switch not in on

    def _restore_the_rest(
        self, reader: Reader, shared: list[Json], objects: dict[str, Json]
    ) -> None:
        parameters = self._registry.parameters()
        names = {id(parameter): name for name, parameter in parameters.items()}
        loads = []
        for name, optimizer in self._registry.optimizers.items():
            keys = self._registry.keys_in(name, names)
            documents = [x for each in shared for key, x in each["optimizers"] if key == name]
            kind = documents[0].get("kind", kind_of(optimizer))  # Format 1 does not record it.
            if kind != kind_of(optimizer) and not reader.source.is_from_this_job:
                raise ValueError(
                    f"{name} is {kind_of(optimizer)} here, but {kind} in {reader.source.label}: "
                    f"pass it under another name, and {name}=None, to start it anew"
                )
            full_name = functools.partial(self._full_name, keys, parameters)
            stored = StoredOptimizer(documents, full_name)
            self._check_members(reader.source, name, stored, keys, parameters)
            loads.append(stored.plan(reader, name, optimizer, parameters))
        others = {k: x for k, x in self._registry.others.items() if not isinstance(x, Saved)}
        for name in others:
            if name not in objects:
                raise ValueError(f"{reader.source.label} has no state called {name}")
            reader.want_all(objects[name])
        reader.read()
        for load in loads:
            load()
        for name, own in others.items():
            check_in_place(name, own, reader.decode(objects[name], own, name, in_place=True))

    def _full_name(
        self, own_keys: list[str], parameters: Mapping[str, Tensor], document: Json, key: str
    ) -> str:
        if document["prefix"] is not None:
            return str(document["prefix"] + key)
        # Format 1 does not record the prefix.
        inferred = self._registry.common_prefix(own_keys) + key
        return key if inferred not in parameters and key in parameters else inferred

    def _check_members(
        self,
        source: Source,
        name: str,
        stored: StoredOptimizer,
        keys: list[str],
        parameters: Mapping[str, Tensor],
    ) -> None:
        """Restoring would undo an edit of the script that adds or removes a trained parameter."""
        if source.is_from_this_job:
            return
        for key in sorted(set(keys) ^ (stored.members.keys() & parameters.keys())):
            is_known = f"in {name} {key}" in self.changed_switches
            if not is_known and (source.records_switches or key in keys):
                places = ["here", f"in {source.label}"][:: 1 if key in keys else -1]
                raise ValueError(f"{name} updates {key} {places[0]}, but not {places[1]}")


def read_saved(source: Source, group: ringmend.Group, name: str, rank: int, known: object) -> Any:
    """A new copy of what that earlier rank had in a `Saved`. Every rank calls it, with any `rank`.

    A DTensor in it gets the mesh of one in `known`.
    """
    document = source.documents([OWN.format(rank)])[OWN.format(rank)]
    objects = dict(document["objects"])
    if name not in objects:
        raise ValueError(f"{source.label} was not written by this framework's trainer")
    local = Encoder(borrows_unknown=True)
    local.encode(known, "known")
    reader = Reader(source, group, local, document["generators"])
    reader.predecessor = rank
    reader.want_all(objects[name])
    reader.read()
    return reader.decode(objects[name]["state"])


def _unbuilt(key: str, source: Source) -> Exception:
    return ValueError(
        f"{source.label} has {key}, but no rank does: the function must build the model as it was "
        "at the step that it resumes from, which job.step tells"
    )
