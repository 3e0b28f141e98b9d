"""All-reduce between network namespaces whose links are limited to 1 Gbit/s."""

import subprocess
import sys

from harness.processes import RINGMEND, BenchError, Processes
from harness.text import MIB, format_size, print_table

RATE = 10**9  # Bits per second, each way.
SIZE = 25 * MIB


def run(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)


def address_of(host: int) -> str:
    return f"10.77.0.{host + 1}"


def make_hosts(hosts: int) -> None:
    run("mount -t tmpfs tmpfs /run", "ip link add switch type bridge", "ip link set switch up")
    for host in range(hosts):
        name = f"host{host}"
        run(
            f"ip netns add {name}",
            f"ip link add {name} type veth peer name eth0 netns {name}",
            f"ip link set {name} master switch up",
            f"ip -n {name} address add {address_of(host)}/24 dev eth0",
            f"ip -n {name} link set eth0 up",
            f"ip -n {name} link set lo up",
            f"tc -n {name} qdisc add dev eth0 root tbf rate {RATE} burst 256kb latency 20ms",
        )


def bus_bandwidth(ranks: int, transport: str, seconds: float) -> float:
    """In bits per second. A rank that is falsely lost fails the run."""
    peers = [f"{address_of(host)}:7400" for host in range(ranks)]
    flags = f"--json --transport {transport} --sizes {SIZE} --seconds {seconds}".split()
    commands = [
        ["ip", "netns", "exec", f"host{n}", RINGMEND, "bench", *flags] for n in range(ranks)
    ]
    with Processes() as job:
        (row,) = job.run_ranks(list(zip(commands, job.plan_job(ranks, peers), strict=True)))
    return float(row["busbw"]) * 8e9


def check_network(seconds: float) -> None:
    """Bus bandwidth over links of 1 Gbit/s, between network namespaces."""
    # The hosts are made inside namespaces that end with this process, and that need no root.
    isolated = ["unshare", "--map-root-user", "--net", "--mount"]
    if subprocess.call([*isolated, sys.executable, "-m", __name__, str(seconds)]) != 0:
        raise BenchError("the run between network namespaces failed")


def main(seconds: float) -> None:
    make_hosts(4)
    rows = []
    for ranks in (2, 4):
        for transport in ("tcp", "grpc"):
            rate = bus_bandwidth(ranks, transport, seconds)
            rows.append([f"`{transport}`", ranks, f"{rate / 1e6:.0f}", f"{rate / RATE:.1%}"])
    print_table([format_size(SIZE), "Ranks", "Bus bandwidth (Mbit/s)", "Of the link"], rows)


if __name__ == "__main__":
    main(float(sys.argv[1]))
