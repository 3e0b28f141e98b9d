"""Turns bench/compare's samples into tables and a plot."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from support.processes import JobError

from harness.comparisons.sweep import DDP, Cell
from harness.text import format_number, format_size, print_table


@dataclass(frozen=True)
class Row:
    """How one implementation is shown."""

    title: str
    baselines: Sequence[str] = ()  # The rows that get a speed ratio against this one.
    colour: str | None = None  # Rows without one are left out of the plot.
    line: str = "-"


# In the order of a table's rows.
ROWS = {
    "shm": Row("`shm`", ["mpi-shm", "mpi-shm-default", "gloo"], colour="#0072b2"),
    "shm-bound": Row("`shm`, bound to cores", ["mpi-shm"]),
    "shm-shared": Row("`shm`, shared buffers", ["mpi-shm"], colour="#56b4e9"),
    "shm-out": Row("`shm`, `out=`"),
    "continue": Row("`shm`, `continue`", ["shm", "gloo"]),
    "continue-out": Row("`shm`, `continue`, `out=`", ["shm-out", "shm"]),
    "subgroup": Row("`shm`, `abort` subgroup under `continue`", ["shm"]),
    "daemon": Row("Daemons", ["mpi-shm"]),
    "daemon-shared": Row("Daemons, shared buffers", ["mpi-shm"]),
    "tcp": Row("`tcp`", ["mpi-tcp", "mpi-tcp-default", "gloo"], colour="#d55e00"),
    "grpc": Row("`grpc`", ["gloo"], colour="#e69f00"),
    "tcp-tls": Row("`tcp` with TLS", ["grpc-tls", "tcp", "gloo"]),
    "grpc-tls": Row("`grpc` with TLS"),
    "torch": Row("PyTorch backend", ["gloo"]),
    "torch-daemon": Row("PyTorch backend, daemons", ["gloo"]),
    "mpi-shm": Row("MPI shm, best", colour="#0072b2", line="--"),
    "mpi-shm-default": Row("MPI shm, default"),
    "mpi-tcp": Row("MPI TCP, best", colour="#d55e00", line="--"),
    "mpi-tcp-default": Row("MPI TCP, default"),
    "gloo": Row("Gloo", colour="#009e73", line="--"),
    "pass": Row("Pass over the tensor"),
    "copy": Row("Memory copy", colour="#000000", line=":"),
    "socket": Row("Bare socket", colour="#888888", line=":"),
    "cuda": Row("CUDA tensors", ["nccl"]),
    "cuda-daemon": Row("CUDA tensors, daemons", ["nccl"]),
    "nccl": Row("Plain NCCL"),
}
TITLES = {name: row.title for name, row in ROWS.items()}


TableKey = tuple[str, int, str, str]  # Part, ranks, collective and dtype.


@dataclass(frozen=True)
class Sample:
    part: str
    contestant: str  # The implementation. Files from --save use this key.
    settings: str
    cell: Cell
    time_us: float

    def table_key(self) -> TableKey:
        return self.part, self.cell.ranks, self.cell.collective, self.cell.dtype


Table = dict[str, dict[int, float]]  # Microseconds, by implementation and size.
Tables = dict[TableKey, Table]


def medians_of(samples: Iterable[Sample]) -> list[Sample]:
    """For each cell and choice of settings, the median over its rounds. The slowest are first."""
    rounds = defaultdict(list)
    for sample in samples:
        rounds[replace(sample, time_us=0)].append(sample.time_us)
    medians = [replace(key, time_us=statistics.median(times)) for key, times in rounds.items()]
    return sorted(medians, key=lambda sample: -sample.time_us)


def tabulate(samples: Sequence[Sample]) -> Tables:
    """For each cell, the median over the rounds under the fastest settings."""
    tables: Tables = {sample.table_key(): defaultdict(dict) for sample in samples}
    for sample in medians_of(samples):
        table, name = tables[sample.table_key()], sample.contestant
        table[name][sample.cell.size] = sample.time_us
        if sample.settings.endswith("default") and f"{name}-default" in TITLES:
            table[f"{name}-default"][sample.cell.size] = sample.time_us
    return tables


def print_fastest_mpi(samples: Sequence[Sample]) -> None:
    fastest: dict[tuple[TableKey, str], dict[int, str]] = defaultdict(dict)
    for sample in medians_of(samples):
        if sample.contestant.startswith("mpi-"):
            fastest[sample.table_key(), sample.contestant][sample.cell.size] = sample.settings
    rows = [
        [
            f"{part}: {collective}, {ranks} ranks, {TITLES[name]}",
            "; ".join(f"{format_size(size)}: {cells[size]}" for size in sorted(cells)),
        ]
        for ((part, ranks, collective, _), name), cells in sorted(fastest.items())
    ]
    if rows:
        print_table(["Row", "The fastest library and settings"], rows)


def format_ratio(ratio: float) -> str:
    text = f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.0f}x"
    return f"*{text}*" if ratio < 1 else text


def print_growth(table: Table, small: int, large: int) -> None:
    rows = [
        [TITLES[name], f"{table[name][large] / large / (table[name][small] / small):.2f}x"]
        for name in TITLES
        if table.get(name, {}).keys() >= {small, large}
    ]
    print_table(["Time per byte", f"{format_size(large)} / {format_size(small)}"], rows)


def print_tables(tables: Tables) -> None:
    for (part, ranks, collective, dtype), table in tables.items():
        print(f"### {part}: {collective}, {dtype}, {ranks} ranks\n")
        sizes = sorted({size for row in table.values() for size in row})
        times, ratios = [], []
        for name in filter(table.__contains__, TITLES):
            own = table[name]
            cells = {s: format_number(1e6 / t if collective == DDP else t) for s, t in own.items()}
            times.append([TITLES[name], *(cells.get(size, "") for size in sizes)])
            for other in filter(table.__contains__, ROWS[name].baselines):
                cells = {s: format_ratio(t / own[s]) for s, t in table[other].items() if s in own}
                title = f"{TITLES[name]} / {TITLES[other]}"
                ratios.append([title, *(cells.get(size, "") for size in sizes)])
        columns = ["Training" if collective == DDP else format_size(size) for size in sizes]
        print_table(["Steps per second" if collective == DDP else "Time (µs)", *columns], times)
        if ratios:
            print_table(["Speed ratio", *columns], ratios)
        if part == "large" and len(sizes) > 1:
            print_growth(table, sizes[0], sizes[-1])


def plot(tables: Tables, path: Path) -> None:
    """Draws float32 all-reduce, with a panel for each number of ranks."""
    from matplotlib.figure import Figure  # Importing it takes a second.

    panels: dict[int, Table] = defaultdict(dict)
    for (part, ranks, collective, dtype), table in tables.items():
        if (collective, dtype) == ("all-reduce", "float32") and part not in ("bursts", "one-rank"):
            for name, times in table.items():
                panels[ranks][name] = times | panels[ranks].get(name, {})
    if not panels:
        raise JobError("there is no float32 all-reduce to plot")
    figure = Figure(figsize=(2.5 + 3.6 * len(panels), 4.2), layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (ranks, table) in zip(row, sorted(panels.items()), strict=True):
        for name, style in ROWS.items():
            sizes = sorted(table.get(name, {}))
            if sizes and style.colour:
                rates = [size / table[name][size] / 1e3 for size in sizes]
                label = style.title.replace("`", "")
                axes.loglog(sizes, rates, style.line, color=style.colour, marker=".", label=label)
        sizes = sorted({size for times in table.values() for size in times})
        axes.set_xticks(sizes, map(format_size, sizes), fontsize=9, rotation=45)
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.set_title(f"{ranks} ranks")
    row[0].set_ylabel("float32 all-reduce: size / time (GB/s)")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)
