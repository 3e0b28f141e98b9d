"""Recovery points in a directory. docs/elastic.md describes the format, which must stay readable.

A point is written under a temporary name, and renamed once all of it is on the disk.
"""

import contextlib
import json
import os
import pickle
import re
import secrets
import shutil
import threading
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

from torch import Tensor
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import BytesStorageMetadata, Metadata, MetadataIndex

import ringmend
from ringmend.torch._backend.exchange import all_gather_json
from ringmend.torch._elastic.snapshot.buffers import RankBuffer
from ringmend.torch._state.chunks import Chunk, by_key, metadata_of, narrow, pieces_of
from ringmend.torch._state.named import OWN, SHARED
from ringmend.torch._state.skeleton import deserialize, serialize

_VERSION = 1
_INDEX = "ringmend.json"
_VALUES = "values.distcp"
_WHOLE = re.compile(r"step-(0|[1-9][0-9]*)")
_PARTIAL = re.compile(r"step-[0-9]+\.partial-[0-9a-f]+")
_POINTS_KEPT = 2


class _Record(NamedTuple):
    """Where a chunk is: at `start` in the file of a part."""

    part: int
    start: int
    length: int

    @property
    def file(self) -> str:
        return f"__{int(self.part)}_0.distcp"


def saved_steps(directory: Path) -> list[int]:
    """Those of the whole recovery points, in ascending order."""
    names = (_WHOLE.fullmatch(path.name) for path in directory.iterdir())
    steps = (int(name[1]) for name in names if name)
    return sorted(step for step in steps if (directory / f"step-{step}" / _INDEX).exists())


class DiskSource:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            index = json.loads((path / _INDEX).read_bytes())
            if index["version"] != _VERSION:
                raise ringmend.Error(
                    f"the recovery point {path} has format {index['version']}, but this release "
                    f"reads only format {_VERSION}"
                )
            self.step, self.size = int(index["step"]), int(index["ranks"])
            self._records = {Chunk.from_json(row): _Record(*row[5:]) for row in index["chunks"]}
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise self._unreadable(error) from error
        self.chunks = by_key(self._records)

    def read(self, targets: Mapping[Chunk, Tensor]) -> None:
        for piece in pieces_of(self.chunks, targets):
            piece.target.copy_(narrow(self.load(piece.chunk), piece.offsets, piece.target.shape))

    def load(self, chunk: Chunk) -> Tensor:
        record = self._records[chunk]
        try:
            with (self._path / record.file).open("rb") as file:
                file.seek(record.start)
                tensor = deserialize(file.read(record.length))
            if not isinstance(tensor, Tensor) or tuple(tensor.shape) != chunk.sizes:
                raise ValueError(f"{record.file} does not hold {chunk.key}")
        except Exception as error:  # torch.load has no one type for a damaged file.
            raise self._unreadable(error) from error
        return tensor

    def _unreadable(self, error: Exception) -> Exception:
        return ringmend.Error(
            f"cannot read the recovery point {self._path}: {type(error).__name__}: {error}"
        )


