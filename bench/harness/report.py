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
    part: str
    contestant: str
    settings: str
    cell: Cell
    time_us: float


Table = dict[str, dict[int, float]]  # Microseconds, by contestant and size.
Tables = dict[tuple[str, int, str, str], Table]  # By part, ranks, collective and dtype.


def tabulate(samples: Iterable[Sample]) -> Tables:
    """The median over the rounds, with the settings that make it least."""
    rounds = defaultdict(list)
    for sample in samples:
        rounds[sample.part, sample.cell, sample.contestant, sample.settings].append(sample.time_us)
    tables: Tables = defaultdict(lambda: defaultdict(dict))
    for (part, cell, contestant, settings), times in rounds.items():
        table = tables[part, cell.ranks, cell.collective, cell.dtype]
        median = statistics.median(times)
        table[contestant][cell.size] = min(median, table[contestant].get(cell.size, median))
        if settings == "default" and f"{contestant}-default" in TITLES:
            table[f"{contestant}-default"][cell.size] = median
    return tables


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
            for peer in filter(table.__contains__, RIVALS.get(name, [])):
                cells = {s: format_ratio(t / own[s]) for s, t in table[peer].items() if s in own}
                title = f"{TITLES[name]} / {TITLES[peer]}"
                ratios.append([title, *(cells.get(size, "") for size in sizes)])
        columns = ["Training" if collective == DDP else format_size(size) for size in sizes]
        print_table(["Steps per second" if collective == DDP else "Time (µs)", *columns], times)
        if ratios:
            print_table(["Speed ratio", *columns], ratios)
        if part == "large" and len(sizes) > 1:
            print_growth(table, sizes[0], sizes[-1])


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

    panels: dict[int, Table] = defaultdict(dict)
    for (_, ranks, collective, dtype), table in tables.items():
        if (collective, dtype) == ("all-reduce", "float32"):
            for name, times in table.items():
                panels[ranks][name] = times | panels[ranks].get(name, {})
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
        axes.set_xticks(sizes, map(format_size, sizes), fontsize=9, rotation=45)
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.set_title(f"{ranks} ranks")
    row[0].set_ylabel("float32 all-reduce: size / time (GB/s)")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)
