"""The libraries and paths that bench/compare times."""

import itertools
import json
import os
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from harness.processes import BIN, PATIENCE, RINGMEND, BenchError, Processes, json_lines_of
from harness.text import KIB, MIB

DDP = "ddp"  # In place of a collective: one training step.


@dataclass(frozen=True)
class Cell:
    ranks: int
    collective: str
    dtype: str
    size: int


@dataclass(frozen=True)
class Sweep:
    """What one start of a contestant times."""

    ranks: int
    collectives: Sequence[str]
    dtypes: Sequence[str]
    sizes: Sequence[int]
    seconds: float

    def cells(self) -> list[Cell]:
        rows = itertools.product(self.collectives, self.dtypes, self.sizes)
        return [Cell(self.ranks, *row) for row in rows]

    def flags(self) -> list[str]:
        return [
            f"--collective={','.join(self.collectives)}",
            f"--dtype={','.join(self.dtypes)}",
            f"--sizes={','.join(map(str, self.sizes))}",
            f"--seconds={self.seconds}",
        ]


@dataclass(frozen=True)
class Entry:
    """A contestant with one choice of settings. Its best entry in a cell stands for it."""

    contestant: str
    measure: Callable[[Sweep], list[float]]  # Microseconds for each cell.
    settings: str = "default"
    enters: Callable[[Cell], bool] = lambda cell: cell.collective != DDP

    def run(self, sweep: Sweep) -> dict[Cell, float]:
        cells = list(filter(self.enters, sweep.cells()))
        if not cells:
            return {}
        sweep = replace(
            sweep,
            collectives=list(dict.fromkeys(cell.collective for cell in cells)),
            dtypes=list(dict.fromkeys(cell.dtype for cell in cells)),
            sizes=list(dict.fromkeys(cell.size for cell in cells)),
        )
        return dict(zip(sweep.cells(), self.measure(sweep), strict=True))


def time_program(command: Sequence[str], sweep: Sweep) -> list[float]:
    return [row["time_us"] for row in json_lines_of([*command, *sweep.flags()])]


def ringmend(name: str, flags: str) -> Entry:
    def measure(sweep: Sweep) -> list[float]:
        command = [RINGMEND, "bench", "-n", str(sweep.ranks), "--json", *flags.split()]
        return time_program(command, sweep)

    return Entry(name, measure)


def pytorch(name: str, backend: str, daemons: bool = False) -> Entry:
    def measure(sweep: Sweep) -> list[float]:
        from harness.torch_ranks import time_backend  # Importing torch takes seconds.

        return time_backend(backend, daemons, sweep)

    return Entry(name, measure, enters=lambda cell: True)


def limit(name: str, *flags: str) -> Entry:
    def enters(cell: Cell) -> bool:
        return cell == Cell(2, "all-reduce", "float32", cell.size)

    return Entry(name, partial(time_program, [str(BIN / "bench_limits"), *flags]), enters=enters)


def time_nccl(sweep: Sweep) -> list[float]:
    command = [str(BIN / "bench_nccl"), *sweep.flags()]
    host = {"LOCAL_WORLD_SIZE": str(sweep.ranks)}
    with Processes() as processes:
        ranks = [
            processes.start(command, variables | host, stdout=subprocess.PIPE)
            for variables in processes.plan_job(sweep.ranks)
        ]
        outputs = [rank.communicate(timeout=PATIENCE)[0] for rank in ranks]
        if any(rank.returncode for rank in ranks):
            raise BenchError(f"{' '.join(command)} failed")
    return [json.loads(line)["time_us"] for line in outputs[0].splitlines()]


def open_mpi(transport: str, settings: str, flags: str, suits: Callable[[Cell], bool]) -> Entry:
    def measure(sweep: Sweep) -> list[float]:
        crowded = sweep.ranks > len(os.sched_getaffinity(0))
        command = (
            f"mpirun -n {sweep.ranks} --allow-run-as-root --oversubscribe"
            f" --bind-to {'none' if crowded else 'core'} --mca mpi_yield_when_idle {int(crowded)}"
            f" --mca pml ob1 --mca btl self,{'vader' if transport == 'shm' else 'tcp'}"
            f" --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo {flags}"
        )
        return time_program([*command.split(), str(BIN / "bench_mpi")], sweep)

    def enters(cell: Cell) -> bool:
        return cell.collective != DDP and cell.dtype == "float32" and suits(cell)

    return Entry(f"mpi-{transport}", measure, settings, enters)


