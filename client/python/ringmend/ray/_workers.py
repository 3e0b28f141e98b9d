"""Callbacks in Ray's controller, which make workers that are replaced one by one like any others.

Ray replaces a single worker only if it is a *replica group*, and then treats it as a job of its
own: it has local rank 0, sees only its own GPU, and gets no notice of preemptions.
"""

import dataclasses
import itertools
import os
from typing import Any

import ray
from ray._private.ray_constants import env_bool
from ray.train.constants import ENABLE_SHARE_CUDA_VISIBLE_DEVICES_ENV
from ray.train.v2._internal import constants
from ray.train.v2._internal.callbacks.accelerators import _get_visible_accelerator_ids_per_worker
from ray.train.v2._internal.callbacks.preemption_callback import PreemptionCallback
from ray.train.v2._internal.exceptions import (
    WorkerHealthCheckFailedError,
    WorkerHealthCheckTimeoutError,
)
from ray.train.v2._internal.execution.callback import ReplicaGroupCallback, WorkerGroupCallback
from ray.train.v2._internal.execution.context import get_train_context


def worker_callbacks() -> list[Any]:
    watches = env_bool(
        constants.ENABLE_PREEMPTION_WATCHER_ENV_VAR, constants.DEFAULT_ENABLE_PREEMPTION_WATCHER
    )
    return [_Places(), _RestartAfterError(), *([_Preemptions()] if watches else [])]


class _Places(WorkerGroupCallback):
    """Gives the workers their local ranks, node ranks and GPUs. A survivor keeps its local rank."""

    def before_worker_group_start(self, worker_group_context: Any) -> None:
        self._workers: dict[int, Any] = {}  # By world rank.

    def before_init_train_context(self, workers: list[Any]) -> dict[str, list[Any]]:
        """`workers` are the whole job, or a replacement."""
        new = {worker.distributed_context.world_rank: worker for worker in workers}
        survivors = {rank: x for rank, x in self._workers.items() if rank not in new}
        self._workers = dict(survivors)
        for rank, worker in new.items():
            taken = {x.distributed_context.local_rank for x in self._on_node_of(worker)}
            _change(worker, local_rank=next(x for x in itertools.count() if x not in taken))
            self._workers[rank] = worker
        nodes = [*dict.fromkeys(x.metadata.node_ip for _, x in sorted(self._workers.items()))]
        for rank, worker in self._workers.items():
            before, node_rank = worker.distributed_context, nodes.index(worker.metadata.node_ip)
            _change(worker, local_world_size=len(self._on_node_of(worker)), node_rank=node_rank)
            if rank in survivors and worker.distributed_context != before:
                worker.execute_async(_set_place, worker.distributed_context)
        if survivors:
            self._share_gpus(workers)
        return {}

    def _on_node_of(self, worker: Any) -> list[Any]:
        return [x for x in self._workers.values() if x.metadata.node_ip == worker.metadata.node_ip]

    def _share_gpus(self, replacements: list[Any]) -> None:
        for worker in replacements:
            if worker.resources.get("GPU") and env_bool(
                ENABLE_SHARE_CUDA_VISIBLE_DEVICES_ENV, True
            ):
                metadata = [x.metadata for x in (worker, *self._on_node_of(worker))]
                visible = _get_visible_accelerator_ids_per_worker(metadata, "GPU")[0]
                ray.get(worker.execute_async(_set_visible_gpus, visible))


def _change(worker: Any, **fields: int) -> None:
    worker.distributed_context = dataclasses.replace(worker.distributed_context, **fields)


def _set_place(place: Any) -> None:
    get_train_context().distributed_context = place
    os.environ.update(LOCAL_WORLD_SIZE=str(place.local_world_size), NODE_RANK=str(place.node_rank))


def _set_visible_gpus(visible: str) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = visible


class _RestartAfterError(WorkerGroupCallback):
    """An exception ends the job, so a replacement would find none. Ray then restarts them all."""

    def after_worker_group_poll_status(self, worker_group_status: Any) -> None:
        losses = (WorkerHealthCheckFailedError, WorkerHealthCheckTimeoutError)
        if not all(isinstance(x, losses) for x in worker_group_status.errors.values()):
            object.__setattr__(worker_group_status, "worker_rank_to_replica_group_rank", None)


class _Preemptions(PreemptionCallback, ReplicaGroupCallback):
    """Ray's watcher knows the workers that it was started with, so each replacement restarts it."""

    def after_worker_group_start(self, worker_group: Any) -> None:
        self._worker_group = worker_group
        super().after_worker_group_start(worker_group)

    def after_replica_group_start(self, replica_group: Any) -> None:
        self._stop_watcher()
        # Ray would restart the job for a notice that is over. The new watcher repeats any other.
        cleared = self._worker_group.execute_async(_clear_notice)
        ray.wait(cleared, num_returns=len(cleared), timeout=10)
        super().after_worker_group_start(self._worker_group)
        # Ray starts no actor on a node that is being drained, so this one should be there first.
        ray.wait([self._watcher.__ray_ready__.remote()], timeout=60)


def _clear_notice() -> None:
    get_train_context().preemption_context.preemption_info = None
