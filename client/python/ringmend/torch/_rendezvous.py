"""Embedded workers learn each other's addresses, and a job token, through torch's store."""

import contextlib
import ipaddress
import json
import os
import secrets
import socket
import time
from collections.abc import Iterator
from typing import Any

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

import ringmend

_CREDENTIAL_VARIABLES = (
    "RINGMEND_TOKEN",
    "RINGMEND_TOKEN_FILE",
    "RINGMEND_TLS_CERT",
    "RINGMEND_INSECURE",
)


def join_through_store(store: Store, rank: int, size: int, timeout: float) -> ringmend.Group:
    exchange = Exchange(store, rank, size, timeout)
    host, port = _listen_address()
    if host is None:
        host = _address_towards(_host_of(store))
    hosts = exchange.all_gather("hosts", host)
    # On the store's own machine its name often resolves to loopback, which others cannot reach.
    remote = next((other for other in hosts if not _is_loopback(other)), None)
    if remote is not None and _is_loopback(host):
        host = _address_towards(remote)

    with _reserved(host, port) as address:
        token = secrets.token_hex(32) if rank == 0 else None
        peers, tokens = zip(*exchange.all_gather("peers", (address, token)), strict=True)
        has_credentials = any(os.environ.get(name) for name in _CREDENTIAL_VARIABLES)
        with _hidden("RINGMEND_WORKER"), _hidden("RINGMEND_CLUSTER"):
            return ringmend.init(
                rank=rank, peers=peers, listen=address, token=None if has_credentials else tokens[0]
            )


class Exchange:
    """An all-gather over a store that may still hold the keys of earlier attempts.

    torchrun keeps its store across restarts, and its count of them can differ between machines.
    So rank 0 gives each round a random name, and the others accept only a result that contains
    their own random nonce.
    """

    def __init__(self, store: Store, rank: int, size: int, timeout: float) -> None:
        self._store = store
        self._rank = rank
        self._size = size
        self._timeout = timeout

    def all_gather(self, topic: str, value: Any) -> list[Any]:
        entry = json.dumps([secrets.token_hex(8), value])
        entries = self._lead(topic, entry) if self._rank == 0 else self._follow(topic, entry)
        return [json.loads(entry)[1] for entry in entries]

    def _lead(self, topic: str, entry: str) -> list[str]:
        round_name = secrets.token_hex(8)
        keys = [f"{round_name}/{rank}" for rank in range(self._size)]
        self._store.set(keys[0], entry)
        self._store.set(topic, round_name)
        for _ in self._attempts():
            if self._store.check(keys):
                entries = [self._store.get(key).decode() for key in keys]
                self._store.set(f"{round_name}/all", json.dumps(entries))
                return entries
        raise self._timed_out(round_name)

    def _follow(self, topic: str, entry: str) -> list[str]:
        entered = None
        for _ in self._attempts():
            round_name = self._read(topic)
            if round_name != entered:
                self._store.set(f"{round_name}/{self._rank}", entry)
                entered = round_name
            entries: list[str] = json.loads(self._read(f"{round_name}/all") or "[]")
            if entry in entries:
                return entries
        raise self._timed_out(entered)

    def _read(self, key: str) -> str | None:
        return self._store.get(key).decode() if self._store.check([key]) else None

    def _attempts(self) -> Iterator[None]:
        """Yields with backoff until the timeout. Store.wait would miss a new round, and Ctrl-C."""
        deadline = time.monotonic() + self._timeout
        pause = 0.001
        while time.monotonic() < deadline:
            yield
            time.sleep(pause)
            pause = min(pause * 1.5, 0.2)

    def _timed_out(self, round_name: str | None) -> ringmend.TimeoutError:
        absent = [0]
        if round_name is not None and self._read(f"{round_name}/all") is None:
            keys = {rank: f"{round_name}/{rank}" for rank in range(self._size)}
            absent = [rank for rank, key in keys.items() if not self._store.check([key])] or [0]
        names = ("rank " if len(absent) == 1 else "ranks ") + ", ".join(map(str, absent))
        return ringmend.TimeoutError(
            f"{names} did not reach init_process_group within {self._timeout:g}s", absent
        )


def _listen_address() -> tuple[str | None, int]:
    """The address that the user chose, if any, and the port, which is 0 for any."""
    listen = os.environ.get("RINGMEND_LISTEN", "").strip()
    if not listen:
        return None, 0
    host, _, port = listen.rpartition(":")
    try:
        address = socket.getaddrinfo(host.strip("[]"), int(port))[0][4][0]
    except (OSError, ValueError) as error:
        raise ValueError(f"RINGMEND_LISTEN={listen} is not a usable HOST:PORT: {error}") from None
    return None if ipaddress.ip_address(address).is_unspecified else str(address), int(port)


def _host_of(store: Store) -> str:
    """The machine that serves `store`. For a FileStore, this machine."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, TCPStore) else socket.gethostname()


def _address_towards(host: str) -> str:
    """This machine's address on its route to `host`, or loopback if there is no route."""
    with contextlib.suppress(socket.gaierror):
        for family, kind, _, _, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)  # Sends nothing.
                return str(probe.getsockname()[0])
    return "127.0.0.1"


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


@contextlib.contextmanager
def _reserved(host: str, port: int) -> Iterator[str]:
    """Keeps a port from being handed to anyone else, while the worker may still bind it."""
    ipv6 = ":" in host
    with socket.socket(socket.AF_INET6 if ipv6 else socket.AF_INET) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            holder.bind((host, port))
        except OSError as error:
            raise ringmend.Error(f"cannot listen on {host}, port {port}: {error}") from None
        port = holder.getsockname()[1]
        yield f"[{host}]:{port}" if ipv6 else f"{host}:{port}"


@contextlib.contextmanager
def _hidden(variable: str) -> Iterator[None]:
    """Keeps a variable that describes the launcher's job from applying to this one."""
    value = os.environ.pop(variable, None)
    try:
        yield
    finally:
        if value is not None:
            os.environ[variable] = value
