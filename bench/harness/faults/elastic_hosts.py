"""Loses one of three hosts, and then the whole job. It must run in namespaces of its own."""

import ctypes
import os
import tempfile
from pathlib import Path
from typing import Any

from support.elastic_faults import Program, final_difference, most_repeated, wait_for_steps
from support.forked_job import Emit, ForkedJob
from support.hosts import address_of, make_hosts
from support.processes import JobError

from harness.text import print_table

HOSTS, RANKS_PER_HOST, SAVE_EVERY = 3, 2, 5
_CLONE_NEWNET = 0x40000000


def job_on_hosts(program: Program) -> ForkedJob:
    def main(emit: Emit) -> Any:
        host = int(os.environ["RINGMEND_RANK"]) // RANKS_PER_HOST
        with open(f"/run/netns/host{host}") as namespace:
            if ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET):
                raise JobError(f"cannot enter host {host}")
        return program(emit)

    ranks = range(HOSTS * RANKS_PER_HOST)
    peers = [f"{address_of(rank // RANKS_PER_HOST)}:{7400 + rank}" for rank in ranks]
    return ForkedJob(main, len(peers), peers)


def lose_host(host: int) -> list[object]:
    """There is no directory, so only the copies on other hosts can save the job."""
    program, size = Program("fsdp"), HOSTS * RANKS_PER_HOST
    with job_on_hosts(program) as job:
        job.fork_all()
        wait_for_steps(job, size)
        job.kill(*range(host * RANKS_PER_HOST, (host + 1) * RANKS_PER_HOST))
        job.wait_for(lambda x: x.name == "step" and x.value[1:] == (size - RANKS_PER_HOST, 2))
        _, difference = final_difference(job, program)
    repeated = most_repeated(job.events)
    if repeated > 1:
        raise JobError(f"losing host {host} cost {repeated} steps")
    return [f"Host {host}", "memory", repeated, f"{difference:.1e}"]


def lose_job(directory: Path) -> list[object]:
    program = Program("fsdp", directory=directory, save_every=SAVE_EVERY)
    with job_on_hosts(program) as job:
        job.fork_all()
        job.wait_for(lambda _: (directory / f"step-{SAVE_EVERY}").exists())
        job.kill(*job.pids)
    reached = max(step for step, _, _ in job.values("step"))
    with job_on_hosts(program) as job:
        job.fork_all()
        wait_for_steps(job, HOSTS * RANKS_PER_HOST)
        _, difference = final_difference(job, program)
    resumed = job.values("step")[0][0]
    if resumed < SAVE_EVERY:
        raise JobError(f"the new job began at step {resumed}")
    return ["The whole job", f"step-{resumed}", reached - resumed, f"{difference:.1e}"]


def main() -> None:
    make_hosts(count=HOSTS)
    with tempfile.TemporaryDirectory() as directory:
        rows = [*map(lose_host, range(HOSTS)), lose_job(Path(directory))]
    print_table(["Killed", "Went on from", "Steps repeated", "Largest difference"], rows)


if __name__ == "__main__":
    main()
