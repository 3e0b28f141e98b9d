"""Verifies and reads one checkpoint."""

import io
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringmend.torch._elastic.checkpoint.checksums import CheckedFile, DamageError, FileSums
from ringmend.torch._elastic.checkpoint.folders import TORCH_INDEX, Folder
from ringmend.torch._elastic.checkpoint.storage import Storage
from ringmend.torch._state.chunks import Chunk, Piece, by_key, narrow, pieces_of
from ringmend.torch._state.reader import Source


class Record(NamedTuple):
    """Where a chunk is, as `torch.save` wrote it."""

    file: str
    start: int
    length: int


class CheckpointSource(Source):
    """A checkpoint of the current format. `index` has passed its own checksum."""

    is_from_this_job = False

    def __init__(self, storage: Storage, folder: Folder, index: dict[str, Any]) -> None:
        self.step, self.size, self.version = index["step"], index["ranks"], index["version"]
        self.job: str | None = index.get("job")
        self.first_size: int | None = index.get("first_size")
        self.path = storage.describe(folder.name)
        self.label = f"the checkpoint {self.path}"
        self._storage, self._folder = storage, folder
        self._records = {Chunk.from_json(row): self._record_of(row[5:]) for row in index["chunks"]}
        self._sums = {name: FileSums(*sums) for name, sums in index.get("files", {}).items()}
        self._open: tuple[str, CheckedFile] | None = None
        self.chunks = by_key(self._records)
        if self.step != folder.step:
            raise DamageError(f"its index is that of step {self.step}")

    def _record_of(self, place: list[Any]) -> Record:
        return Record(*place)

    def file_sizes(self) -> dict[str, int]:
        return {name: sums.size for name, sums in self._sums.items() if name != TORCH_INDEX}

    def verify(self, rank: int = 0, size: int = 1) -> None:
        """Raises DamageError. Each of `size` ranks checks its part of the files."""
        for name, expected in sorted(self.file_sizes().items())[rank::size]:
            self._verify(name, expected)
        self._open = None

    def damage_to_torch_index(self) -> str | None:
        """Only torch's loader needs that file. A script that saves here with torch replaces it."""
        try:
            if TORCH_INDEX in self._sums and not self._folder.has_foreign_save:
                self._verify(TORCH_INDEX, self._sums[TORCH_INDEX].size)
        except (DamageError, OSError) as error:
            return str(error)
        return None

    def _verify(self, name: str, size: int) -> None:
        actual = self._folder.sizes.get(name)
        if actual != size:
            found = "is missing" if actual is None else f"has {actual} bytes, not {size}"
            raise DamageError(f"{name} {found}")
        self._verify_file(name)

    def _verify_file(self, name: str) -> None:
        self._file(name).verify()

    def read(self, targets: Mapping[Chunk, Tensor]) -> None:
        pieces: dict[Record, list[Piece]] = {}
        for piece in pieces_of(self.chunks, targets):
            pieces.setdefault(self._records[piece.chunk], []).append(piece)
        for record in sorted(pieces):
            stored = self._load(record)
            for _, offsets, target in pieces[record]:
                target.copy_(narrow(stored, offsets, target.shape))
        self._open = None

    def _load(self, record: Record) -> Any:
        stream = io.BytesIO(self._bytes_of(record))
        return torch.load(stream, map_location="cpu", weights_only=True)

    def _bytes_of(self, record: Record) -> bytes | memoryview:
        return self._file(record.file).read(record.start, record.length)

    def _file(self, name: str) -> CheckedFile:
        if self._open is None or self._open[0] != name:
            self._open = (
                name,
                CheckedFile(self._storage, f"{self._folder.name}/{name}", self._sums[name]),
            )
        return self._open[1]
