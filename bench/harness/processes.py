"""Real processes that do not outlive the benchmark."""

import json
import os
import secrets
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

BIN = Path(__file__).resolve().parents[2] / "build" / "bin"
RINGMEND = str(BIN / "ringmend")
PATIENCE = 300.0  # Seconds. It ends a hang, and is far beyond anything that is measured.
DIES_WITH_PARENT = ["setpriv", "--pdeathsig", "KILL"]

Process = subprocess.Popen[bytes]


class BenchError(Exception):
    """A process failed, hung or gave a wrong result."""


def json_lines_of(command: Sequence[str]) -> list[dict[str, Any]]:
    """Runs `command` to its end."""
    result = subprocess.run(
        [*DIES_WITH_PARENT, *command],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    if result.returncode != 0:
        raise BenchError(f"{' '.join(command)} failed:\n{result.stdout}{result.stderr}")
    return [json.loads(line) for line in result.stdout.splitlines()]


class Processes(ExitStack):
    """Kills what it has started when its block ends."""

    def start(
        self, command: Sequence[str], variables: Mapping[str, str], **streams: Any
    ) -> Process:
        process = subprocess.Popen(
            [*DIES_WITH_PARENT, *command], env={**os.environ, **variables}, bufsize=0, **streams
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def reserve_port(self) -> int:
        """A port on which a server may listen, and that no outgoing connection will take."""
        holder = self.enter_context(socket.socket())
        holder.bind(("127.0.0.1", 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return int(holder.getsockname()[1])

    def plan_job(self, ranks: int) -> list[dict[str, str]]:
        """The variables of each worker of a new job on this host."""
        peers = ",".join(f"127.0.0.1:{self.reserve_port()}" for _ in range(ranks))
        return job_variables(ranks, peers)

    def start_daemon(
        self, variables: Mapping[str, str], **streams: Any
    ) -> tuple[Process, dict[str, str]]:
        """Also returns the variables that lead a trainer to it."""
        name = f"@ringmend-bench-{secrets.token_hex(8)}"
        daemon = self.start([RINGMEND, "worker", "--socket", name], variables, **streams)
        return daemon, {"RINGMEND_WORKER": f"unix:{name}"}


def job_variables(ranks: int, peers: str) -> list[dict[str, str]]:
    shared = {"RINGMEND_PEERS": peers, "RINGMEND_TOKEN": secrets.token_hex(32)}
    return [{**shared, "RINGMEND_RANK": str(rank)} for rank in range(ranks)]
