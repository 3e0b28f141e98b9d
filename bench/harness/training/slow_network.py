"""The checks of docs/slow-networks.md. As a program, it runs one of them in its own namespaces."""

import statistics
import subprocess
import sys
from pathlib import Path

from support.hosts import HOSTS, RATE, make_hosts, run_isolated

from harness.comparisons.link_rate import SIZE, bus_bandwidth
from harness.text import format_number, format_size, print_table

FORMATS = ("bfloat16", "int8", "int4")
FLOWS_PER_LINK = 8
FLOW_CLASSES = range(2, 258)  # Far more than the connections that a host opens in one job.


def check_compression(rounds: int, seconds: int) -> None:
    """Each compressed format beside the plain all-reduce, on 4 ranks with links of 1 Gbit/s."""
    run_isolated(__name__, "compression", rounds, seconds)


def check_streams(seconds: int) -> None:
    """1 and 8 streams on links of 1 Gbit/s, of which each connection may take an eighth."""
    run_isolated(__name__, "streams", seconds)


def check_accuracy(steps: int, plot: Path | None) -> None:
    """Fashion-MNIST at 100 Mbit/s: compression and DiLoCo through kills, beside DDP over Gloo."""
    run_isolated("harness.training.slow_training", steps, *([plot] if plot else []))


def time_formats(rounds: int, seconds: int) -> None:
    make_hosts()
    options = {"plain": [], **{f"`{name}`": ["--compress", name] for name in FORMATS}}
    bits = 8 * SIZE * 2 * (HOSTS - 1) / HOSTS  # Those that the bus bandwidth counts.
    times: dict[str, list[float]] = {name: [] for name in options}
    for _ in range(rounds):
        for name, flags in options.items():
            times[name].append(bits / bus_bandwidth(HOSTS, "tcp", seconds, *flags) * 1e3)
    plain = statistics.median(times["plain"])
    rows = []
    for name, values in times.items():
        median = statistics.median(values)
        spread = f"{format_number(min(values))} to {format_number(max(values))}"
        rows.append([name, format_number(median), spread, f"{plain / median:.2f}x"])
    print_table([format_size(SIZE), "Median (ms)", "Range (ms)", "Speed-up"], rows)


def limit_each_flow(host: int) -> None:
    """Gives each new connection a class of its own, under one class for the whole link."""
    burst = "burst 256kb cburst 256kb quantum 64000"
    classes = [
        "qdisc replace dev eth0 root handle 1: htb",
        f"class add dev eth0 parent 1: classid 1:1 htb rate {RATE} {burst}",
        *(
            f"class add dev eth0 parent 1:1 classid 1:{number:x} htb rate 8kbit burst 1600 "
            f"ceil {RATE // FLOWS_PER_LINK} cburst 32kb quantum 64000"
            for number in FLOW_CLASSES
        ),
    ]
    by_mark = ", ".join(f"{number} : 1:{number:x}" for number in FLOW_CLASSES)
    rules = f"""table ip flows {{ chain classify {{
        type filter hook postrouting priority 0
        ct mark 0 ct mark set numgen inc mod {len(FLOW_CLASSES)} offset {FLOW_CLASSES.start}
        meta priority set ct mark map {{ {by_mark} }}
    }}; }}"""
    on_host = ["ip", "netns", "exec", f"host{host}"]
    subprocess.run([*on_host, "tc", "-batch", "-"], input="\n".join(classes), text=True, check=True)
    subprocess.run([*on_host, "nft", "--file", "-"], input=rules, text=True, check=True)


def time_streams(seconds: int) -> None:
    make_hosts()
    for host in range(HOSTS):
        limit_each_flow(host)
    counts = (1, FLOWS_PER_LINK)
    rows = []
    for ranks in (2, HOSTS):
        for transport in ("tcp", "grpc"):
            rates = [bus_bandwidth(ranks, transport, seconds, "--streams", str(n)) for n in counts]
            rows.append([f"`{transport}`", ranks, *(f"{rate / RATE:.1%}" for rate in rates)])
    print_table([format_size(SIZE), "Ranks", *(f"`streams={n}`" for n in counts)], rows)


if __name__ == "__main__":
    numbers = map(int, sys.argv[2:])
    if sys.argv[1] == "compression":
        time_formats(*numbers)
    else:
        time_streams(*numbers)