class Save:
    """Writes one recovery point on a thread. Each member of `group` brings some of its parts.

    `token` is the same on all of them, and differs from that of any earlier attempt.
    """

    def __init__(
        self,
        group: ringmend.Group,
        directory: Path,
        step: int,
        parts: dict[int, RankBuffer],
        token: str,
    ) -> None:
        self._group, self._directory, self._step, self._parts = group, directory, step, parts
        self._partial = directory / f"step-{step}.partial-{token}"
        for part in parts.values():
            part.is_being_saved = True
        self._thread = threading.Thread(target=self._run, name="ringmend-save", daemon=True)
        self._thread.start()

    def wait(self, timeout: float | None = None) -> bool:
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _run(self) -> None:
        leads = self._group.index == 0
        try:
            reports = all_gather_json(self._group, self._write_parts(leads))
        except ringmend.Error as error:
            # After a worker loss, the next attempt saves again, and removes what this one has left.
            if isinstance(error, ringmend.TimeoutError) and leads:
                self._warn(str(error))
            return
        finally:
            self._group.close()
        if leads:
            try:
                for report in reports:
                    if isinstance(report, str):
                        raise OSError(report)
                self._commit([row for rows in reports for row in rows])
            except (OSError, ringmend.Error) as error:
                shutil.rmtree(self._partial, ignore_errors=True)
                self._warn(str(error))

    def _warn(self, reason: str) -> None:
        message = f"step {self._step} was not saved in {self._directory}: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _write_parts(self, leads: bool) -> list[Any] | str:
        """Returns this member's rows of the index, or why it could not write."""
        rows: list[Any] = []
        try:
            self._partial.mkdir(parents=True, exist_ok=True)
            for path in self._directory.iterdir() if leads else ():
                if _PARTIAL.fullmatch(path.name) and path != self._partial:
                    _remove(path)
            for number, part in self._parts.items():
                records: dict[tuple[int, int], _Record] = {}  # Tied weights share one.
                with (self._partial / _Record(number, 0, 0).file).open("wb") as file:
                    for chunk, start in part.starts().items():
                        place = (start, chunk.nbytes or -len(rows))
                        if place not in records:
                            data = serialize(part.tensor(chunk, start))
                            records[place] = _Record(number, *_append(file, data))
                        rows.append([*chunk, *records[place]])
                    _sync(file)
        except (OSError, MemoryError) as error:
            return f"rank {self._group.rank}: {error}"
        finally:
            while self._parts:
                self._parts.popitem()[1].is_being_saved = False
        return rows

    def _commit(self, rows: list[Any]) -> None:
        records = {Chunk.from_json(row): _Record(*row[5:]) for row in rows}
        files = {record.file for record in records.values()}
        if not all((self._partial / file).exists() for file in files):
            raise OSError("the ranks do not share that directory")
        index = {"version": _VERSION, "step": self._step, "ranks": len(files), "chunks": rows}
        with (self._partial / _INDEX).open("wb") as file:
            file.write(json.dumps(index).encode())
            _sync(file)
        _write_torch_metadata(self._partial, records)
        _sync_directory(self._partial)
        if self._step in saved_steps(self._directory):  # An earlier attempt got there after all.
            shutil.rmtree(self._partial)
            return
        self._partial.rename(self._directory / f"step-{self._step}")
        _sync_directory(self._directory)
        for step in saved_steps(self._directory)[:-_POINTS_KEPT]:
            _remove(self._directory / f"step-{step}")


def _remove(path: Path) -> None:
    """Renames it first, so that a half-removed point never has, or gets, a whole one's name."""
    with contextlib.suppress(OSError):
        shutil.rmtree(path.rename(path.with_suffix(f".partial-{secrets.token_hex(8)}")))


def _write_torch_metadata(path: Path, records: dict[Chunk, _Record]) -> None:
    """Adds what only torch's loader reads: its index, and rank 0's values that are not tensors."""
    source = DiskSource(path)
    entries: dict[str, Any] = {key: metadata_of(chunks) for key, chunks in source.chunks.items()}
    places = {
        MetadataIndex(chunk.key, chunk.offsets): _StorageInfo(record.file, *record[1:])
        for chunk, record in records.items()
    }
    shared, own = (
        deserialize(source.load(source.chunks[key.format(0)][0]).numpy().tobytes())
        for key in (SHARED, OWN)
    )
    values, _ = flatten_state_dict({**shared, **own["objects"], "step": source.step})
    with (path / _VALUES).open("wb") as file:
        for key, value in values.items():
            if key not in entries:
                entries[key] = BytesStorageMetadata()
                places[MetadataIndex(key)] = _StorageInfo(_VALUES, *_append(file, serialize(value)))
        _sync(file)
    with (path / ".metadata").open("wb") as file:
        pickle.dump(Metadata(entries, storage_data=places, version="1.0.0"), file)
        _sync(file)


def _append(file: IO[bytes], data: bytes) -> tuple[int, int]:
    start = file.tell()
    file.write(data)
    return start, len(data)


def _sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def _sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems cannot.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
