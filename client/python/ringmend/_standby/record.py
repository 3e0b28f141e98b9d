"""What a rank has imported, and what its environment was at each import."""

import json
import os
import sys
import zlib
from typing import NamedTuple

Environment = dict[str, str]

_OWN_FOLDERS = (
    os.path.dirname(os.path.dirname(__file__)) + "/",
    os.path.dirname(os.__file__) + "/",
)


class Unfit(BaseException):
    """A standby could differ from a cold start. No `except Exception` in a library hides this."""


class Module(NamedTuple):
    origin: str
    environment: int  # An index into `Record.environments`.
    is_early: bool  # Imported before ringmend, so that its environment is known only afterwards.


class Record(NamedTuple):
    environments: list[Environment]  # The first is that in which ringmend was imported.
    modules: dict[str, Module]  # In the order of their import.
    checksums: dict[str, int | None]  # Of the user's own files, by path. None is unknown.
    command: list[str]  # sys.orig_argv
    surroundings: dict[str, str]  # When ringmend was imported.

    def environment_at(self, module: str) -> Environment:
        return self.environments[self.modules[module].environment]

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Record":
        environments, modules, *rest = json.loads(data)
        return cls(environments, {name: Module(*x) for name, x in modules.items()}, *rest)


def surroundings() -> dict[str, str]:
    """What libraries look at as they are imported, other than variables."""
    cores = sorted(os.sched_getaffinity(0))
    return {"working directory": os.getcwd(), "CPU affinity": str(cores)}


def origin_of(name: str) -> str | None:
    """Where the loaded module came from. None for an alias, or one that a library made up."""
    try:  # Any other way to ask would make a lazy module load.
        spec = object.__getattribute__(sys.modules[name], "__dict__")["__spec__"]
        origin = str(spec.origin) if spec.name == name else ""
    except (AttributeError, KeyError):
        return None
    return origin if origin in ("built-in", "frozen") or "/" in origin else None


def is_library(origin: str) -> bool:
    """Whether it is installed. A checkout, even an editable install, is the user's."""
    is_installed = "/site-packages/" in origin or "/dist-packages/" in origin
    return is_installed or "/" not in origin or origin.startswith(_OWN_FOLDERS)


def checksum_of(path: str) -> int | None:
    try:
        with open(path, "rb") as file:
            return zlib.crc32(file.read())
    except OSError:
        return None
