"""Refuses a DeepSpeed engine that a recovery is not known to restore exactly."""

from collections.abc import Iterator
from typing import Any

from ringmend.torch._compat.deepspeed import inner_optimizer, is_made_inside

_WRAPPERS = (
    *("DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3"),
    *("BF16_Optimizer", "FP16_Optimizer", "FP16_UnfusedOptimizer"),
)
_UNPROVEN = "no recovery of it is known to be exact"


def check_engine(name: str, engine: Any) -> None:
    for feature, reason in _unsupported(engine):
        raise ValueError(
            f"{name} uses DeepSpeed's {feature}, which Ringmend does not support, because "
            f"{reason}: turn that off, or train without `elastic`"
        )
    changed = {"model": engine.module} if engine.zero_optimization_partition_weights() else {}
    if inner_optimizer(engine.optimizer) is not engine.optimizer:
        changed["optimizer"] = inner_optimizer(engine.optimizer)
    for kind in (kind for kind, value in changed.items() if not is_made_inside(value)):
        raise ValueError(
            f"the {kind} of {name} was made outside the elastic function, but DeepSpeed takes it "
            "apart, so it could not be used again after a worker loss: make it inside"
        )


def _unsupported(engine: Any) -> Iterator[tuple[str, str]]:
    """Yields features, each with the reason."""
    classes = {x.__name__ for x in type(engine).__mro__}
    if "PipelineEngine" in classes:
        yield "pipeline engine", "its checkpoint writes each layer to a file of its own"
    if "DeepSpeedHybridEngine" in classes:
        yield "hybrid engine", _UNPROVEN
    if engine.has_moe_layers:
        yield "mixture of experts", "its ranks hold different parameters under one name"
    if engine.mpu is not None or engine.mesh_device is not None or engine.autotp_size() > 1:
        yield "tensor or sequence parallelism", "it keeps those groups for the life of the process"
    offloads = (engine.zero_offload_optimizer(), engine.zero_offload_param())
    if any(x is not None and x.device == "nvme" for x in offloads):
        yield "NVMe offload", "that state is in files, which no snapshot holds"
    if engine.zero_quantized_weights() or engine.zero_quantized_nontrainable_weights():
        yield "quantized weights", "no snapshot holds their scales"
    if engine.zero_hpz_partition_size() > 1:
        yield "zero_hpz_partition_size", _UNPROVEN
    if engine.is_deepcompile_enabled():
        yield "DeepCompile", _UNPROVEN
    if engine.curriculum_learning_enabled() or engine.random_ltd_enabled():
        yield "data_efficiency", "no snapshot holds the state of its sampler and its schedule"
    kind = type(engine.optimizer).__name__
    if inner_optimizer(engine.optimizer) is not engine.optimizer and kind not in _WRAPPERS:
        yield kind, _UNPROVEN
