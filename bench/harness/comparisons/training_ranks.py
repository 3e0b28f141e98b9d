"""The jobs of `bench/check torchft`, which runs this in a network namespace of its own."""

import functools
import importlib
import multiprocessing
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NamedTuple

import torch
from support.processes import TIMEOUT_SECONDS, JobError, Processes
from torch import nn
from torch._C._distributed_c10d import TCPStore

from harness.text import format_number, print_table

RANKS = 4
BATCH = 32  # On each rank.
WARM_UP_STEPS = 10
# At its defaults torchft can take a minute to recover, so that is timed in the first round only.
DEFAULTS = "torchft, defaults"
LIMIT_SECONDS = 10  # For the others to start, and to recover.

# Yields, for each step that it attempts, the number of ranks in its update: 0 if it made none.
Loop = Callable[[int], Iterator[int]]


class Step(NamedTuple):
    ended: float
    ranks: int


class Trial(NamedTuple):
    step_seconds: float
    incomplete_steps: int  # Those before the kill that lacked a rank, or made no update.
    recovery_seconds: float | None


def build() -> tuple[nn.Module, torch.optim.Optimizer]:
    """670,000 parameters."""
    torch.manual_seed(0)
    hidden = [nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU()]
    model = nn.Sequential(*hidden, nn.Linear(512, 10))
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def backward(model: nn.Module) -> None:
    loss = nn.functional.cross_entropy(model(torch.randn(BATCH, 784)), torch.randint(10, [BATCH]))
    loss.backward()


def fork(job: Processes, function: Callable[[], object], log: int) -> BaseProcess:
    def main() -> None:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log, stream.fileno())
        function()

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    job.callback(process.join)
    job.callback(process.kill)
    return process


@dataclass
class Ringmend:
    shares: bool

    def prepare(self, job: Processes, log: int) -> Loop:
        return functools.partial(self.loop, job.plan_job(RANKS))

    def loop(self, variables: list[dict[str, str]], rank: int) -> Iterator[int]:
        os.environ.update(variables[rank], RINGMEND_ON_FAILURE="continue")
        model, optimizer = build()
        replica = importlib.import_module("ringmend.torch").Replica(model, optimizer)
        for _ in replica.steps(sys.maxsize):
            optimizer.zero_grad()
            for _ in replica.shares(RANKS) if self.shares else [rank]:
                backward(model)
            optimizer.step()
            yield replica.group.size


@dataclass
class Torchft:
    """The defaults are those of the torchft_lighthouse command, Manager and ProcessGroupGloo."""

    heartbeat_timeout_ms: int = 5000
    heartbeat_interval_ms: int = 100
    quorum_tick_ms: int = 100
    gloo_timeout_ms: int = 60_000

    def prepare(self, job: Processes, log: int) -> Loop:
        address = f"127.0.0.1:{job.reserve_port()}"
        fork(job, functools.partial(self.serve_lighthouse, address), log)
        return functools.partial(self.loop, f"http://{address}")

    def serve_lighthouse(self, address: str) -> None:
        server = importlib.import_module("torchft.coordination").LighthouseServer(
            address,
            min_replicas=RANKS - 1,
            join_timeout_ms=60_000,
            quorum_tick_ms=self.quorum_tick_ms,
            heartbeat_timeout_ms=self.heartbeat_timeout_ms,
        )
        time.sleep(TIMEOUT_SECONDS)
        server.shutdown()

    def loop(self, lighthouse: str, rank: int) -> Iterator[int]:
        torchft = importlib.import_module("torchft")
        model, inner = build()
        store = TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
        manager = torchft.Manager(
            pg=torchft.ProcessGroupGloo(timedelta(milliseconds=self.gloo_timeout_ms)),
            load_state_dict=model.load_state_dict,
            state_dict=model.state_dict,  # Plain SGD has no state.
            min_replica_size=RANKS - 1,
            rank=0,
            world_size=1,
            store_addr="localhost",
            store_port=store.port,
            lighthouse_addr=lighthouse,
            replica_id=f"replica_{rank}",
            hostname="localhost",
            heartbeat_interval=timedelta(milliseconds=self.heartbeat_interval_ms),
        )
        # torchft's own DDP wrapper fails an assertion when Gloo reports a lost peer. This does its
        # work with no copy: one all-reduce of a buffer of which the gradients are views.
        parameters = list(model.parameters())
        sizes = [parameter.numel() for parameter in parameters]
        gradients = torch.zeros(sum(sizes))
        for parameter, view in zip(parameters, gradients.split(sizes), strict=True):
            parameter.grad = view.view_as(parameter)
        optimizer = torchft.Optimizer(manager, inner)
        while True:
            before = manager.current_step()
            optimizer.zero_grad(set_to_none=False)
            backward(model)
            manager.allreduce(gradients).wait()
            optimizer.step()
            yield manager.num_participants() if manager.current_step() > before else 0


