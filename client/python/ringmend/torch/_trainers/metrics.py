"""The running sums of torchmetrics, which a module's `state_dict` leaves out."""

import copy
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ringmend.torch._state.storable import Converter, revive


def _metrics_in(objects: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    torchmetrics = sys.modules.get("torchmetrics")
    modules = {k: x for k, x in objects.items() if torchmetrics and isinstance(x, nn.Module)}
    for label, root in modules.items():
        for name, module in root.named_modules():
            if isinstance(module, torchmetrics.MetricCollection):  # type: ignore[union-attr]
                module.values(copy_state=False)  # It updates one metric of a group for them all.
            elif isinstance(module, torchmetrics.Metric):  # type: ignore[union-attr]
                yield f"{label}.{name}", module


def _save_metric(metric: Any) -> dict[str, Any]:
    # The wrapper for a running window has a count that is in no state.
    counts = {k: x for k, x in vars(metric).items() if k in ("_update_count", "_num_vals_seen")}
    return {"counts": counts, "state": Converter().convert(metric.metric_state, "")}


def _load_metric(metric: Any, saved: list[dict[str, Any]]) -> None:
    """`saved` is from the earlier ranks whose work this one takes over. There may be none."""
    if not saved:
        metric.reset()
        return
    vars(metric).update(saved[0]["counts"], _computed=None)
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


def save_metrics(objects: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _save_metric(metric) for name, metric in _metrics_in(objects)}


def load_metrics(objects: Mapping[str, Any], saved: list[dict[str, Any]]) -> None:
    for name, metric in _metrics_in(objects):
        _load_metric(metric, [each[name] for each in saved if name in each])
