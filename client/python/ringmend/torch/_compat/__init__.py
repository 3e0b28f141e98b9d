"""Every private name of torch that Ringmend uses, each with its reason.

`state` is apart from the rest because it imports DTensor, which would slow down the start of every
program.
"""

from ringmend.torch._compat.tensors import is_sharded, local_part
from ringmend.torch._compat.version import TORCH_VERSION, require_supported_torch

__all__ = ["TORCH_VERSION", "is_sharded", "local_part", "require_supported_torch"]
