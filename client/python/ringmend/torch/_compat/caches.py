"""What torch remembers of a process group after `destroy_process_group`, with no public reset."""

import operator
import sys
from typing import Any

from ringmend.torch._compat.version import TORCH_VERSION, torch_has_changed

_PROPAGATOR = "DTensor._op_dispatcher.sharding_propagator"
_TENSOR_META = (
    "_propagate_tensor_meta_cached" if TORCH_VERSION >= (2, 11) else "_propagate_tensor_meta"
)
_CACHE_CLEARERS = (
    ("torch._C", "_clear_DTensor_sharding_propagator_cache"),
    ("torch.distributed.tensor._api", f"{_PROPAGATOR}.propagate_op_sharding.cache_clear"),
    ("torch.distributed.tensor._api", f"{_PROPAGATOR}.{_TENSOR_META}.cache_clear"),
    ("torch.distributed.tensor._redistribute", "_gen_transform_infos.cache_clear"),
    ("torch.distributed.tensor._redistribute", "clear_redistribute_planner_cache"),
    ("torch.distributed.tensor._collective_utils", "MeshTopoInfo.build_from_mesh.cache_clear"),
)


def clear_dtensor_caches() -> None:
    """Clears them for this thread, since some are per thread.

    torch looks their entries up by a mesh's ranks. So it would answer a new mesh with an earlier
    one, which has the former groups and this process at its former position.
    """
    for module, path in _CACHE_CLEARERS:
        if module in sys.modules:
            _attribute(module, path)()


def forget_dtensor_generator() -> None:
    """DTensor makes its tracker of random state once, and that holds a mesh."""
    module = "torch.distributed.tensor._random"
    if module in sys.modules and _attribute(module, "_rng_tracker") is not None:
        vars(sys.modules[module])["_rng_tracker"] = None


def has_compiled() -> bool:
    """Whether torch.compile has run. Where it has not, torch.compiler.reset only wastes time."""
    module = "torch._dynamo.convert_frame"
    return module in sys.modules and bool(_attribute(module, "input_codes.seen"))


def _attribute(module: str, path: str) -> Any:
    try:
        return operator.attrgetter(path)(sys.modules[module])
    except AttributeError as error:
        raise torch_has_changed(f"{module}.{path}") from error
