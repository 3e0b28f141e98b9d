"""State that differs between ranks, of which the other ranks keep a copy for a replacement."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import ringmend
from ringmend.torch._backend.exchange import all_gather_bytes
from ringmend.torch._state.encoder import KeepingIdentity
from ringmend.torch._state.generators import global_generators
from ringmend.torch._state.objects import check_in_place
from ringmend.torch._state.packing import Packed


class RankState:
    """The global random generators and `parts`, as each rank had them before its latest step.

    A generator whose state is the same on all ranks is *in lockstep*. The program may rely on that,
    so a replacement takes its present state from a donor, and not the lost rank's older one.
    """

    def __init__(
        self, rank: int, parts: Sequence[object], elsewhere: Callable[[], Collection[int]]
    ) -> None:
        """`elsewhere` gives the ids of the objects that a replacement receives by other means."""
        self._elsewhere = elsewhere
        self._rank = rank
        self._declared = {f"per_rank[{i}]": part for i, part in enumerate(parts)}
        self._packed: dict[int, dict[str, bytes]] = {}  # By rank, then by the name of the part.
        self._in_lockstep: dict[int, list[str]] = {}  # By rank.

    def _parts(self) -> dict[str, Any]:
        # The generators come last, because a loader may draw from them while it is restored.
        return {**self._declared, **global_generators()}

    def _pack(self) -> dict[str, bytes]:
        elsewhere = self._elsewhere() if self._declared else ()
        return {
            name: Packed.of(KeepingIdentity(x), elsewhere).to_bytes()
            for name, x in self._parts().items()
        }

    def changes(self) -> bytes:
        """This rank's parts that have changed since the last `exchange`. Empty if none has."""
        known = self._packed.get(self._rank, {})
        changed = {name: data for name, data in self._pack().items() if data != known.get(name)}
        return Packed.of(changed).to_bytes() if changed else b""

    def exchange(self, peers: ringmend.Group, changes: bytes) -> None:
        """Gives every peer each peer's `changes`."""
        present = all_gather_bytes(peers, changes)
        for rank, data in present.items():
            if data:
                self._packed.setdefault(rank, {}).update(Packed.from_bytes(data).decode({}))
        own = self._packed[self._rank]
        if len(present) > 1 or self._rank not in self._in_lockstep:  # One rank has no comparison.
            in_lockstep = [
                name
                for name in global_generators()
                if all(self._packed[rank].get(name) == own.get(name) for rank in present)
            ]
            self._in_lockstep.update(dict.fromkeys(present, in_lockstep))

    def capture(self) -> dict[str, Any]:
        return {
            "declared": len(self._declared),
            "packed": self._packed,
            "in_lockstep": self._in_lockstep,
            "donor": self._pack(),
            "donor_in_lockstep": self._in_lockstep.get(self._rank, []),
        }

    def install(self, state: dict[str, Any]) -> None:
        """Takes on what a donor has captured. A rank that is new to the job keeps its own parts."""
        own, theirs = len(self._declared), state["declared"]
        if own != theirs:
            raise ringmend.MismatchError(
                f"the length of per_rank is {own} on this replacement, but {theirs} in the job"
            )
        self._packed, self._in_lockstep = state["packed"], state["in_lockstep"]
        in_lockstep = self._in_lockstep.get(self._rank, state["donor_in_lockstep"])
        for name, part in self._parts().items():
            source = state["donor"] if name in in_lockstep else self._packed.get(self._rank, {})
            if name in source:
                check_in_place(
                    name, part, Packed.from_bytes(source[name]).decode(part, self._elsewhere())
                )
        self._packed.pop(self._rank, None)  # So that the next exchange carries every part.
