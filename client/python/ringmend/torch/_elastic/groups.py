"""The abort subgroups of one attempt."""

import contextlib
import operator
from collections.abc import Iterable
from typing import Any

import ringmend

_HANDSHAKE_TAG = 1


class AttemptGroups:
    """Keeps every group of an attempt, so that a rank that leaves the attempt can abort them all.

    That releases the ranks that wait for it in a group which has lost no member. They leave in
    turn, until all have.
    """

    def __init__(self) -> None:
        self._groups: list[ringmend.Group] = []

    def create(self, job: ringmend.Group, ranks: list[int]) -> ringmend.Group:
        group = job.subgroup(ranks, on_failure="abort")
        self._groups.append(group)
        return group

    def create_world(
        self, job: ringmend.Group, ranks: list[int], control: ringmend.Group
    ) -> ringmend.Group:
        """A group whose subgroups are kept here too. `control` is another one of `ranks`."""
        return _TrackedGroup(self.create(job, ranks), control, self._groups)

    def abort(self) -> None:
        for group in list(self._groups):
            with contextlib.suppress(ringmend.Error):  # The program may have closed it.
                group._native.abort_subgroup()

    def close(self) -> None:
        groups, self._groups = list(self._groups), []  # A Save's thread may remove its own.
        for group in reversed(groups):
            group.close()


class _TrackedGroup(ringmend.Group):
    """Stands in for `inner`, and adds the subgroups that torch makes of it to `groups`."""

    def __init__(
        self, inner: ringmend.Group, control: ringmend.Group, groups: list[ringmend.Group]
    ) -> None:
        vars(self).update(vars(inner))
        self._inner, self._control, self._groups = inner, control, groups

    def subgroup(self, ranks: Iterable[int], **options: Any) -> ringmend.Group:
        """Returns once all of `ranks` have made it, since a rank can abort only what it has."""
        first, *others = ranks = sorted(map(operator.index, ranks))
        group = self._inner.subgroup(ranks, **options)
        self._groups.append(group)
        signal = bytearray(1)
        if self.rank == first:
            for rank in others:
                self._control.recv(signal, rank, _HANDSHAKE_TAG)
            for rank in others:
                self._control.send(signal, rank, _HANDSHAKE_TAG)
        else:
            self._control.send(signal, first, _HANDSHAKE_TAG)
            self._control.recv(signal, first, _HANDSHAKE_TAG)
        return _TrackedGroup(group, self._control, self._groups)

    def close(self) -> None:
        self._inner.close()
        with contextlib.suppress(ValueError):
            self._groups.remove(self._inner)
