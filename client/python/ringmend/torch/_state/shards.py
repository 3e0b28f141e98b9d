"""Where the elements of a DTensor's local tensor lie in the whole tensor, for every placement."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ringmend.torch._compat.state import StridedShard

Shape = tuple[int, ...]
_Runs = list[range]  # The positions along one dimension that a rank holds, in its order.


class Box(NamedTuple):
    """A block of the whole tensor, which starts at `local_offsets` in the local one."""

    offsets: Shape
    sizes: Shape
    local_offsets: Shape


class Layout(NamedTuple):
    """A tensor with Partial placements is the reduction of `terms` tensors, and this is `term`."""

    local_shape: Shape
    boxes: list[Box]
    terms: int
    term: int


def describe(mesh: DeviceMesh, placements: Sequence[Placement]) -> dict[str, Any]:
    return {
        "mesh": list(mesh.shape),
        "names": list(mesh.mesh_dim_names or ()),
        "placements": [_describe_placement(each) for each in placements],
    }


def _describe_placement(placement: Any) -> list[Any]:
    if isinstance(placement, StridedShard):
        return ["strided", placement.dim, int(placement.split_factor)]
    if isinstance(placement, Shard):
        return ["shard", placement.dim]
    if isinstance(placement, Partial):
        return ["partial", placement.reduce_op if type(placement) is Partial else repr(placement)]
    if isinstance(placement, Replicate):
        return ["replicate"]
    raise TypeError(f"a DTensor with the placement {placement!r} cannot be kept as state")


def placements_of(description: dict[str, Any]) -> list[Placement]:
    kinds: dict[str, Any] = {
        "strided": lambda dim, factor: StridedShard(dim, split_factor=factor),
        "shard": Shard,
        "partial": Partial,
        "replicate": Replicate,
    }
    return [kinds[kind](*arguments) for kind, *arguments in description["placements"]]


def reductions_of(description: dict[str, Any] | None) -> list[str]:
    """The op of each Partial placement."""
    placements = description["placements"] if description else []
    return [each[1] for each in placements if each[0] == "partial"]


def layout_of(shape: Sequence[int], mesh: DeviceMesh, placements: Sequence[Placement]) -> Layout:
    """This rank's. It has no boxes on a rank that is not in the mesh."""
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return Layout((0,), [], 1, 0)
    return _layout(tuple(shape), tuple(placements), tuple(mesh.shape), tuple(coordinate))


@functools.lru_cache(maxsize=4096)
def _layout(shape: Shape, placements: tuple[Any, ...], mesh: Shape, coordinate: Shape) -> Layout:
    runs = [[range(size)] for size in shape]
    terms, term = 1, 0
    for placement, count, index in zip(placements, mesh, coordinate, strict=True):
        if isinstance(placement, StridedShard | Shard):
            # A strided shard has one part of each of several pieces, as of a fused weight.
            factor = int(getattr(placement, "split_factor", 1))
            pieces = (_part(runs[placement.dim], factor, i) for i in range(factor))
            runs[placement.dim] = [run for each in pieces for run in _part(each, count, index)]
        elif isinstance(placement, Partial):
            terms, term = terms * count, term * count + index
    boxes = [
        Box(*(tuple(edge[field] for edge in edges) for field in range(3)))
        for edges in itertools.product(*map(_edges, runs))
    ]
    return Layout(tuple(sum(map(len, each)) for each in runs), boxes, terms, term)


def _part(runs: _Runs, count: int, index: int) -> _Runs:
    """As torch.chunk divides: equal parts, except that the last ones are shorter or empty."""
    size = math.ceil(sum(map(len, runs)) / count)
    start, stop = index * size, (index + 1) * size
    taken = []
    for run in runs:
        taken.append(run[max(start, 0) : max(stop, 0)])
        start, stop = start - len(run), stop - len(run)
    return [run for run in taken if run]


def _edges(runs: _Runs) -> list[tuple[int, int, int]]:
    """The offset, size and local offset of each run. Runs that touch are joined."""
    edges: list[tuple[int, int, int]] = []
    position = 0
    for run in filter(None, runs):
        if edges and edges[-1][0] + edges[-1][1] == run.start:
            edges[-1] = (edges[-1][0], edges[-1][1] + len(run), edges[-1][2])
        else:
            edges.append((run.start, len(run), position))
        position += len(run)
    return edges


def empty_dtensor(
    shape: Sequence[int], dtype: torch.dtype, mesh: DeviceMesh, placements: Sequence[Placement]
) -> DTensor:
    local_shape = layout_of(shape, mesh, placements).local_shape
    local = torch.empty(local_shape, dtype=dtype, device=mesh.device_type)
    stride = torch.empty(tuple(shape), device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)
