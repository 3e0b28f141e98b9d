"""Serves the launcher until this process becomes a rank. See cli/launch/standbys.h."""

import contextlib
import io
import os
import socket
import struct
import sys
from collections.abc import Iterator

from .importer import Importer
from .program import Program
from .record import Record, Unfit
from .variables import assign

_LENGTH = struct.Struct("I")
_MOST_LIKELY_VICTIM = b"1000"


class _Launcher:
    """The socket, which arrives as standard input."""

    def __init__(self) -> None:
        self._socket = socket.socket(fileno=os.dup(0))
        self._socket.setblocking(True)
        _replace_input(os.open(os.devnull, os.O_RDONLY))

    def receive(self) -> tuple[list[str], int | None]:
        """The fields of a message, and the descriptor that came with it."""
        header, files, _, _ = socket.recv_fds(self._socket, _LENGTH.size, 1, socket.MSG_WAITALL)
        if not header:
            os._exit(0)
        message = self._socket.recv(_LENGTH.unpack(header)[0], socket.MSG_WAITALL)
        return os.fsdecode(message).split("\0"), files[0] if files else None

    def send(self, *fields: str) -> None:
        message = "\0".join(fields).encode(errors="replace")
        self._socket.sendall(_LENGTH.pack(len(message)) + message)

    def close(self) -> None:
        self._socket.close()


def serve(extends_path: bool) -> Program:
    """Returns once this process is a rank that has yet to run its program."""
    launcher = _Launcher()
    try:
        program = Program(extends_path)
        with _first_to_be_killed():
            _wait_for_rank(launcher, Importer(program))
    except (Unfit, Exception, SystemExit) as error:
        reason = str(error) if isinstance(error, Unfit) else f"it raised {error!r}"
        launcher.send("unfit", " ".join(reason.split()))
        os._exit(0)  # The libraries' exit handlers are meant for a rank.
    launcher.send("accepted")
    launcher.close()
    return program


def _wait_for_rank(launcher: _Launcher, importer: Importer) -> None:
    records: dict[int, Record] = {}
    while True:
        match launcher.receive():
            case ["record", rank], int(file):
                records[int(rank)] = Record.decode(os.pread(file, os.fstat(file).st_size, 0))
                os.close(file)
            case ["import"], _:
                importer.import_ahead(records)
                launcher.send("ready")
            case ["become", rank, *changes], stream:
                for name, is_set, value in (change.partition("=") for change in changes):
                    assign(name, value if is_set else None)
                importer.become(int(rank), records)
                if stream is not None:
                    _replace_input(stream)
                return


def _replace_input(file: int) -> None:
    os.dup2(file, 0)
    os.close(file)
    old = sys.stdin
    assert isinstance(old, io.TextIOWrapper)
    # A stream remembers whether its file can seek. Libraries may hold the object, so it stays.
    raw = open(0, "rb", closefd=False)  # noqa: SIM115
    raw.raw.name = "<stdin>"  # type: ignore[attr-defined]
    is_line_buffered = raw.isatty() and not old.write_through
    old.__init__(raw, old.encoding, old.errors, "\n", is_line_buffered, old.write_through)  # type: ignore[misc]


@contextlib.contextmanager
def _first_to_be_killed() -> Iterator[None]:
    """When the host runs out of memory, the kernel should take a standby before a rank."""

    def exchange(score: bytes) -> bytes:
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "r+b", 0) as file:
            before = file.read()
            file.write(score)
            return before
        return b"0"

    before = exchange(_MOST_LIKELY_VICTIM)
    yield
    exchange(before)
