"""The user's script or module, and how the interpreter would start it."""

import ast
import importlib.machinery
import os
import runpy
import sys
from collections import Counter
from collections.abc import Iterable
from types import TracebackType

from .record import Unfit


class Program:
    """Making one sets `sys.argv` and `sys.path` as they are before the program's first line."""

    def __init__(self, extends_path: bool) -> None:
        del sys.argv[0]
        self._module = sys.argv.pop(1) if sys.argv[0] == "-m" else None
        self._script = os.path.join(os.getcwd(), sys.argv[0])
        folder = os.getcwd() if self._module else os.path.dirname(os.path.realpath(self._script))
        self.folders = [folder] if extends_path else []  # What it adds to `sys.path`.
        sys.path[:0] = self.folders
        if self._module is None:
            sys.modules["__main__"].__file__ = self._script

    def names_above_imports(self) -> set[str]:
        """The strings that the source has only above its first import beyond the standard library.

        A variable with such a name is set, if the program sets it, before any library can read it.
        """
        path = self._source_path()
        if path is None:
            return set()
        try:
            with open(path, "rb") as file:
                body = ast.parse(file.read()).body
        except (OSError, SyntaxError, ValueError):
            raise Unfit(f"{path} cannot be read as Python source") from None
        first = next((i for i, x in enumerate(body) if _imports_library(x)), len(body))
        # A function above the imports may be called below them.
        above = (x for x in body[:first] if not isinstance(x, ast.FunctionDef | ast.ClassDef))
        everywhere = _strings_in(body)
        return {text for text, count in _strings_in(above).items() if count == everywhere[text]}

    def _source_path(self) -> str | None:
        """None for a module in a package, whose `__init__` runs first."""
        if self._module is None:
            return self._script
        spec = importlib.machinery.PathFinder.find_spec(self._module)
        is_plain = spec and "." not in self._module and not spec.submodule_search_locations
        return spec.origin if spec and is_plain else None

    def run(self) -> None:
        main = vars(sys.modules["__main__"])
        for name in [name for name in main if not name.startswith("__")]:
            del main[name]
        main["__doc__"] = None
        try:
            if self._module is not None:
                runpy._run_module_as_main(self._module)  # type: ignore[attr-defined]
                return
            loader = importlib.machinery.SourceFileLoader("__main__", self._script)
            main["__loader__"] = loader
            exec(
                compile(loader.get_data(self._script), self._script, "exec", dont_inherit=True),
                main,
            )
        except SystemExit:
            raise
        except BaseException as error:
            assert error.__traceback__ is not None
            _show_only(error.__traceback__.tb_next)
            raise


def _show_only(frames: TracebackType | None) -> None:
    """Leaves the standby's own frames out of the traceback that is about to be printed."""
    hook = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
        sys.excepthook, sys.last_traceback = hook, frames
        hook(kind, error.with_traceback(frames), frames)

    sys.excepthook = show


def _imports_library(statement: ast.stmt) -> bool:
    names = []
    for node in ast.walk(statement):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names.append(node.module or "")
    packages = {name.partition(".")[0] for name in names}
    return "importlib" in packages or not packages <= sys.stdlib_module_names


def _strings_in(statements: Iterable[ast.stmt]) -> Counter[str]:
    """With the names of keywords, for `os.environ.update(NAME=...)`."""
    nodes = [node for statement in statements for node in ast.walk(statement)]
    values = [node.value for node in nodes if isinstance(node, ast.Constant)]
    values += [node.arg for node in nodes if isinstance(node, ast.keyword)]
    return Counter(value for value in values if isinstance(value, str))
