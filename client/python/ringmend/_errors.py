"""The exceptions, and the status that each stands for."""

from collections.abc import Iterable


class Error(RuntimeError):
    """The base of every error but a bad argument, which is a ValueError or a TypeError."""

    __module__ = "ringmend"


class _Blaming(Error):
    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks: list[int] = list(ranks)


class PeerLostError(_Blaming):
    """The needed `ranks` died, froze, were cut off or had finished."""

    __module__ = "ringmend"


class TimeoutError(_Blaming):
    """`ranks` are alive, but never arrived."""

    __module__ = "ringmend"


class MismatchError(Error):
    """Ranks disagree about a call or a setting."""

    __module__ = "ringmend"


class EvictedError(Error):
    """This rank is out of the job. The call may or may not have completed on the others."""

    __module__ = "ringmend"


def from_status(code: str, text: bytes, ranks: list[int]) -> Exception:
    """The native module raises what this returns."""
    message = text.decode(errors="replace")
    match code:
        case "UNAVAILABLE":
            return PeerLostError(message, ranks)
        case "DEADLINE_EXCEEDED":
            return TimeoutError(message, ranks)
        case "FAILED_PRECONDITION":
            return MismatchError(message)
        case "ABORTED":
            return EvictedError(message)
        case "INVALID_ARGUMENT":
            return ValueError(message)
        case _:
            return Error(message)
