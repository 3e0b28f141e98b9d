"""The running sums of torchmetrics, which a module's `state_dict` leaves out."""

import copy
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ringmend.torch._state.storable import Converter, revive


def _metrics_in(objects: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    torchmetrics = sys.modules.get("torchmetrics")
    modules = [x for x in objects if isinstance(x, nn.Module)] if torchmetrics else []
    for number, root in enumerate(modules):
        for name, module in root.named_modules():
            if isinstance(module, torchmetrics.MetricCollection):  # type: ignore[union-attr]
                module.values(copy_state=False)  # It updates one metric of a group for them all.
            elif isinstance(module, torchmetrics.Metric):  # type: ignore[union-attr]
                yield f"{number}.{name}", module


def save_metric(metric: Any) -> dict[str, Any]:
    return {"updates": metric.update_count, "state": Converter().convert(metric.metric_state, "")}


def load_metric(metric: Any, saved: list[dict[str, Any]]) -> None:
    """`saved` is from the earlier ranks whose work this one takes over. There may be none."""
    if not saved:
        metric.reset()
        return
    metric._update_count, metric._computed = sum(each["updates"] for each in saved), None
    # The metrics of a collection share their sums only once it has found them to be equal.
    states = [revive(copy.deepcopy(each["state"])) for each in saved]
    for name in states[0]:
        setattr(metric, name, _merged([state[name] for state in states], metric._reductions[name]))


def _merged(values: list[Any], reduction: Any) -> Any:
    if len(values) == 1:
        return values[0]
    if not isinstance(values[0], Tensor):
        return [item for value in values for item in value]
    if reduction is None:
        return values[0]
    is_joined = getattr(reduction, "__name__", "") == "dim_zero_cat"
    return reduction(values if is_joined else torch.stack(values))


def save_metrics(objects: Iterable[Any]) -> dict[str, Any]:
    return {name: save_metric(metric) for name, metric in _metrics_in(objects)}


def load_metrics(objects: Iterable[Any], saved: list[dict[str, Any]]) -> None:
    for name, metric in _metrics_in(objects):
        load_metric(metric, [each[name] for each in saved if name in each])
