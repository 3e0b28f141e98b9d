"""Imports the libraries that all ranks did, each in the environment in which they did.

Native code reads variables unseen, so the environment is reproduced whole. That leaves the
launcher's variables, which depend on the rank that is still to be lost. Reads of those are watched.
"""

import contextlib
import ctypes
import importlib
import os
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder, SourceFileLoader
from typing import Any

from .program import Program
from .record import Environment, Record, Unfit, checksum_of, is_library, origin_of, surroundings
from .variables import REPAIRS, Read, assign, differences, watched

_CUDA_ERROR_NOT_INITIALIZED = 3


class Importer:
    """Each method raises Unfit if this process could differ from a cold start."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._has_imported = False
        self._current = ""  # The module that this class has asked for.
        self._replayed: dict[str, str | None] = {}  # The values that the script's have displaced.
        self._preset: Environment = {}  # What the script sets above its imports.
        self._reads: dict[Read, str] = {}  # With the module during whose import each happened.
        self._missing: set[str] = set()  # What libraries have looked for in vain.
        self._modified: dict[str, int | None] = {}  # The times of the libraries' files.

    def import_ahead(self, records: Mapping[int, Record]) -> None:
        """It may be called again with later records."""
        _check_own_files(records)
        lead, *others = records.values()
        sys.orig_argv = lead.command
        names = [
            name
            for name, module in lead.modules.items()
            if is_library(module.origin) and all(name in other.modules for other in others)
        ]
        with self._guarded({path for record in records.values() for path in record.checksums}):
            if not self._has_imported:
                self._import_early([x for x in names if lead.modules[x].is_early], lead, others)
            self._import_late([x for x in names if not lead.modules[x].is_early], lead, others)
        self._has_imported = True
        while self._replayed:
            assign(*self._replayed.popitem())

        for record in records.values():
            self._check_modules(record)
            self._check_reads(record)
        _check_gpu()
        for origin in filter(None, map(origin_of, list(sys.modules))):
            self._modified.setdefault(origin, _modification_time(origin))

    def become(self, rank: int, records: Mapping[int, Record]) -> None:
        """The environment must be that of `rank` already."""
        _check_own_files(records)
        for path, time in self._modified.items():
            if is_library(path) and _modification_time(path) != time:
                raise Unfit(f"{path} has changed since it was imported")
        importlib.invalidate_caches()
        for name in [name for name in sys.modules if "." not in name]:
            spec, origin = PathFinder.find_spec(name, self._program.folders), origin_of(name)
            if spec and spec.origin and origin and "/" in origin and spec.origin != origin:
                raise Unfit(f"{spec.origin} hides the module {name}")
        self._check_reads(records[rank], os.environ)
        for reader in {read.reader for read in self._reads} & REPAIRS.keys():
            REPAIRS[reader](sys.modules[reader])

    def _import_early(self, names: list[str], lead: Record, others: list[Record]) -> None:
        """Of these, the ranks know only the environment after the last."""
        after = lead.environments[0]
        for other in others:
            for name in differences(after, other.environments[0]):
                raise Unfit(f"{name} differs between the ranks when they import ringmend")
        above = self._program.names_above_imports()
        for name in above.intersection(differences(os.environ, after), after):
            self._preset[name] = after[name]
            self._replay(name, after[name])
        for name in names:
            self._import(name)
        for name in differences(os.environ, after):
            raise Unfit(
                f"the program changes {name} among its imports. Set it above them, below them, "
                "or in the launcher's environment"
            )
        for record in (lead, *others):
            for what in differences(surroundings(), record.surroundings):
                raise Unfit(f"the program changes its {what} before it imports ringmend")

    def _import_late(self, names: list[str], lead: Record, others: list[Record]) -> None:
        """Stops where the ranks' environments part. A replacement imports the rest itself."""
        for name, value in self._preset.items():
            self._replay(name, value)
        before = lead.environments[0]
        for module in (name for name in names if name not in sys.modules):
            now = lead.environment_at(module)
            if any(differences(now, other.environment_at(module)) for other in others):
                return
            for name in differences(before, now):
                self._replay(name, now.get(name))
            before = now
            self._import(module)

    def _replay(self, name: str, value: str | None) -> None:
        if os.environ.get(name) != value:
            self._replayed.setdefault(name, os.environ.get(name))
            assign(name, value)

    def _import(self, module: str) -> None:
        if module in sys.modules:
            return
        self._current = module
        with watched() as watch:
            try:
                importlib.import_module(module)
            except Exception as error:
                # One that only the script's own `sys.path` leads to is left to the script.
                if not (isinstance(error, ModuleNotFoundError) and self._is_current(error.name)):
                    raise Unfit(f"importing {module} raised {error!r}") from None
        self._reads = dict.fromkeys(watch.reads, module) | self._reads
        for name in watch.written & self._replayed.keys():
            raise Unfit(f"both the program and the import of {module} set {name}")

    def _is_current(self, module: str | None) -> bool:
        return f"{self._current}.".startswith(f"{module}.")

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        """As the last finder, this is asked only for what no other has found."""
        if not self._is_current(name):
            self._missing.add(name)

    @contextlib.contextmanager
    def _guarded(self, own_files: set[str]) -> Iterator[None]:
        """Stops a library before it runs a file of the user's."""
        get_code = SourceFileLoader.get_code

        def get_library_code(loader: SourceFileLoader, name: str) -> Any:
            if loader.path in own_files:
                raise Unfit(f"{self._current} imports {loader.path}, which is the program's own")
            return get_code(loader, name)

        sys.meta_path.append(self)
        SourceFileLoader.get_code = get_library_code  # type: ignore[assignment, method-assign]
        try:
            yield
        finally:
            del SourceFileLoader.get_code  # It is inherited.
            sys.meta_path.remove(self)

    def _check_modules(self, record: Record) -> None:
        for name, module in record.modules.items():
            origin = origin_of(name)
            if origin in record.checksums:
                raise Unfit(f"a library imports {origin}, which is the program's own")
            # A library may generate a module, in a temporary folder that differs in each process.
            is_generated = origin and not is_library(origin) and not is_library(module.origin)
            is_other = origin not in (None, module.origin) and not is_generated
            if is_other or (name in self._missing and name not in sys.modules):
                raise Unfit(f"the program's sys.path finds {name} elsewhere, at {module.origin}")

    def _check_reads(self, record: Record, launched: Mapping[str, str] | None = None) -> None:
        """`launched` is the environment with which a replacement for that rank would start."""
        for read, module in self._reads.items():
            values = {launched.get(read.name)} if launched is not None else set()
            if module in record.modules:
                values.add(record.environment_at(module).get(read.name))
            if read.reader not in REPAIRS:
                values.add(read.value)
            if len(values) > 1:
                raise Unfit(f"{read.reader} reads {read.name} as it is imported")


def _check_own_files(records: Mapping[int, Record]) -> None:
    """After an edit, the ranks no longer show what the program does above its imports."""
    for path, checksum in {item for each in records.values() for item in each.checksums.items()}:
        if checksum_of(path) not in (None, checksum):
            raise Unfit(f"{path} has changed since the ranks started")


def _check_gpu() -> None:
    has_started = "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        result = driver.cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p()))
        has_started |= result != _CUDA_ERROR_NOT_INITIALIZED
    if has_started:
        raise Unfit("a library starts the GPU's driver as it is imported")


def _modification_time(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None
