"""Chooses the tensor of this rank that takes the values of each stored one."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import ringmend
from ringmend.torch._compat.tensors import is_sharded, local_part
from ringmend.torch._state.aliases import memory_of
from ringmend.torch._state.encoder import Json, sharding_of


class Targets:
    """Tensors that were the same memory become so again, and no others do.

    `known` are tensors of this process. A DTensor that it lacks gets the mesh of one of them.
    """

    def __init__(self, known: Iterable[Tensor]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._meshes: list[Any] = [*dict.fromkeys(x.device_mesh for x in known if is_sharded(x))]  # type: ignore[attr-defined]
        self._claimed: set[object] = set()

    def add(
        self, node: Json, dtype: torch.dtype, shape: Sequence[int], own: Any, may_fill: bool
    ) -> bool:
        """Returns whether the new entry of `tensors` needs to be filled.

        `own` is this process's version of the tensor, or another with the right sharding, or None.
        """
        name, first = node["tensor"], self.tensors.get(node.get("same_as", ""))
        if name in self.tensors:
            return False
        if first is not None and (first.dtype, first.shape) == (dtype, tuple(shape)):
            is_tied = own is not None and memory_of(own) == memory_of(first)
            self.tensors[name] = own if is_tied else first
            return False
        is_parameter = node.get("parameter", False)
        fits = (
            own is not None
            and (own.dtype, own.shape) == (dtype, tuple(shape))
            and (isinstance(own, nn.Parameter) or not is_parameter)
        )
        if may_fill and fits and _is_writable(own) and memory_of(own) not in self._claimed:
            self._claimed.add(memory_of(own))
            self.tensors[name] = own
            return True
        tensor = self._empty(node, dtype, tuple(shape), own)
        requires_grad = node.get("requires_grad", False)
        self.tensors[name] = (
            nn.Parameter(tensor, requires_grad)
            if is_parameter
            else tensor.requires_grad_(requires_grad)
        )
        return True

    def _empty(self, node: Json, dtype: torch.dtype, shape: tuple[int, ...], own: Any) -> Tensor:
        stored = node.get("sharding")
        if own is not None and own.shape == shape and (stored or is_sharded(own)):
            return torch.empty_like(own.detach(), dtype=dtype)
        if stored is None or not stored["mesh"]:  # Checkpoint format 1 has no meshes.
            device = node.get("device", "cpu")
            if own is not None and (own.shape, own.device.type) == (shape, device):
                return torch.empty_like(own.detach(), dtype=dtype)  # It may be channels_last.
            is_present = device == "cpu" or torch.accelerator.is_available()
            return torch.empty(shape, dtype=dtype, device=device if is_present else "cpu")
        from ringmend.torch._state import shards  # It imports DTensor, which is slow.

        mesh = self._mesh_for(node, own)
        return shards.empty_dtensor(shape, dtype, mesh, shards.placements_of(stored))

    def _mesh_for(self, node: Json, own: Any) -> Any:
        """One with the dimensions of the stored mesh. Their sizes may have changed."""
        stored = node["sharding"]
        meshes = [own.device_mesh, *self._meshes] if is_sharded(own) else self._meshes
        alike = [
            mesh
            for mesh in meshes
            if (mesh.ndim, list(mesh.mesh_dim_names or ()))
            == (len(stored["mesh"]), stored["names"])
        ]
        if alike:
            return (
                alike[0]
                if is_sharded(own)
                else min(alike, key=lambda x: list(x.shape) != stored["mesh"])
            )
        if len(stored["mesh"]) == 1 and not stored["names"] and dist.is_initialized():
            size = dist.get_world_size()  # A mesh of the whole world makes no new group.
            self._meshes.append(dist.init_device_mesh(node.get("device", "cpu"), (size,)))
            return self._meshes[-1]
        raise ringmend.MismatchError(
            f"{node['tensor']} is a DTensor on a mesh with the dimensions "
            f"{stored['names'] or stored['mesh']}, but no tensor in this process's state is: "
            "create it before the state is restored"
        )


def is_placed_alike(node: Json, own: Tensor) -> bool:
    return bool(node.get("sharding") == sharding_of(own))


def _is_writable(tensor: Tensor) -> bool:
    """The elements of an expanded tensor share their memory."""
    local = local_part(tensor)
    is_expanded = any(s == 0 and n > 1 for s, n in zip(local.stride(), local.shape, strict=True))
    return not is_expanded and not local.is_inference()
