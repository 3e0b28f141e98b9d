"""This machine's network interfaces, and the one that the environment chooses."""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
from pathlib import Path

_SIOCGIFADDR = 0x8915


def interface_addresses() -> dict[str, str]:
    """One address for each interface that has any. That of the default route comes first."""
    addresses = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # It has no IPv4 address.
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", os.fsencode(name)))
                addresses[name] = socket.inet_ntoa(reply[20:24])
    for digits, *_, name in _table("if_inet6"):
        address = ipaddress.IPv6Address(int(digits, 16))
        if not address.is_link_local:
            addresses.setdefault(name, str(address))
    default = {name for name, destination, *_ in _table("route") if destination == "00000000"}
    return dict(sorted(addresses.items(), key=lambda item: item[0] not in default))


def _table(name: str) -> list[list[str]]:
    try:
        return [
            line.split() for line in Path("/proc/thread-self/net", name).read_text().splitlines()
        ]
    except OSError:
        return []


def chosen_addresses(interfaces: dict[str, str]) -> list[str]:
    """Those that GLOO_SOCKET_IFNAME allows, or else NCCL_SOCKET_IFNAME. Empty if neither is set."""
    if text := os.environ.get(variable := "GLOO_SOCKET_IFNAME", "").strip():
        names = [name.strip() for name in text.split(",") if name.strip() in interfaces]
    elif text := os.environ.get(variable := "NCCL_SOCKET_IFNAME", "").strip():
        # A list of prefixes. After "=" they are whole names, and after "^" they are excluded.
        patterns = text.removeprefix("^")
        exact = patterns.startswith("=")
        entries = tuple(filter(None, map(str.strip, patterns.removeprefix("=").split(","))))
        names = [
            name
            for name in interfaces
            if (name in entries if exact else name.startswith(entries)) != text.startswith("^")
        ]
        names.sort(key=lambda name: is_loopback(interfaces[name]))
    else:
        return []
    if not names:
        raise ValueError(
            f"{variable}={text} matches no interface with an address; "
            f"there are {', '.join(interfaces)}"
        )
    return [interfaces[name] for name in names]


def address_towards(host: str) -> str:
    """This machine's address on its route to `host`, or loopback if there is no route."""
    with contextlib.suppress(socket.gaierror):
        for family, kind, _, _, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)  # Sends nothing.
                return str(probe.getsockname()[0])
    return "127.0.0.1"


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
