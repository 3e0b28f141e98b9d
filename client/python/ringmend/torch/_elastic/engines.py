"""What DeepSpeed's engines mean for a job: it keeps its size, and takes snapshots after updates."""

from collections.abc import Callable

from ringmend.torch._state.reader import Source
from ringmend.torch._state.registry import Registry


def reason_to_keep_size(registry: Registry, source: Source | None, size: int) -> str | None:
    """Raises if `source` is of another size."""
    name = next(iter(registry.engines), None)
    if name is not None and source is not None and source.size != size:
        raise ValueError(
            f"{source.label} has the state of a DeepSpeed engine on {source.size} ranks, whose "
            f"partitions and batch size would be wrong on {size}: resume on {source.size}"
        )
    return name and f"DeepSpeed has fitted the partitions and the batch size of {name} to it"


def can_take_snapshot(registry: Registry) -> bool:
    """Call it after each step. A step may be one micro-batch, and gradients are no state."""
    if any(engine.is_accumulating for engine in registry.engines.values()):
        return False
    for engine in registry.engines.values():
        engine.check_loader()
    return True


def report_lost_gradients(registry: Registry, source: Source, log: Callable[[str], None]) -> None:
    """Only a loop's last snapshot is taken between two updates, so only a new job goes past it."""
    for name, engine in registry.engines.items():
        if engine.has_lost_gradients and not source.is_from_this_job:
            log(
                f"{source.label} was written while {name} was accumulating gradients, so its next "
                "update lacks the micro-batches that came before"
            )
