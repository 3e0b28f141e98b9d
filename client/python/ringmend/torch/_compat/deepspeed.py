"""Finds DeepSpeed's engines, and drops what it remembers of a process group.

Nothing here imports DeepSpeed: a program that has not imported it has no engine.
"""

import copy
import gc
import inspect
import sys
from typing import Any

# The variables that DeepSpeed sets once in the life of a process, with their first values.
_VARIABLES: dict[str, dict[str, Any]] = {
    "deepspeed.comm.comm": {"cdb": None},
    "deepspeed.utils.groups": {
        "_WORLD_GROUP": None,
        "_ZERO_PARAM_INTRA_PARALLEL_GROUP": None,
        "_ALL_TO_ALL_GROUP": {},
    },
    "deepspeed.runtime.activation_checkpointing.checkpointing": {"mp_group": None},
}
# ZeRO-3 counts its parameters in these attributes of `zero.Init`, and all ranks must agree on them.
_COUNTERS = ("param_id", "num_persisted_parameters", "num_persisted_elements")


def live_engines() -> list[Any]:
    """Those of this entry into the elastic function, other than one whose constructor raised."""
    kind = getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", None)
    if kind is None:
        return []
    engines = [x for x in gc.get_objects() if issubclass(type(x), kind)]
    whole = [x for x in engines if "module" in vars(x) and "lr_scheduler" in vars(x)]
    return [x for x in whole if not vars(x).get("_destroyed")]


def is_made_inside(value: object) -> bool:
    """`elastic` freezes all objects that are older than its function, which hides them here."""
    return any(x is value for x in gc.get_objects())


def inner_optimizer(optimizer: Any) -> Any:
    """The torch optimizer inside one of DeepSpeed's wrappers, or else `optimizer` itself."""
    is_wrapper = type(optimizer).__module__.startswith("deepspeed.runtime.")
    return getattr(optimizer, "optimizer", optimizer) if is_wrapper else optimizer


def forget_deepspeed() -> None:
    """Makes this process like one that has only imported DeepSpeed, as a replacement has."""
    if "deepspeed" not in sys.modules:
        return
    for engine in live_engines():
        # The model may outlive the engine, and no DeepSpeed script clears its gradients.
        for parameter in engine.module.parameters():
            parameter.grad = None
            if getattr(parameter, "grad_accum", None) is not None:
                parameter.grad_accum = None
        engine.destroy()
    for module, variables in _VARIABLES.items():
        if module in sys.modules:
            vars(sys.modules[module]).update(copy.deepcopy(variables))
    offload = sys.modules["deepspeed.runtime.zero.parameter_offload"]
    offload.FWD_MODULE_STACK.clear()
    # It numbers the modules in a list that is the default of an argument.
    register = inspect.signature(offload.DeepSpeedZeRoOffload._register_deepspeed_module)
    register.parameters["count"].default[:] = [0]
    for name in _COUNTERS:
        setattr(sys.modules["deepspeed.runtime.zero.partition_parameters"].Init, name, 0)
    # While Transformers knows of a ZeRO-3 config, it partitions each model that it loads.
    integration = sys.modules.get("transformers.integrations.deepspeed")
    reference = getattr(integration, "_hf_deepspeed_config_weak_ref", None)
    if integration and reference and is_made_inside(reference()):
        integration.unset_hf_deepspeed_config()
