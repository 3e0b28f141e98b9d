"""Hosts in network namespaces, with links of a limited rate."""

import subprocess
import sys

from support.processes import DIES_WITH_PARENT, JobError

RATE = 10**9  # Bits per second, each way.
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
        raise JobError("the run between network namespaces failed")


def make_hosts(rate: int = RATE, *, count: int = HOSTS) -> None:
    burst = (256 << 10) * rate // RATE  # What the link carries in 2 ms.
    run("mount -t tmpfs tmpfs /run", "ip link add switch type bridge", "ip link set switch up")
    for host in range(count):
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
