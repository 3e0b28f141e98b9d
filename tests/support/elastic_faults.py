"""Kills and freezes the workers of an elastic job, and compares its weights with plain training."""

import itertools
import os
import random
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist

import ringmend.torch
from ringmend.torch._elastic.snapshot.source import SnapshotSource
from ringmend.torch._elastic.snapshot.store import SnapshotStore
from support.elastic_models import (
    BATCH,
    EXAMPLES,
    Training,
    largest_difference,
    undisturbed_weights,
)
from support.forked_job import Emit, Event, ForkedJob, in_child, processes
from support.processes import JobError

RANKS = 4
TOLERANCE = 1e-9
# "any time" is a signal from outside. The others are sent by the victim as it gets there.
MOMENTS = ("forward", "backward", "copy", "restore", "any time")


class Fault(NamedTuple):
    rank: int
    moment: str
    signal: int = signal.SIGKILL


class Usage(NamedTuple):
    resident: int
    threads: int
    files: int


class Program:
    """What each worker runs. The parent steers it through shared memory."""

    def __init__(
        self, kind: str, sizes: Sequence[int] | None = None, hidden: int = 12, **options: Any
    ) -> None:
        self._kind, self._sizes, self._hidden, self._options = kind, sizes, hidden, options
        self._fault = processes.RawArray("i", [-1, 0, 0])
        self._ending = processes.RawValue("b", 0)

    def arm(self, fault: Fault) -> None:
        self._fault[1:] = [MOMENTS.index(fault.moment), fault.signal]
        self._fault[0] = fault.rank

    def end(self) -> None:
        self._ending.value = 1

    def __call__(self, emit: Emit) -> Any:
        rank = int(os.environ.get("RINGMEND_RANK", RANKS))

        def reached(moment: str) -> None:
            if self._fault[:2] == [rank, MOMENTS.index(moment)]:
                self._fault[0] = -1
                if moment == "copy":  # Somewhere in the transfer, which has just begun.
                    time.sleep(random.Random(os.getpid()).uniform(0, 0.0005))
                os.kill(os.getpid(), self._fault[2])

        _call_after(SnapshotStore, "add", lambda: reached("copy"))
        # A restore reads three times. This is after the first, while the others fetch tensors.
        _call_after(SnapshotSource, "read", lambda: reached("restore"))

        @ringmend.torch.elastic(sizes=self._sizes)
        def train(job: ringmend.torch.ElasticJob) -> tuple[int, dict[str, Any]]:
            training = Training(self._kind, self._hidden, reached)
            sampler = job.sampler(EXAMPLES, BATCH)
            try:
                steps = job.steps(10**9, **training.state(), **self._options)
                for count, step in enumerate(steps):
                    emit("step", (step, dist.get_world_size(), count))
                    if count == 2:
                        emit("usage", _usage())
                    ending = torch.tensor(self._ending.value)
                    dist.all_reduce(ending)
                    if ending:
                        break
                    training.step(step, sampler)
                return job.step, training.weights()
            finally:
                emit("left", None)

        return train()


def _call_after(owner: type, name: str, callback: Callable[[], None]) -> None:
    method = getattr(owner, name)

    def wrapper(*args: Any) -> None:
        method(*args)
        callback()

    setattr(owner, name, wrapper)


def _usage() -> Usage:
    process = psutil.Process()
    return Usage(process.memory_info().rss, process.num_threads(), process.num_fds())


def wait_for_steps(job: ForkedJob, size: int, may_raise: Sequence[int] = ()) -> None:
    """Until an attempt that begins from now on is in its third step, on `size` ranks."""
    for count in (0, 2):
        job.wait_for(lambda x, count=count: _is_step(x, size, count), may_raise)  # type: ignore[misc]


def _is_step(event: Event, size: int, count: int) -> bool:
    return event.name == "step" and event.value[1:] == (size, count)


def most_repeated(events: Iterable[Event]) -> int:
    """The most finished steps that any one recovery has gone back by, as any rank saw it."""
    latest: dict[int, int] = {}
    most = 0
    for event in events:
        if event.name == "step":
            most = max(most, latest.get(event.rank, 0) - event.value[0])
            latest[event.rank] = event.value[0]
    return most


