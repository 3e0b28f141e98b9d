"""The private names that saving and restoring state needs. Importing this takes about a second."""

from typing import Any

from torch.distributed.checkpoint.filesystem import _StorageInfo

# It has no public name, but FSDP2 over tensor parallelism and fused weights both use it.
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard

__all__ = ["WRAPPER_ATTRIBUTES", "StridedShard", "place_of", "storage_info"]

# The attributes under which torch.compile and activation checkpointing keep the module that they
# wrap. torch's own helper for dropping them from a key fails on a key that a hook has renamed.
WRAPPER_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module")


def place_of(info: Any) -> tuple[int, int]:
    """The first byte and the length of a record, from a `storage_data` of FileSystemWriter."""
    return info.offset, info.length


def storage_info(file: str, start: int, length: int) -> object:
    """The reverse of `place_of`, for the rank that lists all ranks' records without unpickling."""
    return _StorageInfo(file, start, length)
