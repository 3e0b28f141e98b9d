"""One operation on storage by all ranks, which all see succeed or fail."""

import errno
from collections.abc import Callable
from typing import Any

import ringmend
from ringmend.torch._backend.exchange import all_gather_json
from ringmend.torch._elastic.checkpoint.checksums import DamageError
from ringmend.torch._elastic.checkpoint.storage import Storage

# The job's `timeout` is for steps. One rank's storage may rightly take much longer than another's.
_SLOWEST_RANK_SECONDS = 3600.0


class StorageFailure(Exception):
    """The first rank's error. Its `kind` is "passing", "lasting", "full", "damage" or "final"."""

    def __init__(self, kind: str, text: str, rank: int) -> None:
        super().__init__(text)
        self.kind, self.rank = kind, rank


def together(group: ringmend.Group, storage: Storage, action: Callable[[], Any]) -> list[Any]:
    """Runs `action` on each member, and returns their results, which must be JSON."""
    result = failure = None
    try:
        result = action()
    except DamageError as error:
        failure = ["damage", str(error)]
    except OSError as error:
        kind = "lasting" if storage.is_lasting(error) else "passing"
        failure = ["full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else kind, str(error)]
    except ringmend.Error as error:
        failure = ["final", str(error)]
    except Exception as error:  # The other ranks must not be left waiting, even for a defect.
        failure = ["lasting", f"{type(error).__name__}: {error}"]
    outcomes = all_gather_json(group, [result, failure], _SLOWEST_RANK_SECONDS)
    for rank, (_, failure) in zip(group.members, outcomes, strict=True):
        if failure is not None:
            raise StorageFailure(failure[0], failure[1], rank)
    return [result for result, _ in outcomes]


def by_leader(group: ringmend.Group, storage: Storage, action: Callable[[], Any]) -> Any:
    """Like `together`, but only the lowest member runs `action`."""
    return together(group, storage, action if group.index == 0 else lambda: None)[0]
