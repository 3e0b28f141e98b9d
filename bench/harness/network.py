"""Hosts in network namespaces with limited links, and an all-reduce between them at 1 Gbit/s."""

import subprocess
import sys

from harness.processes import DIES_WITH_PARENT, RINGMEND, BenchError, Processes
from harness.text import KIB, MIB, format_size, print_table

RATE = 10**9  # Bits per second, each way.
SIZE = 25 * MIB
HOSTS = 4


def run(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)


def address_of(host: int) -> str:
    return f"10.77.0.{host + 1}"


def peers_of(ranks: int) -> list[str]:
    return [f"{address_of(host)}:7400" for host in range(ranks)]


def run_isolated(module: str, *arguments: object) -> None:
    """Runs `module` where it can make hosts: in namespaces that end with it, and need no root."""
    isolated = [*DIES_WITH_PARENT, "unshare", "--map-root-user", "--net", "--mount"]
    if subprocess.call([*isolated, sys.executable, "-m", module, *map(str, arguments)]) != 0:
        raise BenchError("the run between network namespaces failed")


def make_hosts(rate: int = RATE) -> None:
    burst = 256 * KIB * rate // RATE  # What the link carries in 2 ms.
    run("mount -t tmpfs tmpfs /run", "ip link add switch type bridge", "ip link set switch up")
    for host in range(HOSTS):
        name = f"host{host}"
        run(
            f"ip netns add {name}",
            f"ip link add {name} type veth peer name eth0 netns {name}",
            f"ip link set {name} master switch up",
            f"ip -n {name} address add {address_of(host)}/24 dev eth0",
            f"ip -n {name} link set eth0 up",
            f"ip -n {name} link set lo up",
            f"tc -n {name} qdisc add dev eth0 root tbf rate {rate} burst {burst} latency 20ms",
        )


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
