"""A job whose workers are forked from this process, which has imported torch and so saves time."""

import contextlib
import ctypes
import faulthandler
import gc
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import ringmend.torch._elastic.driver  # noqa: F401
from support.processes import JobError, Processes

PATIENCE_SECONDS = 120.0  # Only a hang takes this long.
_PR_SET_PDEATHSIG = 1

processes = multiprocessing.get_context("fork")
Emit = Callable[[str, Any], None]


class Event(NamedTuple):
    """The names "returned", "raised" and "ended" come from the job, and others from `main`."""

    rank: int
    name: str
    value: Any


class ForkedJob(Processes):
    """Each worker runs `main(emit)`. `events` has what they have emitted so far."""

    def __init__(
        self,
        main: Callable[[Emit], Any],
        size: int,
        peers: Sequence[str] = (),
        **settings: str,
    ) -> None:
        super().__init__()
        self.events: list[Event] = []
        self.pids: dict[int, int] = {}  # Of the workers that have not ended.
        self._main = main
        self._children: dict[Any, tuple[int, Any]] = {}
        settings = {"on_failure": "continue", **settings}
        variables = {f"RINGMEND_{name.upper()}": value for name, value in settings.items()}
        self.variables = [own | variables for own in self.plan_job(size, peers)]

    def fork(self, rank: int, variables: Mapping[str, str] | None = None) -> None:
        reader, writer = processes.Pipe(duplex=False)
        arguments = (writer, variables or self.variables[rank])
        child = processes.Process(target=self._run, args=arguments)
        child.start()
        writer.close()
        self.callback(child.join)
        self.callback(child.kill)
        self._children[reader] = (rank, child)
        assert child.pid is not None
        self.pids[rank] = child.pid

    def fork_all(self) -> None:
        for rank in range(len(self.variables)):
            self.fork(rank)

    def _run(self, pipe: Any, variables: Mapping[str, str]) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        gc.freeze()  # Or a collection would copy all of the parent's pages.
        faulthandler.register(signal.SIGUSR1, sys.__stderr__ or sys.stderr)
        os.environ.update(variables)
        try:
            pipe.send(("returned", self._main(lambda name, value: pipe.send((name, value)))))
        except BaseException:
            pipe.send(("raised", traceback.format_exc()))

    def wait_for(self, wanted: Callable[[Event], object], may_raise: Sequence[int] = ()) -> Event:
        """The next such event. It is an error if a rank raises meanwhile, unless in `may_raise`."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._children:
            ready = multiprocessing.connection.wait(self._children, deadline - time.monotonic())
            if time.monotonic() >= deadline:
                for pid in self.pids.values():  # They print their stacks.
                    os.kill(pid, signal.SIGUSR1)
                    time.sleep(0.2)
                raise JobError(f"the job hangs, after {self.events[-8:]}")
            for reader in ready:
                event = self._read(reader)
                self.events.append(event)
                if event.name == "raised" and event.rank not in may_raise:
                    raise JobError(f"rank {event.rank} failed:\n{event.value}")
                if wanted(event):
                    return event
        raise JobError(f"the job has ended early, after {self.events[-8:]}")

    def _read(self, reader: Any) -> Event:
        rank, child = self._children[reader]
        with contextlib.suppress(EOFError, OSError):
            return Event(rank, *reader.recv())
        reader.close()
        child.join()
        del self._children[reader], self.pids[rank]
        return Event(rank, "ended", child.exitcode)

    def wait_until_ended(self, ranks: Sequence[int], may_raise: Sequence[int] = ()) -> None:
        if any(rank in self.pids for rank in ranks):
            self.wait_for(lambda _: not any(rank in self.pids for rank in ranks), may_raise)

    def kill(self, *ranks: int) -> None:
        for rank in ranks:
            os.kill(self.pids[rank], signal.SIGKILL)
        self.wait_until_ended(ranks, may_raise=ranks)

    def values(self, name: str) -> list[Any]:
        return [event.value for event in self.events if event.name == name]

    def outcomes(self, may_raise: Sequence[int] = ()) -> dict[int, Any]:
        """Waits for the end. For each rank, what `main` returned, or its traceback."""
        self.wait_until_ended(list(self.pids), may_raise)
        return {x.rank: x.value for x in self.events if x.name in ("returned", "raised")}


def in_child(function: Callable[[], Any]) -> Any:
    """Keeps autograd from starting threads in this process, which must still be able to fork."""
    with ForkedJob(lambda _: function(), 1) as job:
        job.fork(0)
        return job.outcomes()[0]
