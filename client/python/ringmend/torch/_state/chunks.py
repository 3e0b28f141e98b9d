"""A chunk is a block of a named tensor. A rank may hold several of one DTensor."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ringmend.torch._compat.tensors import local_part
from ringmend.torch._state.aliases import Aliases
from ringmend.torch._state.packing import dtype_name
from ringmend.torch._state.shards import Shape, layout_of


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
        dtype = vars(torch).get(self.dtype)
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"{self.key} has the type {self.dtype}, which this torch lacks")
        return dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.sizes) * self.torch_dtype.itemsize


class Piece(NamedTuple):
    """The block of a stored chunk that starts at `offsets` in it, and goes into `target`."""

    chunk: Chunk
    offsets: Shape
    target: Tensor


def chunks_of(key: str, tensor: Tensor, with_terms: bool = True) -> dict[Chunk, Tensor]:
    """This rank's chunks, as views of the tensor.

    With `with_terms`, a DTensor that has Partial placements counts as a stack of the tensors that
    are yet to be reduced, and so has one more dimension.
    """
    local, shape = local_part(tensor).detach(), tuple(tensor.shape)
    whole = Chunk(key, dtype_name(tensor), shape, (0,) * len(shape), shape)
    if type(tensor) is Tensor or not isinstance(tensor, DTensor):
        return {whole: local}
    layout = layout_of(shape, tensor.device_mesh, tensor.placements)
    if layout.boxes and layout.local_shape != local.shape:
        raise ValueError(
            f"this rank's part of {key} has the shape {list(local.shape)}, but its placements "
            f"{tensor.placements} give it {list(layout.local_shape)}"
        )
    chunks = {
        whole._replace(offsets=box.offsets, sizes=box.sizes): (
            local if len(layout.boxes) == 1 else narrow(local, box.local_offsets, box.sizes)
        )
        for box in layout.boxes
    }
    if not math.prod(shape):
        return {whole: local.new_empty(shape)}
    if with_terms and any(placement.is_partial() for placement in tensor.placements):
        return {stacked(x, layout.terms, layout.term, 1): view[None] for x, view in chunks.items()}
    return chunks


def stacked(chunk: Chunk, terms: int, first: int, count: int) -> Chunk:
    """The same block in `count` tensors of a stack of `terms`."""
    key, dtype, shape, offsets, sizes = chunk
    return Chunk(key, dtype, (terms, *shape), (first, *offsets), (count, *sizes))


def first_aliases(chunks: Mapping[Chunk, Tensor]) -> dict[Chunk, Chunk]:
    """For each chunk, the first that is the very same memory. That is usually itself."""
    aliases = Aliases[Chunk]()
    firsts = {chunk: aliases.first_name(chunk, tensor) for chunk, tensor in chunks.items()}
    return {x: first if first is x or first[1:] == x[1:] else x for x, first in firsts.items()}


def by_key(chunks: Iterable[Chunk]) -> dict[str, list[Chunk]]:
    grouped: dict[str, list[Chunk]] = {}
    for chunk in chunks:
        grouped.setdefault(chunk.key, []).append(chunk)
    return grouped


def check_tiling(chunks: Iterable[Chunk]) -> None:
    """Raises ValueError unless the chunks of each key cover every element exactly once."""
    for key, boxes in by_key(chunks).items():
        layouts = {f"{box.dtype}{list(box.shape)}" for box in boxes}
        if len(layouts) > 1:
            raise ValueError(
                f"{key} is {' and '.join(sorted(layouts))} on different ranks, but a name must "
                "stand for one tensor in the whole job"
            )
        shape = boxes[0].shape
        if sum(_weight(x.offsets, x.sizes) for x in boxes) != _weight((0,) * len(shape), shape):
            raise ValueError(f"the shards of {key} do not make up one whole tensor")


def _weight(offsets: Shape, sizes: Shape) -> int:
    """A block's volume on axes that are stretched at random, so that no gap offsets an overlap."""
    edges = enumerate(zip(offsets, sizes, strict=True))
    return math.prod(
        hash((axis, start + size)) - hash((axis, start)) for axis, (start, size) in edges
    )


def pieces_of(
    stored: Mapping[str, list[Chunk]], targets: Mapping[Chunk, Tensor]
) -> Iterator[Piece]:
    """What must be read to fill `targets`, however the tensors were sharded when stored."""
    for chunk, target in targets.items():
        for source in stored[chunk.key]:
            starts = [*map(max, chunk.offsets, source.offsets)]
            ends = map(min, _ends(chunk), _ends(source))
            sizes = [end - start for start, end in zip(starts, ends, strict=True)]
            if all(size > 0 for size in sizes):
                part = narrow(target, _relative(starts, chunk), sizes)
                yield Piece(source, _relative(starts, source), part)


def _ends(chunk: Chunk) -> Iterator[int]:
    return map(int.__add__, chunk.offsets, chunk.sizes)


def _relative(position: Sequence[int], chunk: Chunk) -> Shape:
    return tuple(map(int.__sub__, position, chunk.offsets))


def narrow(tensor: Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
    return tensor[tuple(slice(i, i + n) for i, n in zip(offsets, sizes, strict=True))]
