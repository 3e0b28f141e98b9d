"""What the layers above the backend build from a group's calls."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

import ringmend

T = TypeVar("T")


def retry_after_peer_loss(
    call: Callable[[], T], tries: int, may_retry: Callable[[ringmend.PeerLostError], bool]
) -> T:
    """Calls `call` up to `tries` times, for as long as `may_retry` accepts its error."""
    for _ in range(tries - 1):
        try:
            return call()
        except ringmend.PeerLostError as error:
            if not may_retry(error):
                raise
    return call()


def tries_for(group: ringmend.Group) -> int:
    """Enough for a call that fails once or twice for each member that is lost."""
    return 2 * group.size + 2


def on_any_rank(group: ringmend.Group, flag: bool) -> bool:
    flags = bytearray([flag])
    group.all_reduce(flags, "max")
    return bool(flags[0])


def all_gather_bytes(
    group: ringmend.Group, data: bytes, timeout: float | None = None
) -> dict[int, bytes]:
    """Each member's `data`, by rank. The lengths may differ.

    It is made of all-reduces, which unlike an all-gather finish when a member is lost.
    """
    lengths = np.zeros(group.members[-1] + 1, np.int64)
    lengths[group.rank] = len(data)
    members = group.all_reduce(lengths, timeout=timeout).members
    ends = np.cumsum(lengths).tolist()
    starts = [0, *ends]
    whole = bytearray(ends[-1])
    whole[starts[group.rank] : ends[group.rank]] = data
    if whole:
        members = group.all_reduce(whole, "max").members
    return {rank: bytes(whole[starts[rank] : ends[rank]]) for rank in members}


def all_gather_json(group: ringmend.Group, value: Any, timeout: float | None = None) -> list[Any]:
    """Each member's `value`, in the order of `group.members`."""
    return [*map(json.loads, all_gather_bytes(group, json.dumps(value).encode(), timeout).values())]
