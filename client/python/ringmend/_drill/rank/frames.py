"""The script's own frames: their variables, and the end of its loop."""

import ast
import dis
import functools
import linecache
import os
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import ringmend
from ringmend._standby.record import is_library

_PACKAGE = os.path.dirname(ringmend.__file__) + os.sep
_REPORTING = re.compile(
    r"print|write|log(_\w+)?|debug|info|warning|set_\w*(postfix|description)\w*"
)
_LONGEST_VALUE = 100


def _script_frames() -> Iterator[FrameType]:
    """From the innermost."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        path, is_main = frame.f_code.co_filename, frame.f_globals.get("__name__") == "__main__"
        if not path.startswith((_PACKAGE, "<")) and (is_main or not is_library(path)):
            yield frame
        frame = frame.f_back


def _variables() -> Iterator[tuple[str, Any, str]]:
    """Names, values and files. Of two with one name, that of the inner frame comes first."""
    frames = [*_script_frames()]
    for scope in ("f_locals", "f_globals"):
        for frame in frames:
            for name, value in sorted(getattr(frame, scope).items()):
                if not name.startswith("__"):
                    yield name, value, frame.f_code.co_filename


def script_variables() -> dict[str, Any]:
    variables: dict[str, Any] = {}
    for name, value, _ in _variables():
        variables.setdefault(name, value)
    return variables


def steering_variables() -> dict[str, str]:
    """The plain values that the script does more with than to add them up and print them."""
    variables: dict[str, str] = {}
    for name, value, path in _variables():
        if type(value) in (bool, int, float, str, type(None)) and name in _names_in_use(path):
            text = hex(value) if type(value) is int else repr(value)
            variables.setdefault(name, text[:_LONGEST_VALUE])
    return variables


@functools.cache
def _source(path: str) -> ast.AST:
    try:
        return ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):
        return ast.parse("")


@functools.cache
def _names_in_use(path: str) -> set[str]:
    names, pending = set(), [_source(path)]
    while pending:
        match node := pending.pop():
            case ast.Name(id=name, ctx=ast.Load()):
                names.add(name)
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) if (
                _REPORTING.fullmatch(name)
            ):
                pass
            case _:
                pending += ast.iter_child_nodes(node)
    return names


def watch_end_of_loop(stop: Callable[[], None]) -> None:
    """Calls `stop` if the script leaves its current loop by `break` or `return`.

    The loop's iterator cannot tell that from an exception, and in a variable it hears of neither.
    """
    frame = next(_script_frames(), None)
    if frame is None:
        return
    ends = [
        node.end_lineno or 0
        for node in ast.walk(_source(frame.f_code.co_filename))
        if isinstance(node, ast.For | ast.While)
        and node.lineno <= frame.f_lineno <= (node.end_lineno or 0)
    ]
    if not ends:
        return
    first, last, is_raising = frame.f_lineno, min(ends), False

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal is_raising
        if event == "exception":
            is_raising = not issubclass(argument[0], StopIteration)
        elif event == "return":
            if dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"):
                stop()
        elif frame.f_lineno == first:  # Another step begins, so the script has handled it.
            is_raising = False
        elif frame.f_lineno > last and not is_raising:
            stop()
        return trace

    frame.f_trace = trace
    sys.settrace(lambda *_: None)
