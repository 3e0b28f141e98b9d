"""Makes each `ray.train.report` reach Ray's controller once, whichever steps are repeated.

When Ray replaces a worker, it drops the reports that it has not fetched from all workers. So a
report returns only once the controller has it, and no snapshot comes after one that can be lost.
A repeated step makes its reports again, and those that the controller has are then left out.
"""

import time
from typing import TYPE_CHECKING, Any

import ray
import torch.distributed as dist
from ray.train import CheckpointUploadMode
from ray.train.v2._internal.execution.context import get_train_context

if TYPE_CHECKING:
    from ringmend.torch._elastic.checkpointer import Checkpointer

_POLL_SECONDS = 0.05

# The step, which is -1 before the loop, and the number of reports that came earlier in it.
Place = tuple[int, int]


class Reports:
    """Takes the place of some methods of the worker's context. It lives as long as the job."""

    def __init__(self) -> None:
        context = self._context = get_train_context()
        self._report, self._put = context.report, context._wait_then_report
        context.report, context._wait_then_report = self._report_once, self._put_together
        context.get_synchronization_actor = _Synchronizer
        self._places: dict[int, Place] = {}  # Of the last two reports, by Ray's count.
        self._delivered: Place | None = None  # The latest that the controller has.
        self._latest: Place | None = None  # The latest of this entry into the function.

    def enter(self, checkpointer: "Checkpointer") -> None:
        """Every rank calls it as it enters the function, and then agrees with the controller."""
        self._checkpointer, self._latest = checkpointer, None
        context = self._context
        count, context.checkpoint = self._ask_controller()
        context.current_report_index = context.report_call_index = count
        known = {n: x for each in _all_gather(self._places) for n, x in each.items()}
        self._delivered = known.get(count)
        self._places = {} if self._delivered is None else {count: self._delivered}

    def _report_once(
        self, metrics: Any, checkpoint: Any, name: Any, mode: Any, *others: Any
    ) -> None:
        step = (self._checkpointer.step or 0) if self._checkpointer.has_begun else -1
        earlier = self._latest[1] + 1 if self._latest and self._latest[0] == step else 0
        place = self._latest = (step, earlier)
        if self._delivered is not None and place <= self._delivered:
            return
        count = self._context.report_call_index + 1
        self._places = {n: x for n, x in self._places.items() if n == count - 1} | {count: place}
        # The wait below would outlast a background upload anyway.
        mode = CheckpointUploadMode.SYNC if mode is CheckpointUploadMode.ASYNC else mode
        self._report(metrics, checkpoint, name, mode, *others)
        while self._ask_controller()[0] < count:
            time.sleep(_POLL_SECONDS)
        self._delivered = place

    def _put_together(self, report: Any, count: int) -> None:
        """After a long upload, Ray may have replaced a worker that has not made this report."""
        dist.barrier()
        self._put(report, count)

    def _ask_controller(self) -> tuple[int, Any]:
        """Its count of reports, and its latest checkpoint. A worker loss ends the wait."""
        is_first, controller = dist.get_rank() == 0, self._context.controller_actor
        question = controller.__ray_call__.remote(_reports_of) if is_first else None
        while True:
            ready = ray.wait([question], timeout=_POLL_SECONDS)[0] if is_first else []
            answer: tuple[int, Any] | None = _all_gather(ray.get(ready[0]) if ready else None)[0]
            if answer is not None:
                return answer


def _reports_of(controller: Any) -> tuple[int, Any]:
    manager = controller._checkpoint_manager
    latest = manager.latest_checkpoint_result
    return manager._current_report_index, latest.checkpoint if latest else None


class _Synchronizer:
    """Stands in for Ray's actor, at which a rank that came after a replacement would wait for ever.

    Ray's barrier, its broadcast and `get_preemption_info` also go through this.
    """

    @property
    def broadcast_from_rank_zero(self) -> "_Synchronizer":
        return self

    def remote(self, *, data: Any, **_: Any) -> Any:
        return ray.put(_all_gather(data if dist.get_rank() == 0 else None)[0])


def _all_gather(value: Any) -> list[Any]:
    values = [b""] * dist.get_world_size()
    dist.all_gather_object(values, ray.cloudpickle.dumps(value))
    return [*map(ray.cloudpickle.loads, values)]
