"""check_accuracy: trains with each method on hosts at 100 Mbit/s, and kills ranks on the way."""

import ctypes
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch
from support.hosts import HOSTS, make_hosts, peers_of
from support.processes import TIMEOUT_SECONDS, JobError, Processes
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from harness.text import print_table
from harness.training.slow_training_rank import METHODS, Method, Progress, Trainer, load, network

RATE = 10**8
REPORTS = 40
KILLS_AT = (0.2, 0.4, 0.6)  # Of the steps. The ranks are killed in turn, from rank 0 on.
SECONDS_TO_REPLACE = 0.25
CLONE_NEWNET, PR_SET_PDEATHSIG = 0x40000000, 1


@dataclass(frozen=True)
class Report:
    progress: Progress
    time: float  # On the clock of time.monotonic().
    weights: bytes


@dataclass
class Result:
    seconds: list[float] = field(default_factory=list)  # Since the first step.
    accuracies: list[float] = field(default_factory=list)
    kills: list[float] = field(default_factory=list)  # In those seconds.


class Job(Processes):
    """Its ranks are forked from this process, so none spends time on imports or on the data."""

    def __init__(self, method: Method, data: tuple[Tensor, Tensor], steps: int) -> None:
        super().__init__()
        self._method, self._data, self._steps = method, data, steps
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._variables = self.plan_job(HOSTS, peers_of(HOSTS))
        self._ranks: dict[int, tuple[BaseProcess, Connection]] = {}
        self.reports: list[Report] = []
        self.kills: list[float] = []

    def _start(self, rank: int, after: float = 0) -> None:
        reader, writer = multiprocessing.Pipe(duplex=False)
        context = multiprocessing.get_context("fork")
        process = context.Process(target=self._train, args=(rank, after, writer))
        process.start()
        writer.close()
        self.callback(process.join)
        self.callback(process.kill)
        self._ranks[rank] = process, self.enter_context(reader)

    def _train(self, rank: int, after: float, pipe: Connection) -> None:
        libc = ctypes.CDLL(None, use_errno=True)
        libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        with open(f"/run/netns/host{rank}") as host:
            if libc.setns(host.fileno(), CLONE_NEWNET) != 0:
                raise OSError(ctypes.get_errno(), f"cannot enter the namespace of host {rank}")
        os.environ.update(self._variables[rank], RINGMEND_ON_FAILURE="continue")
        time.sleep(after)
        trainer = Trainer(self._data, rank, self._steps, self._folder)
        for progress in self._method.train(trainer):
            is_due = progress.steps % max(1, self._steps // REPORTS) == 0 and progress.is_lowest
            if is_due or progress.steps == self._steps:
                weights = parameters_to_vector(trainer.model.parameters()).detach().numpy()
                pipe.send(Report(progress, time.monotonic(), weights.tobytes()))

    def _kill_if_due(self, progress: Progress) -> None:
        victim = len(self.kills)
        if not self._method.with_kills or victim == len(KILLS_AT) or progress.members < HOSTS:
            return
        # A report from before the last kill may still count its victim.
        is_recent = not self.kills or self.reports[-1].time > self.kills[-1] + SECONDS_TO_REPLACE
        if is_recent and KILLS_AT[victim] * self._steps <= progress.steps < self._steps:
            process, _ = self._ranks[victim]
            process.kill()
            self.kills.append(time.monotonic())
            self._start(victim, after=SECONDS_TO_REPLACE)

    def run(self) -> None:
        for rank in range(HOSTS):
            self._start(rank)
        while self._ranks:
            ready = wait([pipe for _, pipe in self._ranks.values()], TIMEOUT_SECONDS)
            if not ready:
                raise JobError("the training made no progress")
            rank = next(rank for rank, (_, pipe) in self._ranks.items() if pipe in ready)
            process, pipe = self._ranks[rank]
            try:
                self.reports.append(pipe.recv())
                self._kill_if_due(self.reports[-1].progress)
            except EOFError:
                process.join()
                if process.exitcode != 0:
                    raise JobError(f"rank {rank} exited with {process.exitcode}") from None
                del self._ranks[rank]
            if len(self._ranks) == 1 and self.reports[-1].progress.members < HOSTS:
                raise JobError("the job ended before a replacement had joined: use more steps")


def accuracy_of(weights: bytes, test: tuple[Tensor, Tensor]) -> float:
    model, (images, labels) = network(), test
    vector = torch.frombuffer(bytearray(weights), dtype=torch.float32)
    vector_to_parameters(vector, model.parameters())
    with torch.no_grad():
        return 100 * float((model(images / 255).argmax(dim=1) == labels).float().mean())


def measure(method: Method, steps: int) -> Result:
    """The weights are evaluated afterwards, so that this takes none of the ranks' time."""
    with Job(method, load("train"), steps) as job:
        job.run()
    final = [report.weights for report in job.reports if report.progress.steps == steps]
    if len(final) != HOSTS or len(set(final)) != 1:
        raise JobError("the ranks ended with different weights")
    reports = sorted((x for x in job.reports if x.progress.is_lowest), key=lambda x: x.time)
    start, test = reports[0].time, load("t10k")
    return Result(
        [report.time - start for report in reports],
        [accuracy_of(report.weights, test) for report in reports],
        [kill - start for kill in job.kills],
    )


def show(results: dict[str, Result], plot: Path | None) -> None:
    plain = results["Replica"].accuracies[-1]
    rows = [
        [name, len(run.kills), f"{run.seconds[-1]:.1f}", f"{last:.2f}%", f"{last - plain:+.2f}"]
        for name, run in results.items()
        for last in run.accuracies[-1:]
    ]
    print_table(["Method", "Kills", "Seconds", "Test accuracy", "Against plain (points)"], rows)
    if plot is not None:
        draw(results, plot)


def draw(results: dict[str, Result], path: Path) -> None:
    from matplotlib.figure import Figure  # Importing it takes a second.

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for name, run in results.items():
        style = "--" if name.startswith("DDP") else "-"
        (line,) = axes.plot(run.seconds, run.accuracies, style, label=name, linewidth=1.2)
        curve = list(zip(run.seconds, run.accuracies, strict=True))
        for kill in run.kills:
            axes.plot(*max(point for point in curve if point[0] <= kill), "x", c=line.get_color())
    axes.plot([], [], "kx", label="SIGKILL")
    axes.set(xlabel="Seconds at 100 Mbit/s", ylabel="Test accuracy (%)", ylim=(78, 87.5))
    axes.set_xlim(left=0)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main(steps: int, plot: Path | None) -> None:
    make_hosts(RATE)
    show({name: measure(method, steps) for name, method in METHODS.items()}, plot)


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]), Path(sys.argv[2]) if sys.argv[2:] else None)
    except JobError as error:
        sys.exit(str(error))
