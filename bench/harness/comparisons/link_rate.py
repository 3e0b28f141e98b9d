"""An all-reduce between network namespaces, beside the rate of their links."""

import sys

from support.hosts import RATE, make_hosts, peers_of, run_isolated
from support.processes import RINGMEND, Processes

from harness.text import MIB, format_size, print_table

SIZE = 25 * MIB


def bus_bandwidth(ranks: int, transport: str, seconds: float, *options: str) -> float:
    """In bits per second. A rank that is falsely lost fails the run."""
    flags = f"--json --transport {transport} --sizes {SIZE} --seconds {seconds}".split()
    commands = [
        ["ip", "netns", "exec", f"host{n}", RINGMEND, "bench", *flags, *options]
        for n in range(ranks)
    ]
    with Processes() as job:
        (row,) = job.run_ranks(
            list(zip(commands, job.plan_job(ranks, peers_of(ranks)), strict=True))
        )
    return float(row["busbw"]) * 8e9


def check_network(seconds: float) -> None:
    """Bus bandwidth over links of 1 Gbit/s, between network namespaces."""
    run_isolated(__name__, seconds)


def main(seconds: float) -> None:
    make_hosts()
    rows = []
    for ranks in (2, 4):
        for transport in ("tcp", "grpc"):
            rate = bus_bandwidth(ranks, transport, seconds)
            rows.append([f"`{transport}`", ranks, f"{rate / 1e6:.0f}", f"{rate / RATE:.1%}"])
    print_table([format_size(SIZE), "Ranks", "Bus bandwidth (Mbit/s)", "Of the link"], rows)


if __name__ == "__main__":
    main(float(sys.argv[1]))