def affordable(cell: Cell) -> bool:
    """Beyond this, Open MPI's defaults spend seconds a call on page faults."""
    return cell.collective != "all-reduce" or cell.ranks * cell.size <= 512 * MIB


def small_all_reduce(cell: Cell) -> bool:
    return cell.collective == "all-reduce" and cell.size <= 64 * KIB


def large_all_reduce(cell: Cell) -> bool:
    return cell.collective == "all-reduce" and cell.size >= MIB


def not_large_all_reduce(cell: Cell) -> bool:
    return cell.collective != "all-reduce" or cell.size <= MIB


# Open MPI allocates its scratch space in every call. This spares it the page faults.
KEEP_HEAP = f"-x MALLOC_MMAP_MAX_=0 -x MALLOC_TRIM_THRESHOLD_={1 << 40} "
TWO_COPIES = "--mca btl_vader_single_copy_mechanism none "
ALGORITHM = "--mca coll_tuned_use_dynamic_rules 1 --mca coll_tuned_allreduce_algorithm"
DOUBLING = f"{ALGORITHM} 3 "
RING = f"{ALGORITHM} 5 --mca coll_tuned_allreduce_algorithm_segmentsize {256 * KIB} "

ENTRIES = [
    ringmend("shm", "--embedded --transport shm"),
    open_mpi("shm", "default", "", affordable),
    ringmend("shm-shared", "--embedded --transport shm --shared"),
    open_mpi("shm", "two copies", KEEP_HEAP + TWO_COPIES, not_large_all_reduce),
    open_mpi("shm", "segmented ring", KEEP_HEAP + TWO_COPIES + RING, large_all_reduce),
    ringmend("daemon", ""),
    ringmend("daemon-shared", "--shared"),
    ringmend("continue", "--embedded --transport shm --on-failure continue"),
    open_mpi("tcp", "default", "", affordable),
    ringmend("tcp", "--embedded --transport tcp"),
    open_mpi("tcp", "recursive doubling", KEEP_HEAP + DOUBLING, small_all_reduce),
    open_mpi("tcp", "segmented ring", KEEP_HEAP + RING, large_all_reduce),
    ringmend("grpc", "--embedded --transport grpc"),
    pytorch("gloo", "gloo"),
    pytorch("torch", "ringmend"),
    pytorch("torch-daemon", "ringmend", daemons=True),
    limit("pass", "--in_place"),
    limit("copy"),
    limit("socket", "--socket"),
]

GPU_ENTRIES = [
    ringmend("cuda", "--embedded --device cuda"),
    Entry("nccl", time_nccl, enters=lambda cell: cell.dtype == "float32"),
    ringmend("cuda-daemon", "--device cuda"),
]

# The order of a table's rows.
TITLES = {
    "shm": "`shm`",
    "shm-shared": "`shm`, shared buffers",
    "continue": "`shm`, `continue`",
    "daemon": "Daemons",
    "daemon-shared": "Daemons, shared buffers",
    "tcp": "`tcp`",
    "grpc": "`grpc`",
    "torch": "PyTorch backend",
    "torch-daemon": "PyTorch backend, daemons",
    "mpi-shm": "Open MPI shm, best",
    "mpi-shm-default": "Open MPI shm, default",
    "mpi-tcp": "Open MPI TCP, best",
    "mpi-tcp-default": "Open MPI TCP, default",
    "gloo": "Gloo",
    "pass": "Pass over the tensor",
    "copy": "Memory copy",
    "socket": "Bare socket",
    "cuda": "CUDA tensors",
    "cuda-daemon": "CUDA tensors, daemons",
    "nccl": "Plain NCCL",
}

# Each of Ringmend's paths, and the peers that it is held against.
RIVALS = {
    "shm": ["mpi-shm", "mpi-shm-default", "gloo"],
    "shm-shared": ["mpi-shm", "mpi-shm-default"],
    "continue": ["gloo"],
    "daemon": ["mpi-shm", "mpi-shm-default"],
    "daemon-shared": ["gloo"],
    "tcp": ["mpi-tcp", "mpi-tcp-default", "gloo"],
    "grpc": ["mpi-tcp", "gloo"],
    "torch": ["gloo"],
    "torch-daemon": ["gloo"],
    "cuda": ["nccl"],
    "cuda-daemon": ["nccl"],
}
