"""Ray Train's `TorchTrainer`, whose survivors keep their processes. See docs/trainers.md."""

import contextlib
import copy
import functools
import os
import secrets
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ray.train.torch
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.v2._internal.execution.callback import TrainContextCallback

from ringmend.torch._elastic.options import CheckpointOptions, Directory
from ringmend.torch._trainers import EpochLoop, elastic
from ringmend.torch._trainers.entry import current_entry
from ringmend.torch._trainers.loader import position_of

__all__ = ["RingmendConfig", "TorchTrainer", "epochs", "prepare_data_loader"]

# A bound socket keeps other programs off its port, yet lets this process's worker listen there.
_reserved_ports: list[socket.socket] = []


@dataclass
class RingmendConfig(ray.train.torch.TorchConfig):
    """Gives each worker the variables with which `ringmend.init()` joins the job.

    `settings` are Ringmend's, as in `{"failure-timeout": "10s"}`.
    """

    backend: str | None = "ringmend"
    settings: dict[str, str] | None = None

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend


class _Backend(Backend):
    share_cuda_visible_devices = True
    has_replica_groups = True  # Each worker is one, so a failure restarts no other.

    def on_start(self, worker_group: Any, backend_config: RingmendConfig) -> None:
        """`worker_group` is the whole job, or a replacement."""
        places = worker_group.execute(_reserve_address)
        size = places[0][1]
        if len(places) == size:
            self._peers, self._token = [""] * size, secrets.token_hex(32)
        for rank, _, address in places:
            self._peers[rank] = address
        settings = {
            "on-failure": "continue",
            "token": self._token,
            **(backend_config.settings or {}),
        }
        worker_group.execute(_set_variables, {**settings, "peers": ",".join(self._peers)})


def _reserve_address() -> tuple[int, int, str]:
    """Returns the worker's rank, the job's size and the address."""
    context, host = ray.train.get_context(), ray.util.get_node_ip_address()
    holder = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    holder.bind((host, 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    _reserved_ports.append(holder)
    address = f"[{host}]" if ":" in host else host
    return (
        context.get_world_rank(),
        context.get_world_size(),
        f"{address}:{holder.getsockname()[1]}",
    )


def _set_variables(settings: dict[str, str]) -> None:
    context = ray.train.get_context()
    for name, value in {**settings, "rank": context.get_world_rank()}.items():
        os.environ[f"RINGMEND_{name.upper().replace('-', '_')}"] = str(value)
    os.environ["LOCAL_RANK"] = str(context.get_local_rank())


class _BarrierBeforeReport(TrainContextCallback):
    """A rank that came to `report` after Ray had replaced a worker would wait there for ever."""

    @contextlib.contextmanager
    def on_report(self) -> Iterator[None]:
        dist.barrier()
        yield


class TorchTrainer(ray.train.torch.TorchTrainer):
    """Runs the function under `elastic`. After a worker loss it waits for Ray's replacement.

    `directory`, `save_every` and `keep` are the options of `elastic`.
    """

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        torch_config: RingmendConfig | None = None,
        run_config: ray.train.RunConfig | None = None,
        directory: Directory | None = None,
        save_every: int | None = None,
        keep: int | None = None,
        **kwargs: Any,
    ) -> None:
        # Ray gives each worker a working folder of its own.
        options = CheckpointOptions.of(directory, save_every, keep).absolute()._asdict()
        if not isinstance(torch_config, RingmendConfig | None):
            raise TypeError(f"torch_config must be a RingmendConfig, not {torch_config!r}")

        @functools.wraps(train_loop_per_worker)
        def run(*args: Any) -> Any:
            # Ray's ranks and its `report` need every worker, so the job never runs with fewer.
            size = ray.train.get_context().get_world_size()
            return elastic(train_loop_per_worker, sizes=[size], **options)(*args)

        run_config = copy.copy(run_config or ray.train.RunConfig())
        run_config.callbacks = [*(run_config.callbacks or []), _BarrierBeforeReport()]
        torch_config = torch_config or RingmendConfig()
        super().__init__(run, torch_config=torch_config, run_config=run_config, **kwargs)


def _loop() -> EpochLoop:
    entry = current_entry("ringmend.ray")
    loop: EpochLoop = entry.loop or EpochLoop("ringmend.ray")
    entry.loop = loop
    return loop


def prepare_data_loader(data_loader: Any, **options: Any) -> Any:
    """Ray's function of that name. A recovery brings the result back to its position."""
    return _loop().track_loader(ray.train.torch.prepare_data_loader(data_loader, **options))


def epochs(count: int, loader: Any, *, start: int = 0, **state: object) -> Iterator[int]:
    """In place of `range(start, count)`. It restores `state`, such as `model=` and `optimizer=`."""
    if position_of(loader) is None:
        raise TypeError("the loader must come from ringmend.ray.prepare_data_loader")
    return _loop().epochs(count, start, state)
