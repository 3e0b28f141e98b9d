"""A chunk is the box of a tensor that one rank holds. Each distinct one is copied by one rank."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.tensor import DTensor

Shape = tuple[int, ...]


class Chunk(NamedTuple):
    key: str
    dtype: str
    shape: Shape  # Of the whole tensor.
    offsets: Shape
    sizes: Shape

    @staticmethod
    def from_json(row: Sequence[Any]) -> "Chunk":
        return Chunk(row[0], row[1], tuple(row[2]), tuple(row[3]), tuple(row[4]))

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype = getattr(torch, self.dtype, None)
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"{self.key} has the type {self.dtype}, which this torch lacks")
        return dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.sizes) * self.torch_dtype.itemsize


class ChunkInfo(NamedTuple):
    """What a rank tells the others about a chunk that it holds."""

    chunk: Chunk
    first_key: str  # Another key, where that names the same memory, as with tied weights.
    is_buffer: bool


class Piece(NamedTuple):
    """The box of a saved chunk that starts at `offsets` in it, and goes into `target`."""

    chunk: Chunk
    offsets: Shape
    target: Tensor


class LocalChunks:
    """Finds this rank's chunks. It remembers DTensors' offsets, which are slow to compute."""

    def __init__(self) -> None:
        self._offsets: dict[object, Shape] = {}

    def of(self, tensors: Mapping[str, Tensor]) -> dict[Chunk, Tensor]:
        chunks = {}
        for key, tensor in tensors.items():
            if tensor.layout != torch.strided or tensor.is_meta:
                kind = "on the meta device" if tensor.is_meta else "sparse"
                raise TypeError(f"{key} is {kind}, and cannot be in a recovery point")
            local, offsets = tensor, (0,) * tensor.ndim
            if isinstance(tensor, DTensor):
                if tensor.device_mesh.get_coordinate() is None:
                    continue
                local, offsets = tensor._local_tensor, self._offsets_of(tensor)
            if local.numel() or not tensor.numel():
                dtype = str(tensor.dtype).removeprefix("torch.")
                chunk = Chunk(key, dtype, tuple(tensor.shape), offsets, tuple(local.shape))
                chunks[chunk] = local.detach()
        return chunks

    def _offsets_of(self, tensor: DTensor) -> Shape:
        layout = (tensor.shape, tensor.device_mesh, tensor.placements)
        if layout not in self._offsets:
            (box,) = tensor.__create_chunk_list__()
            self._offsets[layout] = tuple(box.offsets)
        return self._offsets[layout]


def first_aliases(chunks: Mapping[Chunk, Tensor]) -> dict[Chunk, Chunk]:
    """For each chunk, the first that is the very same memory. That is usually itself."""
    first: dict[object, Chunk] = {}
    return {
        # Some subclasses of Tensor have no address.
        chunk: first.setdefault((x.device, x.data_ptr() or chunk, x.stride(), chunk[1:]), chunk)
        for chunk, x in chunks.items()
    }


def assign_owners(layouts: Sequence[Sequence[ChunkInfo]]) -> dict[Chunk, int]:
    """Gives each chunk to one of the ranks that hold it, so that all have about as many bytes."""
    holders: dict[Chunk, list[int]] = defaultdict(list)
    first: dict[Chunk, ChunkInfo] = {}
    for rank, layout in enumerate(layouts):
        for held in layout:
            holders[held.chunk].append(rank)
            first.setdefault(held.chunk, held)
    _check_tiling(holders)
    owners: dict[Chunk, int] = {}
    loads = [0] * len(layouts)
    for chunk in sorted(holders, key=lambda chunk: (len(holders[chunk]), -chunk.nbytes)):
        owner = owners.get(chunk._replace(key=first[chunk].first_key))
        if owner not in holders[chunk] or owner is None:
            # Buffers may differ between ranks. DDP goes on from the lowest rank's.
            candidates = holders[chunk][:1] if first[chunk].is_buffer else holders[chunk]
            owner = min(candidates, key=loads.__getitem__)
            loads[owner] += chunk.nbytes
        owners[chunk] = owner
    return owners


def by_key(chunks: Iterable[Chunk]) -> dict[str, list[Chunk]]:
    grouped: dict[str, list[Chunk]] = {}
    for chunk in chunks:
        grouped.setdefault(chunk.key, []).append(chunk)
    return grouped


def _check_tiling(chunks: Iterable[Chunk]) -> None:
    for key, boxes in by_key(chunks).items():
        layouts = {f"{box.dtype}{list(box.shape)}" for box in boxes}
        if len(layouts) > 1:
            raise ValueError(
                f"{key} is {' and '.join(sorted(layouts))} on different ranks, but a name must "
                "stand for one tensor in the whole job"
            )
        if sum(math.prod(box.sizes) for box in boxes) != math.prod(boxes[0].shape):
            raise ValueError(f"the ranks' shards of {key} do not make up one whole tensor")


def metadata_of(chunks: Sequence[Chunk]) -> TensorStorageMetadata:
    """torch's description of the tensor that `chunks` make up."""
    properties = TensorProperties(dtype=chunks[0].torch_dtype)
    return TensorStorageMetadata(properties, torch.Size(chunks[0].shape), [*map(_box, chunks)])


def pieces_of(saved: Mapping[str, list[Chunk]], targets: Mapping[Chunk, Tensor]) -> Iterator[Piece]:
    """What must be read to fill `targets`, however the tensors were sharded when saved."""
    for chunk in dict.fromkeys(first_aliases(targets).values()):
        if not chunk.nbytes:
            continue
        sources = saved[chunk.key]
        by_offsets = {source.offsets: source for source in sources}
        metadata = metadata_of(sources)
        for item in create_read_items_for_chunk_list(chunk.key, metadata, [_box(chunk)]):
            source = by_offsets[tuple(item.storage_index.offset or ())]
            target = narrow(targets[chunk], item.dest_offsets, item.lengths)
            yield Piece(source, tuple(item.storage_offsets), target)


def narrow(tensor: Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
    return tensor[tuple(slice(i, i + n) for i, n in zip(offsets, sizes, strict=True))]


def _box(chunk: Chunk) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(chunk.offsets), torch.Size(chunk.sizes))
