"""Which variables the imports read and write, and how to set a read right for another rank."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

# These differ between ranks, or in time, although the script does not touch them.
LAUNCHER_VARIABLES = frozenset(
    {"RANK", "LOCAL_RANK", "ROLE_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}
    | {"RINGMEND_RANK", "RINGMEND_WORKER", "RINGMEND_PEERS", "RINGMEND_METRICS"}
    | {"_RINGMEND_JOINED", "TORCHELASTIC_RUN_ID"}
)

# These go through the whole environment, and keep only the names with a prefix of their own, or
# pass it to a program that is not about ranks.
_SCANNERS = frozenset(
    {"ctypes.util", "fsspec.config", "networkx.utils.backends", "platform", "tqdm.utils"}
)


def _repair_lightning(module: Any) -> None:
    module.rank_zero_only.rank = module._get_rank() or 0


def _repair_torchmetrics(module: Any) -> None:
    module.rank_zero_only.rank = int(os.environ.get("LOCAL_RANK", 0))


# By module: what repeats the one statement in which it reads the rank.
REPAIRS: dict[str, Callable[[Any], None]] = {
    "lightning.fabric.utilities.rank_zero": _repair_lightning,
    "lightning_fabric.utilities.rank_zero": _repair_lightning,
    "torchmetrics.utilities.prints": _repair_torchmetrics,
}


class Read(NamedTuple):
    """Of one of the launcher's variables."""

    reader: str  # A module.
    name: str
    value: str | None


class Watch(dict[bytes, bytes]):
    """Stands in for the dict behind `os.environ` and `os.environb`."""

    def __init__(self, variables: Mapping[bytes, bytes]) -> None:
        super().__init__(variables)
        self.reads: set[Read] = set()
        self.written: set[str] = set()

    def __getitem__(self, key: bytes) -> bytes:
        name = os.fsdecode(key)
        if name in LAUNCHER_VARIABLES and (reader := _reader()) not in _SCANNERS:
            value = self.get(key)
            self.reads.add(Read(reader, name, None if value is None else os.fsdecode(value)))
        # With this, torch.cuda.is_available() does not start the CUDA driver.
        if name == "PYTORCH_NVML_BASED_CUDA_CHECK" and _reader() == "torch.cuda":
            return b"1"
        return super().__getitem__(key)

    def __setitem__(self, key: bytes, value: bytes) -> None:
        self.written.add(os.fsdecode(key))
        super().__setitem__(key, value)


def _reader() -> str:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


@contextlib.contextmanager
def watched() -> Iterator[Watch]:
    views = vars(os.environ), vars(os.environb)
    plain = views[0]["_data"]
    watch = views[0]["_data"] = views[1]["_data"] = Watch(plain)
    try:
        yield watch
    finally:
        plain.clear()
        plain.update(watch.items())
        views[0]["_data"] = views[1]["_data"] = plain


def differences(first: Mapping[str, str], second: Mapping[str, str]) -> list[str]:
    """The names whose values differ, other than the launcher's."""
    return sorted({name for name, _ in first.items() ^ second.items()} - LAUNCHER_VARIABLES)


def assign(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
