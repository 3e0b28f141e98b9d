"""The implementations that bench/compare times: Ringmend's transports, and the baselines."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from harness.processes import BIN, RINGMEND, Processes, json_lines_of
from harness.sweep import DDP, Cell, Sweep
from harness.text import KIB, MIB


@dataclass(frozen=True)
class Entry:
    """An implementation with one choice of settings. Tables show the fastest in each cell."""

    implementation: str
    measure: Callable[[Sweep], list[float]]  # Microseconds for each cell.
    settings: str = "default"
    supports: Callable[[Cell], bool] = lambda cell: cell.collective != DDP

    def run(self, sweep: Sweep) -> dict[Cell, float]:
        cells = list(filter(self.supports, sweep.cells()))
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

    return Entry(name, measure, supports=lambda cell: True)


def lower_bound(name: str, *flags: str) -> Entry:
    def supports(cell: Cell) -> bool:
        return cell == Cell(2, "all-reduce", "float32", cell.size)

    return Entry(
        name, partial(time_program, [str(BIN / "bench_limits"), *flags]), supports=supports
    )


def time_nccl(sweep: Sweep) -> list[float]:
    command = [str(BIN / "bench_nccl"), *sweep.flags()]
    host = {"LOCAL_WORLD_SIZE": str(sweep.ranks)}
    with Processes() as job:
        rows = job.run_ranks([(command, each | host) for each in job.plan_job(sweep.ranks)])
    return [row["time_us"] for row in rows]


def open_mpi(transport: str, settings: str, flags: str, applies: Callable[[Cell], bool]) -> Entry:
    def measure(sweep: Sweep) -> list[float]:
        oversubscribed = sweep.ranks > len(os.sched_getaffinity(0))
        command = (
            f"mpirun -n {sweep.ranks} --allow-run-as-root --oversubscribe"
            f" --bind-to {'none' if oversubscribed else 'core'}"
            f" --mca mpi_yield_when_idle {int(oversubscribed)}"
            f" --mca pml ob1 --mca btl self,{'vader' if transport == 'shm' else 'tcp'}"
            f" --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo {flags}"
        )
        return time_program([*command.split(), str(BIN / "bench_mpi")], sweep)

    def supports(cell: Cell) -> bool:
        return cell.collective != DDP and cell.dtype == "float32" and applies(cell)

    return Entry(f"mpi-{transport}", measure, settings, supports)


def fits_default_settings(cell: Cell) -> bool:
    """On larger all-reduces, Open MPI's defaults spend seconds a call on page faults."""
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
    open_mpi("shm", "default", "", fits_default_settings),
    ringmend("shm-shared", "--embedded --transport shm --shared"),
    open_mpi("shm", "two copies", KEEP_HEAP + TWO_COPIES, not_large_all_reduce),
    open_mpi("shm", "segmented ring", KEEP_HEAP + TWO_COPIES + RING, large_all_reduce),
    ringmend("daemon", ""),
    ringmend("daemon-shared", "--shared"),
    ringmend("continue", "--embedded --transport shm --on-failure continue"),
    ringmend("subgroup", "--embedded --transport shm --on-failure continue --subgroup"),
    open_mpi("tcp", "default", "", fits_default_settings),
    ringmend("tcp", "--embedded --transport tcp"),
    open_mpi("tcp", "recursive doubling", KEEP_HEAP + DOUBLING, small_all_reduce),
    open_mpi("tcp", "segmented ring", KEEP_HEAP + RING, large_all_reduce),
    ringmend("grpc", "--embedded --transport grpc"),
    pytorch("gloo", "gloo"),
    pytorch("torch", "ringmend"),
    pytorch("torch-daemon", "ringmend", daemons=True),
    lower_bound("pass", "--in_place"),
    lower_bound("copy"),
    lower_bound("socket", "--socket"),
]

GPU_ENTRIES = [
    ringmend("cuda", "--embedded --device cuda"),
    Entry("nccl", time_nccl, supports=lambda cell: cell.dtype == "float32"),
    ringmend("cuda-daemon", "--device cuda"),
]
