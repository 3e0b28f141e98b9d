"""Starts a job's processes, and makes sure that none outlives the test or the benchmark."""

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
TIMEOUT_SECONDS = 300.0  # Only ends a hang: it is far above any measured time.
DIES_WITH_PARENT = ["setpriv", "--pdeathsig", "KILL"]

Process = subprocess.Popen[bytes]


class JobError(Exception):
    """A process failed, hung or gave a wrong result."""


def json_lines_of(command: Sequence[str]) -> list[dict[str, Any]]:
    """Runs `command`, and parses each line of its output as JSON."""
    result = subprocess.run(
        [*DIES_WITH_PARENT, *command],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    if result.returncode != 0:
        raise JobError(f"{' '.join(command)} failed:\n{result.stdout}{result.stderr}")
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

    def run_ranks(self, ranks: Sequence[tuple[list[str], dict[str, str]]]) -> list[dict[str, Any]]:
        """Runs each rank's command with its variables, and returns rank 0's JSON lines."""
        processes = [self.start(*rank, stdout=subprocess.PIPE) for rank in ranks]
        outputs = [process.communicate(timeout=TIMEOUT_SECONDS)[0] for process in processes]
        if any(process.returncode for process in processes):
            raise JobError(f"{' '.join(ranks[0][0])} failed on {len(ranks)} ranks")
        return [json.loads(line) for line in outputs[0].splitlines()]

    def reserve_port(self) -> int:
        """A port on which a server may listen, and that no outgoing connection will take."""
        holder = self.enter_context(socket.socket())
        holder.bind(("127.0.0.1", 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return int(holder.getsockname()[1])

    def plan_job(self, ranks: int, peers: Sequence[str] = ()) -> list[dict[str, str]]:
        """The variables of each worker of a new job. By default its peers are on loopback."""
        peers = peers or [f"127.0.0.1:{self.reserve_port()}" for _ in range(ranks)]
        shared = {"RINGMEND_PEERS": ",".join(peers), "RINGMEND_TOKEN": secrets.token_hex(32)}
        return [{**shared, "RINGMEND_RANK": str(rank)} for rank in range(ranks)]

    def start_daemon(
        self, variables: Mapping[str, str], **streams: Any
    ) -> tuple[Process, dict[str, str]]:
        """Returns the daemon, and the variables with which a trainer connects to it."""
        name = f"@ringmend-bench-{secrets.token_hex(8)}"
        daemon = self.start([RINGMEND, "worker", "--socket", name], variables, **streams)
        return daemon, {"RINGMEND_WORKER": f"unix:{name}"}