CONTESTANTS: dict[str, Ringmend | Torchft] = {
    "Ringmend": Ringmend(shares=False),
    "Ringmend, with `shares`": Ringmend(shares=True),
    DEFAULTS: Torchft(),
    **{
        f"torchft, timeouts of {ms} ms": Torchft(ms, ms // 5, ms // 30, ms) for ms in (300, 100, 30)
    },
}


def report(loop: Loop, rank: int, pipe: Connection) -> None:
    for ranks in loop(rank):
        pipe.send(Step(time.monotonic(), ranks))


def read_until(
    steps: dict[Connection, list[Step]], is_done: Callable[[list[Step]], bool], seconds: float
) -> bool:
    """Adds to each rank's steps until they all satisfy `is_done`, or for `seconds`."""
    deadline = time.monotonic() + seconds
    while not all(map(is_done, steps.values())):
        if time.monotonic() >= deadline:
            return False
        ready = wait(list(steps), deadline - time.monotonic())
        for pipe in [pipe for pipe in steps if pipe in ready]:
            try:
                steps[pipe].append(pipe.recv())
            except EOFError:
                raise JobError("a rank has exited") from None
    return True


def run_trial(name: str, seconds: float, number: int, log: int) -> Trial:
    victim = number % RANKS
    limit = TIMEOUT_SECONDS if name == DEFAULTS else LIMIT_SECONDS
    with Processes() as job:
        loop = CONTESTANTS[name].prepare(job, log)
        steps: dict[Connection, list[Step]] = {}
        processes = []
        for rank in range(RANKS):
            reader, writer = multiprocessing.Pipe(duplex=False)
            processes.append(fork(job, functools.partial(report, loop, rank, writer), log))
            writer.close()
            steps[job.enter_context(reader)] = []

        def is_warm(own: list[Step]) -> bool:
            return sum(step.ranks == RANKS for step in own) >= WARM_UP_STEPS

        if not read_until(steps, is_warm, limit):
            raise JobError("the ranks did not begin to train together")
        began = time.monotonic()
        read_until(steps, lambda _: False, seconds)  # It ends anywhere within a step.
        killed = time.monotonic()
        processes[victim].kill()
        del steps[list(steps)[victim]]

        def recovered_at(own: list[Step]) -> float:
            later = (step for step in own if step.ended > killed)
            return next((step.ended for step in later if step.ranks == RANKS - 1), 0)

        recovery = None
        if name != DEFAULTS or number == 0:
            if not read_until(steps, lambda own: recovered_at(own) > 0, limit):
                raise JobError("the survivors did not finish a step")
            recovery = max(map(recovered_at, steps.values())) - killed
    timed = [step for step in next(iter(steps.values())) if began < step.ended < killed]
    complete = sum(step.ranks == RANKS for step in timed)
    return Trial((killed - began) / max(1, complete), len(timed) - complete, recovery)


def summarize(trials: list[Trial]) -> list[object]:
    step = statistics.median(trial.step_seconds for trial in trials)
    recoveries = [trial.recovery_seconds for trial in trials if trial.recovery_seconds is not None]
    times = [format_number(x * 1e3) for x in (step, statistics.median(recoveries), max(recoveries))]
    return [times[0], sum(trial.incomplete_steps for trial in trials), len(recoveries), *times[1:]]


def main(packages: str, rounds: int, seconds: float) -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    socket.sethostname("localhost")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    sys.path.insert(0, packages)
    # Imported once here, and not in every rank.
    importlib.import_module("torch._dynamo")
    importlib.import_module("torchft")
    importlib.import_module("ringmend.torch")
    trials: dict[str, list[Trial]] = {name: [] for name in CONTESTANTS}
    failures: dict[str, str] = {}
    for number in range(rounds):  # The contestants alternate, since the machine's speed varies.
        for name in [name for name in CONTESTANTS if name not in failures]:
            with tempfile.TemporaryFile("w+") as log:
                try:
                    trial = run_trial(name, seconds + random.uniform(0, 0.1), number, log.fileno())
                except JobError as error:
                    if name == DEFAULTS or isinstance(CONTESTANTS[name], Ringmend):
                        log.seek(0)
                        sys.exit(f"{log.read()[-4000:]}\n{name}: {error}")
                    failures[name] = str(error)
                    continue
            print(f"{name}: {trial}", file=sys.stderr)
            trials[name].append(trial)
    print_table(
        [f"{RANKS} ranks", "Step (ms)", "Incomplete steps", "Kills", "Recovery (ms)", "Worst (ms)"],
        [[name, *summarize(own)] for name, own in trials.items() if name not in failures],
    )
    for name, reason in failures.items():
        print(f"Not stable: {name}: {reason}")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))
