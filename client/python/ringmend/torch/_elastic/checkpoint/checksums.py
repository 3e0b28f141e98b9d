"""Writes and reads a file with a checksum for each block, so that any range can be checked."""

import io
from typing import IO, Any, NamedTuple

import xxhash

from ringmend.torch._elastic.checkpoint.storage import Storage

BLOCK_BYTES = 1 << 20
# One request to an object store should be large. A local read should stay in the processor's cache.
_REMOTE_BLOCKS_PER_READ = 32


class DamageError(Exception):
    """A checkpoint is not as it was written. The text names the file."""


class FileSums(NamedTuple):
    size: int
    blocks: list[str]


class SummingStream(io.RawIOBase):
    """Passes on what torch writes. `finish` raises the first error, which torch would obscure."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._size, self._blocks, self._hash = 0, list[str](), xxhash.xxh3_64()
        self._error: Exception | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        length = len(rest)
        while rest:
            # Whole blocks also give an upload parts of equal size, which some stores require.
            room = BLOCK_BYTES - self._size % BLOCK_BYTES
            piece, rest = rest[:room], rest[room:]
            self._size += len(piece)
            if self._error is None:
                self._write_piece(piece, ends_block=len(piece) == room)
        return length

    def _write_piece(self, piece: memoryview, ends_block: bool) -> None:
        self._hash.update(piece)
        if ends_block:
            self._blocks.append(self._hash.hexdigest())
            self._hash.reset()
        try:
            self._file.write(piece)
        except Exception as error:
            self._error = error

    def tell(self) -> int:
        return self._size

    def finish(self) -> FileSums:
        if self._error is not None:
            raise self._error
        last = [self._hash.hexdigest()] if self._size % BLOCK_BYTES else []
        return FileSums(self._size, self._blocks + last)


class CheckedFile:
    def __init__(self, storage: Storage, name: str, sums: FileSums) -> None:
        self._storage, self._name, self._sums = storage, name, sums
        self._start, self._data = 0, b""  # The latest blocks, which hold many small records.

    def read(self, start: int, length: int) -> memoryview:
        end = start + length
        if not self._start <= start <= end <= self._start + len(self._data):
            self._load(start // BLOCK_BYTES, -(-end // BLOCK_BYTES))
        return memoryview(self._data)[start - self._start : end - self._start]

    def verify(self) -> None:
        count = 1 if self._storage.is_local else _REMOTE_BLOCKS_PER_READ
        for first in range(0, len(self._sums.blocks), count):
            self._load(first, first + count)

    def _load(self, first: int, stop: int) -> None:
        start, self._data = first * BLOCK_BYTES, b""
        data = self._storage.read(self._name, start, min(stop * BLOCK_BYTES, self._sums.size))
        for number, expected in enumerate(self._sums.blocks[first:stop]):
            block = memoryview(data)[number * BLOCK_BYTES : (number + 1) * BLOCK_BYTES]
            if xxhash.xxh3_64_hexdigest(block) != expected:
                offset = start + number * BLOCK_BYTES
                raise DamageError(
                    f"{self._name.rpartition('/')[2]} has a wrong checksum for the bytes from "
                    f"{offset} to {min(offset + BLOCK_BYTES, self._sums.size)}"
                )
        self._start, self._data = start, data


_ENVELOPE = b'{"checksum": "%b", '


def seal(json_object: bytes) -> bytes:
    """Adds a first member, which is the checksum of all that follows it."""
    body = json_object.removeprefix(b"{")
    return _ENVELOPE % xxhash.xxh3_64_hexdigest(body).encode() + body


def is_sealed(data: bytes) -> bool:
    return data == seal(b"{" + data[len(_ENVELOPE % bytes(16)) :])
