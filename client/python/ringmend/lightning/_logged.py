"""The running means of `self.log`, and the latest logged values, which callbacks monitor."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.trainer.connectors.logger_connector.result import (
    _Metadata,
    _ResultMetric,
    _Sync,
)

from ringmend.torch._state.storable import Converter, revive

_LATEST = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics", "_first_loop_iter")
_MERGES = {"mean": torch.sum, "sum": torch.sum, "max": torch.amax, "min": torch.amin}


def save_logged(trainer: Any, report_lost: Callable[[list[str]], None]) -> dict[str, Any]:
    results = {}
    for key, result in trainer.fit_loop.epoch_loop._results.items():
        meta, sync = result.meta, result.meta.sync
        if sync.group not in (None, dist.group.WORLD):
            report_lost([f"the mean of {meta.name}, which has a sync_dist_group,"] * meta.on_epoch)
            continue
        fields = {x.name: getattr(meta, x.name) for x in dataclasses.fields(meta)}
        results[key] = {
            "meta": fields | {"_sync": None, "reduce_fx": meta.reduce_fx.__name__},
            "sync": {"_should": sync.should, "rank_zero_only": sync.rank_zero_only},
            "has_group": sync.group is not None,
            "has_reset": result.has_reset,
            "sums": result.metric_state if result.is_tensor else None,
            "latest": result._forward_cache,
        }
    latest = {name: getattr(trainer._logger_connector, name) for name in _LATEST}
    saved: dict[str, Any] = Converter().convert({"results": results, "latest": latest}, "")
    return saved


def load_logged(trainer: Any, like: dict[str, Any], saved: list[dict[str, Any]]) -> None:
    """See TrainingLoop.load_sums."""
    vars(trainer._logger_connector).update(revive(like["latest"]))
    results, module = trainer.fit_loop.epoch_loop._results, trainer.lightning_module
    results.clear()
    for key, stored in like["results"].items():
        meta = _Metadata(**stored["meta"])
        group = dist.group.WORLD if stored["has_group"] else None
        meta.sync = _Sync(fn=trainer.strategy.reduce, _group=group, **stored["sync"])
        result = results[key] = _ResultMetric(meta, stored["sums"] is not None).to(module.device)
        result.has_reset, result._forward_cache = stored["has_reset"], stored.get("latest")
        result._update_count = 1
        if stored["sums"] is None:
            result.value = module.get_submodule(meta.metric_attribute)
        own = [each["results"][key]["sums"] for each in saved if key in each["results"]]
        for name in stored["sums"] if own and stored["sums"] else ():
            merge: Any = _MERGES[stored["meta"]["reduce_fx"]]
            setattr(result, name, merge(torch.stack([each[name] for each in own]), 0))
