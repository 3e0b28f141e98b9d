"""A job of bench_rank processes that bench/check drives through their standard input and output."""

import json
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
from support.processes import BIN, TIMEOUT_SECONDS, JobError, Process, Processes


@dataclass(frozen=True)
class Event:
    event: str
    time: float  # On the clock of time.monotonic().
    calls: int
    lost: list[int]


@dataclass(frozen=True)
class Rank:
    number: int
    trainer: Process
    daemon: Process | None

    @property
    def worker(self) -> Process:
        return self.daemon or self.trainer

    def processes(self) -> list[psutil.Process]:
        return [psutil.Process(process.pid) for process in (self.trainer, self.daemon) if process]

    def expect(self, name: str) -> Event:
        """Waits for the next event, which must be of that name."""
        output = self.trainer.stdout
        assert output is not None
        if not select.select([output], [], [], TIMEOUT_SECONDS)[0] or not (
            line := output.readline()
        ):
            raise JobError(f'rank {self.number} never reported "{name}"')
        event = Event(**json.loads(line))
        if event.event != name:
            raise JobError(f'rank {self.number} reported {event} in place of "{name}"')
        return event


def expect_all(ranks: Iterable[Rank], name: str) -> list[Event]:
    return [rank.expect(name) for rank in ranks]


def start_reducing(ranks: list[Rank], seconds: float, *sizes: int) -> None:
    """Returns once every size has been reduced. The ranks carry on for `seconds`."""
    for rank in ranks:
        assert rank.trainer.stdin is not None
        rank.trainer.stdin.write(f"{seconds} {' '.join(map(str, sizes))}\n".encode())
    expect_all(ranks, "running")


def reduce_once(ranks: list[Rank], *sizes: int) -> None:
    start_reducing(ranks, 0, *sizes)
    expect_all(ranks, "finished")


def time_loss(ranks: list[Rank], victim: Rank, process: Process, signal: int) -> float:
    """Seconds from `signal` until the last survivor's call returns and names `victim` alone."""
    start = time.monotonic()
    process.send_signal(signal)
    events = expect_all((rank for rank in ranks if rank is not victim), "lost")
    if any(event.lost != [victim.number] for event in events):
        raise JobError(f"rank {victim.number} was lost, but the others reported {events}")
    return max(event.time for event in events) - start


@contextmanager
def joined_job(daemons: list[bool], settings: Mapping[str, str] = {}) -> Iterator[list[Rank]]:
    """Starts a job in which rank i has a daemon if `daemons[i]`. Prints its logs on a failure."""
    with tempfile.TemporaryFile("a+") as log, Processes() as job:
        ranks = []
        for number, placement in enumerate(job.plan_job(len(daemons))):
            daemon, variables = None, {**placement, **settings}
            if daemons[number]:
                daemon, variables = job.start_daemon(variables, stderr=log)
            streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            trainer = job.start([str(BIN / "bench_rank")], variables, **streams)
            ranks.append(Rank(number, trainer, daemon))
        try:
            expect_all(ranks, "joined")
            yield ranks
        except (JobError, psutil.Error):
            log.seek(0)
            sys.stderr.write(log.read())
            raise
