"""The MPI libraries that bench/compare times, each at its defaults and at the best settings known.

Debian's Open MPI is always there. `scripts/setup mpi` installs the others.
"""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from support.processes import BIN

from harness.comparisons.sweep import DDP, Cell, Entry, Sweep, time_program
from harness.text import KIB, MIB

Launcher = Callable[[int, bool], str]  # The command, given the ranks and whether they share cores.

# The libraries allocate scratch space in every call. This spares them the page faults.
KEEP_HEAP = f"MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_={1 << 40} "
OFI_TCP = "FI_PROVIDER=tcp FI_TCP_IFACE=lo"
NO_SHM = "MPIR_CVAR_NOLOCAL=1 MPIR_CVAR_CH4_NETMOD=ofi"
ALGORITHM = "OMPI_MCA_coll_tuned_use_dynamic_rules=1 OMPI_MCA_coll_tuned_allreduce_algorithm"
DOUBLING = f"{ALGORITHM}=3 "
RING = f"{ALGORITHM}=5 OMPI_MCA_coll_tuned_allreduce_algorithm_segmentsize={256 * KIB} "


def any_cell(cell: Cell) -> bool:
    return True


def fits_default_settings(cell: Cell) -> bool:
    """On larger all-reduces, the defaults spend seconds a call on page faults."""
    return cell.collective != "all-reduce" or cell.ranks * cell.size <= 512 * MIB


def small_all_reduce(cell: Cell) -> bool:
    return cell.collective == "all-reduce" and cell.size <= 64 * KIB


def large_all_reduce(cell: Cell) -> bool:
    return cell.collective == "all-reduce" and cell.size >= MIB


def not_large_all_reduce(cell: Cell) -> bool:
    return cell.collective != "all-reduce" or cell.size <= MIB


def entry(
    transport: str,
    program: Path,
    launcher: Launcher,
    settings: str,
    variables: str = "",
    applies: Callable[[Cell], bool] = fits_default_settings,
) -> Entry:
    def measure(sweep: Sweep) -> list[float]:
        command = launcher(sweep.ranks, sweep.ranks > len(os.sched_getaffinity(0)))
        return time_program(["env", *variables.split(), *command.split(), str(program)], sweep)

    def supports(cell: Cell) -> bool:
        return cell.collective != DDP and cell.dtype == "float32" and applies(cell)

    return Entry(f"mpi-{transport}", measure, settings, supports)


def open_mpi(transport: str, program: Path, mpirun: str, version: int) -> Iterator[Entry]:
    name, shm = f"Open MPI {version}", "vader" if version == 4 else "sm"

    def launcher(ranks: int, shares_cores: bool) -> str:
        return (
            f"{mpirun} -n {ranks} --allow-run-as-root --oversubscribe"
            f" --bind-to {'none' if shares_cores else 'core'}"
            f" --mca mpi_yield_when_idle {int(shares_cores)}"
            f" --mca pml ob1 --mca btl self,{shm if transport == 'shm' else 'tcp'}"
            f" --mca btl_tcp_if_include lo {'--mca oob_tcp_if_include lo' if version == 4 else ''}"
        )

    tuned = KEEP_HEAP
    yield entry(transport, program, launcher, f"{name}, default")
    if transport == "shm":
        tuned += "OMPI_MCA_btl_vader_single_copy_mechanism=none OMPI_MCA_smsc=^cma "
        yield entry("shm", program, launcher, f"{name}, two copies", tuned, not_large_all_reduce)
    else:
        doubling = tuned + DOUBLING
        yield entry("tcp", program, launcher, f"{name}, doubling", doubling, small_all_reduce)
    yield entry(transport, program, launcher, f"{name}, ring", tuned + RING, large_all_reduce)


def mpich(transport: str, program: Path, prefix: Path) -> Iterator[Entry]:
    def launcher(ranks: int, shares_cores: bool) -> str:
        link = "UCX_TLS=sm,self" if transport == "shm" else f"{NO_SHM} {OFI_TCP}"
        if shares_cores:
            link += " MPIR_CVAR_ENABLE_HEAVY_YIELD=1 MPIR_CVAR_POLLS_BEFORE_YIELD=10"
        return (
            f"{link} {prefix}/bin/mpiexec -n {ranks} -hosts localhost"
            f" -bind-to {'none' if shares_cores else 'core'}"
        )

    def applies(cell: Cell) -> bool:
        """Over shm it never yields, so ranks that share a core take a time slice for each step."""
        shares_cores = cell.ranks > len(os.sched_getaffinity(0))
        return fits_default_settings(cell) and not (transport == "shm" and shares_cores)

    yield entry(transport, program, launcher, "MPICH 5, default", "", applies)
    yield entry(transport, program, launcher, "MPICH 5, heap kept", KEEP_HEAP, applies)


def intel_mpi(transport: str, program: Path, prefix: Path) -> Iterator[Entry]:
    def launcher(ranks: int, shares_cores: bool) -> str:
        return (
            f"I_MPI_ROOT={prefix} FI_PROVIDER_PATH={prefix}/lib {OFI_TCP}"
            f" I_MPI_FABRICS={'shm' if transport == 'shm' else 'ofi I_MPI_COLL_INTRANODE=pt2pt'}"
            f" {'I_MPI_PIN=0 I_MPI_THREAD_YIELD=2 I_MPI_SPIN_COUNT=1' if shares_cores else ''}"
            f" {prefix}/bin/mpiexec.hydra -n {ranks} -hosts localhost"
        )

    yield entry(transport, program, launcher, "Intel MPI, default")
    yield entry(transport, program, launcher, "Intel MPI, heap kept", KEEP_HEAP, any_cell)


def mpi_entries(transport: str) -> Iterator[Entry]:
    """`transport` is shm or tcp. The build links to each library that it has found."""
    yield from open_mpi(transport, BIN / "bench_mpi", "mpirun", 4)
    if (prefix := BIN / "openmpi").exists():
        yield from open_mpi(transport, BIN / "bench_openmpi", f"{prefix.resolve()}/bin/mpirun", 5)
    if (prefix := BIN / "mpich").exists():
        yield from mpich(transport, BIN / "bench_mpich", prefix.resolve())
    if (prefix := BIN / "impi-devel").exists():
        yield from intel_mpi(transport, BIN / "bench_impi-devel", prefix.resolve())
