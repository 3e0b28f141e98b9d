"""Turns bench/compare's samples into tables and a plot."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from harness.contestants import DDP, RIVALS, TITLES, Cell
from harness.processes import BenchError
from harness.text import format_number, format_size, print_table


@dataclass(frozen=True)
class Sample:
    contestant: str
    settings: str
    cell: Cell
    time_us: float


Table = dict[str, dict[int, float]]  # Microseconds, by contestant and size.
Tables = dict[tuple[int, str, str], Table]  # By ranks, collective and dtype.


def tabulate(samples: Iterable[Sample]) -> Tables:
    """The median over the rounds, with the settings that make it least."""
    rounds = defaultdict(list)
    for sample in samples:
        rounds[sample.cell, sample.contestant, sample.settings].append(sample.time_us)
    tables: Tables = defaultdict(lambda: defaultdict(dict))
    for (cell, contestant, settings), times in rounds.items():
        table = tables[cell.ranks, cell.collective, cell.dtype]
        median = statistics.median(times)
        table[contestant][cell.size] = min(median, table[contestant].get(cell.size, median))
        if settings == "default" and f"{contestant}-default" in TITLES:
            table[f"{contestant}-default"][cell.size] = median
    return tables


def format_ratio(ratio: float) -> str:
    text = f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.0f}x"
    return f"*{text}*" if ratio < 1 else text


def print_tables(tables: Tables) -> None:
    for (ranks, collective, dtype), table in tables.items():
        print(f"### {collective}, {dtype}, {ranks} ranks\n")
        sizes = sorted({size for row in table.values() for size in row})
        names = [name for name in TITLES if name in table]
        if collective == DDP:
            columns, unit = ["Step"], "Steps per second"
            shown = {name: {size: 1e6 / table[name][size] for size in sizes} for name in names}
        else:
            columns, unit, shown = [*map(format_size, sizes)], "Time (µs)", table
        print_table(
            [unit, *columns],
            [[TITLES[name], *(format_number(shown[name][s]) for s in sizes)] for name in names],
        )
        pairs = [(own, peer) for own in names for peer in RIVALS.get(own, []) if peer in table]
        ratios = [
            [f"{TITLES[own]} / {TITLES[peer]}"]
            + [format_ratio(table[peer][size] / table[own][size]) for size in sizes]
            for own, peer in pairs
        ]
        if ratios:
            print_table(["Speed ratio", *columns], ratios)


# Colour and line for those that are drawn. Ringmend's lines are solid.
STYLES = {
    "shm": ("#0072b2", "-"),
    "shm-shared": ("#56b4e9", "-"),
    "tcp": ("#d55e00", "-"),
    "grpc": ("#e69f00", "-"),
    "mpi-shm": ("#0072b2", "--"),
    "mpi-tcp": ("#d55e00", "--"),
    "gloo": ("#009e73", "--"),
    "copy": ("#000000", ":"),
    "socket": ("#888888", ":"),
}


def plot(tables: Tables, path: Path) -> None:
    """Draws float32 all-reduce, with a panel for each number of ranks."""
    from matplotlib.figure import Figure  # Importing it takes a second.

    panels = {
        key[0]: table for key, table in tables.items() if key[1:] == ("all-reduce", "float32")
    }
    if not panels:
        raise BenchError("there is no float32 all-reduce to plot")
    figure = Figure(figsize=(2.5 + 3.6 * len(panels), 4.2), layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (ranks, table) in zip(row, sorted(panels.items()), strict=True):
        for name, (colour, line) in STYLES.items():
            sizes = sorted(table.get(name, {}))
            if sizes:
                rates = [size / table[name][size] / 1e3 for size in sizes]
                label = TITLES[name].replace("`", "")
                axes.loglog(sizes, rates, line, color=colour, marker=".", label=label)
        sizes = sorted({size for times in table.values() for size in times})
        axes.set_xticks(sizes, map(format_size, sizes), fontsize=8)
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.set_title(f"{ranks} ranks")
    row[0].set_ylabel("float32 all-reduce: size / time (GB/s)")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)
