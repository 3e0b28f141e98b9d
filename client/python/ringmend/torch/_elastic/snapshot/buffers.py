"""What one rank contributes to a snapshot, packed into one buffer in host memory.

The buffer has the length of a JSON header in 8 bytes, that header, and then the chunks' elements.
"""

import contextlib
import json
import mmap
from collections.abc import Mapping

import torch
from torch import Tensor

from ringmend.torch._state.chunks import Chunk, first_aliases

_ALIGNMENT = 64
# A buffer's length varies a little from step to step, with the state that is not tensors.
_SLACK = 1 << 16
_MADV_WIPEONFORK = 18  # Python's mmap module lacks it.


class RankBuffer:
    def __init__(self, memory: mmap.mmap, length: int) -> None:
        self.memory = memory
        self.length = length
        self.is_being_saved = False

    @property
    def data(self) -> memoryview:
        return memoryview(self.memory)[: self.length]

    def starts(self) -> dict[Chunk, int]:
        """Where each chunk lies in the buffer. Tied weights have the same start."""
        end = 8 + int.from_bytes(self.memory[:8], "little")
        rows = json.loads(self.memory[8:end])
        return {Chunk.from_json(row): _aligned(end) + start for row, start in rows}

    def tensor(self, chunk: Chunk, start: int) -> Tensor:
        """Shares the buffer's memory, but has a storage of just its own size."""
        if not chunk.nbytes:
            return torch.empty(chunk.sizes, dtype=chunk.torch_dtype, device="cpu")
        raw = torch.frombuffer(self.memory, dtype=torch.uint8, count=chunk.nbytes, offset=start)
        return raw.view(chunk.torch_dtype).view(chunk.sizes)


class Packer:
    """Lays `chunks` out. `length` is known before anything is copied."""

    def __init__(self, chunks: Mapping[Chunk, Tensor]) -> None:
        self._chunks = chunks
        self._starts: dict[Chunk, int] = {}
        aliases, end = first_aliases(chunks), 0
        for chunk in dict.fromkeys(aliases.values()):
            self._starts[chunk] = end
            end += _aligned(chunks[chunk].nbytes)
        header = json.dumps([[chunk, self._starts[aliases[chunk]]] for chunk in chunks]).encode()
        self._header = len(header).to_bytes(8, "little") + header
        self.length = _aligned(len(self._header)) + end

    def copy_into(self, buffer: RankBuffer) -> None:
        buffer.memory[: len(self._header)] = self._header
        base = _aligned(len(self._header))
        for chunk, start in self._starts.items():
            source = self._chunks[chunk]
            if count := source.numel():
                flat = torch.frombuffer(
                    buffer.memory, dtype=source.dtype, count=count, offset=base + start
                )
                (flat if source.ndim == 1 else flat.view(chunk.sizes)).copy_(source)


class BufferPool:
    """Reuses dropped buffers, since faulting in new pages costs more than the copy."""

    def __init__(self) -> None:
        self._free: list[mmap.mmap] = []

    def release(self, buffer: RankBuffer) -> None:
        if not buffer.is_being_saved:
            self._free.append(buffer.memory)

    def take(self, lengths: list[int]) -> list[RankBuffer]:
        """A buffer of each length. The memory that is left over goes back to the system."""
        buffers = []
        for length in lengths:
            fitting = [x for x in self._free if length <= len(x) <= length + 2 * _SLACK]
            if fitting:
                self._free.remove(fitting[0])
            buffers.append(
                RankBuffer(fitting[0] if fitting else _allocate(length + _SLACK), length)
            )
        self._free.clear()
        return buffers


def _allocate(length: int) -> mmap.mmap:
    memory = mmap.mmap(-1, length, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Huge pages are faulted in several times as fast. Without the other advice each fork, as of a
    # DataLoader's workers, would keep another copy alive.
    for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
        with contextlib.suppress(OSError):
            memory.madvise(advice)
    return memory


def _aligned(length: int) -> int:
    return -(-length // _ALIGNMENT) * _ALIGNMENT
