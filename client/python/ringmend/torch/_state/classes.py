"""Names the classes of values, and finds them again without importing anything."""

import base64
import datetime
import decimal
import fractions
import pathlib
import sys
import uuid
from collections.abc import Callable
from typing import Any

import torch

import ringmend

# Values that a few plain ones describe: how to get those, and how to make the value from them.
_SIMPLE: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    **dict.fromkeys(
        (pathlib.PurePath, decimal.Decimal, fractions.Fraction, uuid.UUID, torch.device),
        (str, lambda kind, text: kind(text)),
    ),
    **dict.fromkeys(
        (datetime.date, datetime.time),
        (lambda x: x.isoformat(), lambda kind, text: kind.fromisoformat(text)),
    ),
    **dict.fromkeys(
        (torch.dtype, torch.layout, torch.memory_format, torch.qscheme),
        (lambda x: str(x).removeprefix("torch."), lambda _, name: getattr(torch, name)),
    ),
    **dict.fromkeys(
        (range, slice), (lambda x: [x.start, x.stop, x.step], lambda kind, parts: kind(*parts))
    ),
    datetime.timedelta: (
        lambda x: [x.days, x.seconds, x.microseconds],
        lambda kind, parts: kind(*parts),
    ),
    complex: (lambda x: [x.real, x.imag], lambda kind, parts: kind(*parts)),
    **dict.fromkeys(
        (bytes, bytearray),
        (lambda x: base64.b64encode(x).decode(), lambda kind, text: kind(base64.b64decode(text))),
    ),
    # These three are reached only by subclasses.
    int: (int.__int__, int.__new__),
    float: (float.__float__, float.__new__),
    str: (str.__str__, str.__new__),
}
SIMPLE_TYPES = tuple(_SIMPLE)


def take_apart(value: object) -> Any:
    """For an instance of SIMPLE_TYPES."""
    return _functions_for(type(value))[0](value)


def put_together(kind: type, parts: Any) -> Any:
    return _functions_for(kind)[1](kind, parts)


def _functions_for(kind: type) -> tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]:
    for base in kind.__mro__:
        if base in _SIMPLE:
            return _SIMPLE[base]
    raise ringmend.MismatchError(f"the state has a {kind.__name__} that is no simple value")


def name_of(kind: type) -> str:
    # The private module of a public class differs between versions of Python.
    package = kind.__module__.partition(".")[0]
    module = package if find_class(f"{package}:{kind.__qualname__}") is kind else kind.__module__
    return f"{module}:{kind.__qualname__}"


def find_class(name: str) -> type | None:
    """The class of that name, if its module has been imported and it is not local to a function."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for attribute in path.split("."):
        found = getattr(found, "__dict__", {}).get(attribute)  # A lazy module imports on getattr.
    return found if isinstance(found, type) else None


def is_allowed_by_program(kind: object) -> bool:
    """Whether the program has passed it to torch.serialization.add_safe_globals."""
    entries = torch.serialization.get_safe_globals()
    return any(kind is (x[0] if isinstance(x, tuple) else x) for x in entries)