@dataclass
class Result:
    steps: int
    difference: float
    repeated: int
    faults: Counter[str]
    usages: list[Usage]  # Rank 0's, once in each attempt on all ranks.


def final_difference(job: ForkedJob, program: Program, hidden: int = 12) -> tuple[int, float]:
    """Ends the job. Returns its steps, and how far its weights are from plain training's."""
    program.end()
    ranks = list(job.pids)
    outcomes = job.outcomes()
    results = [outcomes[rank] for rank in ranks]
    steps = results[0][0]
    expected = in_child(lambda: undisturbed_weights(steps, hidden))
    difference = max(largest_difference(weights, expected) for _, weights in results)
    if not difference <= TOLERANCE:
        raise JobError(f"after {steps} steps, weights differ by {difference:.1e}")
    return steps, difference


def run_faults(
    kind: str, refill: bool, faults: Sequence[Fault], hidden: int = 12, **settings: str
) -> Result:
    """With `refill` the job waits for each replacement. Otherwise it first trains on 3 ranks.

    A fault in a restore strikes the one that follows the previous victim's replacement.
    """
    program = Program(kind, [RANKS] if refill else None, hidden)
    with ForkedJob(program, RANKS, **settings) as job:
        job.fork_all()
        wait_for_steps(job, RANKS)
        for fault, following in itertools.pairwise([*faults, None]):
            assert fault is not None
            _strike(job, program, fault, refill)
            if following is not None and following.moment == "restore":
                program.arm(following)
            if refill or following is not None:
                job.fork(fault.rank)
                if following is None or following.moment != "restore":
                    wait_for_steps(job, RANKS)
        steps, difference = final_difference(job, program, hidden)
    repeated = most_repeated(job.events)
    if repeated > 1:
        raise JobError(f"a recovery went back by {repeated} steps")
    counts = Counter(fault.moment for fault in faults)
    counts.update(signal.Signals(fault.signal).name for fault in faults)
    counts["rank 0"] = sum(fault.rank == 0 for fault in faults)
    own = [event for event in job.events if event.rank == 0]
    usages = [
        after.value
        for before, after in itertools.pairwise(own)
        if after.name == "usage" and _is_step(before, RANKS, 2)
    ]
    return Result(steps, difference, repeated, counts, usages)


def _strike(job: ForkedJob, program: Program, fault: Fault, refill: bool) -> None:
    """Returns once the victim has ended and, without `refill`, the others train again."""
    victim, start = fault.rank, len(job.events)
    if fault.moment == "any time":
        time.sleep(random.uniform(0, 0.05))
        os.kill(job.pids[victim], fault.signal)
    elif fault.moment != "restore":
        program.arm(fault)
    if fault.signal == signal.SIGSTOP:
        job.wait_for(lambda event: event.name == "left" and event.rank != victim)
        os.kill(job.pids[victim], signal.SIGCONT)  # It wakes up while the others recover.
    job.wait_until_ended([victim], may_raise=[victim])
    errors = [event.value for event in job.events[start:] if event.name == "raised"]
    if fault.signal == signal.SIGSTOP and not (errors and "EvictedError" in errors[0]):
        raise JobError(f"rank {victim} woke up, and should have raised EvictedError: {errors}")
    if not refill:
        job.wait_for(lambda x: x.name == "step" and x.value[1] == RANKS - 1 and x.value[2] >= 2)


def random_faults(kills: int, freezes: int, generator: random.Random) -> list[Fault]:
    signals = [signal.SIGKILL] * kills + [signal.SIGSTOP] * freezes
    generator.shuffle(signals)
    faults: list[Fault] = []
    for sent in signals:
        in_restore = bool(faults) and sent == signal.SIGKILL
        moments = [moment for moment in MOMENTS if in_restore or moment != "restore"]
        faults.append(Fault(generator.randrange(RANKS), generator.choice(moments), sent))
    return faults
