"""All state of a job, captured on each rank and restored at any world size.

Modules, optimizers, tensors and DTensors are *shared*: a name stands for one thing in the whole
job, which ranks may shard, replicate or lack. All else is each rank's *own*, and so is a buffer or
a plain tensor whose values differ between ranks. What is not a tensor goes into two JSON
*documents* for each rank, one of either kind, which are stored as tensors of bytes.
"""

import itertools
import json
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

import ringmend
from ringmend.torch._compat.tensors import is_sharded
from ringmend.torch._state import generators
from ringmend.torch._state.aliases import address_of
from ringmend.torch._state.chunks import Chunk, chunks_of
from ringmend.torch._state.encoder import Json
from ringmend.torch._state.modules import is_dense
from ringmend.torch._state.optimizers import parameters_of
from ringmend.torch._state.reader import OWN, SHARED, Source, own_key
from ringmend.torch._state.registry import GLOBAL_GENERATOR, Encoded, Registry
from ringmend.torch._state.restorer import Restorer


@dataclass
class Capture:
    """One rank's state. The tensors are the program's own memory, not copies."""

    shared: dict[Chunk, Tensor]  # Ranks that hold the same chunk hold the same values.
    parameters: set[str]  # The keys in `shared` that are parameters.
    comparable: dict[str, Tensor]  # Each is shared if all ranks have the same values.
    own: dict[Chunk, Tensor]  # With the two documents.
    digests: dict[str, int]  # Of each `state_dict` among the other objects, without its tensors.


class JobState:
    """`unreduced` has the ids of parameters whose gradients the ranks do not average.

    `earlier` is the state whose place this one takes, in the same process.
    """

    def __init__(
        self,
        registry: Registry,
        group: ringmend.Group,
        unreduced: Collection[int] = (),
        earlier: "JobState | None" = None,
    ) -> None:
        self.notes: Json = None  # The caller's own, which are kept with the objects.
        self.everyones_notes: list[Json] = []  # Those that were restored, of all earlier ranks.
        self._unreduced = unreduced
        self.registry, self._group = registry, group
        self._generators: dict[str, Json] = {}  # Those that were restored.
        self._may_borrow: set[str] | None = None
        self._shared_names: set[str] = set()  # Those of the tensors in the latest capture.
        # A checkpoint restores only the switches that training has changed, so that it does not
        # undo an edit of the script.
        self._switches = registry.current_switches(registry.parameters())
        self._changed_switches: set[str] = earlier._changed_switches if earlier else set()

    def capture(self, is_after_break: bool = False) -> Capture:
        """With `is_after_break`, code that follows the loop may have run since the last call.

        The modules' training flags then count as unchanged, and other changes of structure raise.
        """
        encoded = self.registry.encode()
        encoder, shared, own = encoded.encoder, encoded.shared, encoded.own
        if self._may_borrow is None:
            self._may_borrow = set(encoder.borrowed)
        for key in sorted(encoder.borrowed.keys() - self._may_borrow)[:1]:
            raise TypeError(
                f"{encoder.borrowed[key]}, which it was not before the first step, so it could not "
                "be restored: only the program itself can make one, before it registers its state"
            )
        switches = self.registry.current_switches(encoded.parameters)
        if is_after_break:
            switches ^= {each for each in switches ^ self._switches if each.startswith("eval ")}
            if switches != self._switches or not self._shared_names <= encoder.tensors.keys():
                raise ValueError("the model or an optimizer has been changed")
        self._shared_names = set(itertools.islice(encoder.tensors, encoded.first_of_others))
        self._changed_switches |= switches ^ self._switches
        self._switches = switches
        shared |= {"switches": sorted(switches), "changed": sorted(self._changed_switches)}
        capture = self._classify(encoded)
        for key, document in ((SHARED, {**shared, "notes": self.notes}), (OWN, own)):
            data = np.frombuffer(bytearray(json.dumps(document).encode()), np.uint8)
            capture.own |= chunks_of(key.format(self._group.index), torch.from_numpy(data))
        return capture

    def _classify(self, encoded: Encoded) -> Capture:
        trained = {id(x) for each in self.registry.optimizers.values() for x in parameters_of(each)}
        # A `state_dict` has other objects with the same memory.
        parameters = {
            address_of(x)
            for x in encoded.parameters.values()
            if (isinstance(x, nn.Parameter) or id(x) in trained) and is_dense(x)
        }
        drifting = self._drifting(encoded)
        digests = {
            name: xxhash.xxh3_64_intdigest(json.dumps(node).encode()) >> 2
            for name, node in encoded.encoder.state_dicts.items()
            if name in self.registry.stateful
        }
        capture = Capture({}, set(), {}, {}, digests)
        for position, (name, tensor) in enumerate(encoded.encoder.tensors.items()):
            if position >= encoded.first_of_others and not is_sharded(tensor):
                capture.own |= chunks_of(own_key(self._group.index, name), tensor)
            elif drifting and address_of(tensor) in drifting:
                capture.comparable[name] = tensor
            elif position >= encoded.first_of_optimizers:
                capture.shared |= chunks_of(name, tensor)
            elif (is_parameter := address_of(tensor) in parameters) or type(tensor) is not Tensor:
                capture.shared |= chunks_of(name, tensor)
                capture.parameters.update([name] if is_parameter else [])
            else:
                capture.comparable[name] = tensor
        return capture

    def _drifting(self, encoded: Encoded) -> set[int]:
        """The addresses of parameters that were thawed inside DDP, and of their state."""
        thawed = [
            x
            for name, x in encoded.parameters.items()
            if id(x) in self._unreduced and f"frozen {name}" in self._changed_switches
        ]
        states = [getattr(each, "state", {}) for each in self.registry.optimizers.values()]
        values = [x for state in states for key in thawed for x in state.get(key, {}).values()]
        return {address_of(x) for x in (*thawed, *values) if is_dense(x)}

    def restore(self, source: Source) -> None:
        local = self.registry.encode().encoder
        self._may_borrow = set(local.borrowed)
        restorer = Restorer(self.registry, self._group)
        restorer.restore(source, local)
        self.notes, self._generators = restorer.notes, restorer.generators
        self.everyones_notes = restorer.everyones_notes
        self._switches = self.registry.current_switches(self.registry.parameters())
        self._changed_switches = restorer.changed_switches
        self.restore_generators()

    def restore_generators(self) -> None:
        if GLOBAL_GENERATOR.format("cuda") in self._generators and torch.cuda.is_available():
            torch.cuda.init()
        for name, generator in generators.global_generators().items():
            if stored := self._generators.get(GLOBAL_GENERATOR.format(name)):
                generators.restore(generator, stored)
