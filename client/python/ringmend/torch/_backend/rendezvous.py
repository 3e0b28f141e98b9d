"""Embedded workers learn each other's addresses, and a job token, through torch's store."""

import contextlib
import ipaddress
import json
import os
import secrets
import socket
import time
from collections.abc import Iterator, Sequence
from typing import Any

from torch.distributed import PrefixStore, Store, TCPStore

import ringmend
from ringmend import _core
from ringmend._join import inherited_job, init_with_ranks

_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
_CREDENTIAL_VARIABLES = (
    "RINGMEND_TOKEN",
    "RINGMEND_TOKEN_FILE",
    "RINGMEND_TLS_CERT",
    "RINGMEND_INSECURE",
)


def join_through_store(store: Store, rank: int, ranks: list[int], timeout: float) -> ringmend.Group:
    """`rank` is a position in `ranks`, which has the number by which the user knows each rank."""
    exchange = Exchange(store, rank, len(ranks), timeout, ranks)
    host, bound_host, wanted_port = _choose_address(exchange, store)
    with _reserved(bound_host, wanted_port) as port:
        listen = _host_port(bound_host, port)
        token = secrets.token_hex(32) if rank == 0 else None
        entries = exchange.all_gather("peers", (_host_port(host, port), token))
        peers, tokens = zip(*entries, strict=True)
        has_credentials = any(os.environ.get(name) for name in _CREDENTIAL_VARIABLES)
        token = None if has_credentials else tokens[0]
        return init_with_ranks(ranks, rank=rank, peers=peers, listen=listen, token=token)


def all_agree(store: Store, rank: int, size: int, answer: bool, timeout: float) -> bool:
    """Whether every rank's `answer` is true.

    The first answers stay in the store, so a replacement that asks again waits for no one.
    """

    def wait_for_all(topic: str) -> list[str]:
        keys = [f"{topic}/{other}" for other in range(size)]
        for _ in _attempts(timeout):
            if store.check(keys):
                return keys
        raise _absent([other for other, key in enumerate(keys) if not store.check([key])], timeout)

    store.compare_set(f"answer/{rank}", "", str(answer))
    if not answer or any(store.get(key) != b"True" for key in wait_for_all("answer")):
        return False
    store.add(f"read/{rank}", 1)
    if rank == 0:  # It may host the store, and must not exit while others still read.
        wait_for_all("read")
    return True


def _choose_address(exchange: "Exchange", store: Store) -> tuple[str, str, int]:
    """The host to announce, the host to bind, and the port, which is 0 for any.

    Every rank raises if the address of any rank is unusable, so that none waits for the timeout.
    """
    public = _core.external_addresses()
    own: dict[str, Any] = {"addresses": public, "network": [_core.host_id(), sorted(public)]}
    try:
        listen, port = _listen_address()
        is_specific = listen is not None and not ipaddress.ip_address(listen).is_unspecified
        if listen and is_specific:
            host = listen
        else:
            host = _core.choose_own_host(_address_towards(_host_of(store)))
        own["host"] = host
    except ValueError as error:
        own["error"] = str(error)
    ranks = exchange.all_gather("hosts", own)
    for rank, entry in zip(exchange.global_ranks, ranks, strict=True):
        if "error" in entry:
            raise ValueError(f"rank {rank}: {entry['error']}")

    remote = [entry for entry in ranks if entry["network"] != own["network"]]
    is_chosen = is_specific or any(os.environ.get(x, "").strip() for x in _INTERFACE_VARIABLES)
    if _is_loopback(host) and not is_chosen:
        # A machine's own name often resolves to loopback, which other machines cannot reach. An
        # address that both have, such as that of Docker's bridge, does not lead to the other one.
        targets = [entry["host"] for entry in ranks]
        targets += [x for entry in remote for x in entry["addresses"] if x not in public]
        routes = (_address_towards(target) for target in targets if not _is_loopback(target))
        host = next((address for address in routes if not _is_loopback(address)), host)
    if remote:
        hosts = exchange.all_gather("routes", host)
        for rank, address in zip(exchange.global_ranks, hosts, strict=True):
            if _is_loopback(address):
                raise ringmend.Error(
                    f"rank {rank} has only the loopback address {address}, which ranks on other "
                    "hosts cannot reach: correct its host's name in /etc/hosts, or name its "
                    "interface in GLOO_SOCKET_IFNAME, or its address in RINGMEND_LISTEN"
                )
    if listen and is_specific and not _is_local(listen):  # It is the address of a NAT.
        return host, "::" if ":" in host else "0.0.0.0", port
    return host, listen or host, port


class Exchange:
    """An all-gather over a store that may still hold the keys of earlier attempts.

    torchrun keeps its store across restarts, and its count of them can differ between machines.
    So rank 0 gives each round a random name, and the others accept only a result that contains
    their own random nonce.
    """

    def __init__(
        self, store: Store, rank: int, size: int, timeout: float, global_ranks: Sequence[int] = ()
    ) -> None:
        self.global_ranks = global_ranks or range(size)  # For errors.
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
        for _ in _attempts(self._timeout):
            if self._store.check(keys):
                entries = [self._store.get(key).decode() for key in keys]
                self._store.set(f"{round_name}/all", json.dumps(entries))
                return entries
        raise self._timed_out(round_name)

    def _follow(self, topic: str, entry: str) -> list[str]:
        entered = None
        for _ in _attempts(self._timeout):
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

    def _timed_out(self, round_name: str | None) -> ringmend.TimeoutError:
        absent = [0]
        if round_name is not None and self._read(f"{round_name}/all") is None:
            keys = {rank: f"{round_name}/{rank}" for rank in range(self._size)}
            absent = [rank for rank, key in keys.items() if not self._store.check([key])] or [0]
        return _absent([self.global_ranks[rank] for rank in absent], self._timeout)


def _attempts(timeout: float) -> Iterator[None]:
    """Yields with backoff until the timeout. Store.wait would miss a new round, and Ctrl-C."""
    deadline = time.monotonic() + timeout
    pause = 0.001
    while time.monotonic() < deadline:
        yield
        time.sleep(pause)
        pause = min(pause * 1.5, 0.2)


def _absent(ranks: list[int], timeout: float) -> ringmend.TimeoutError:
    names = ("rank " if len(ranks) == 1 else "ranks ") + ", ".join(map(str, ranks))
    return ringmend.TimeoutError(
        f"{names} did not reach init_process_group within {timeout:g}s", ranks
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
    # The worker of an inherited job has the port.
    return str(address), 0 if inherited_job() else int(port)


def innermost(store: Store) -> Store:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store


def _host_of(store: Store) -> str:
    """The machine that serves `store`. For a FileStore, this machine."""
    store = innermost(store)
    return store.host if isinstance(store, TCPStore) else socket.gethostname()


def _address_towards(host: str) -> str:
    """This machine's address on its route to `host`, or loopback if there is no route."""
    with contextlib.suppress(socket.gaierror):
        for *_, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            if address := _core.source_address_for(str(target[0])):
                return address
    return "127.0.0.1"


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _socket_for(host: str) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)


def _is_local(host: str) -> bool:
    with contextlib.suppress(OSError), _socket_for(host) as probe:
        probe.bind((host, 0))
        return True
    return False


def _host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@contextlib.contextmanager
def _reserved(host: str, port: int) -> Iterator[int]:
    """Keeps a port from being handed to anyone else, while the worker may still bind it."""
    with _socket_for(host) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            holder.bind((host, port))
        except OSError as error:
            raise ringmend.Error(f"cannot listen on {host}, port {port}: {error}") from None
        yield holder.getsockname()[1]
